"""Saving a model, or its adapter alone, so that plain transformers and PEFT load it."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from peft.utils.other import AuxiliaryTrainingWrapper
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..parallel.layout import Placement
from ..parallel.process_group import Ranks
from ..param_names import NameOf, Wrappers, unwrapped_name, unwrapped_names


def save_with_tokenizer(model: Any, tokenizer: PreTrainedTokenizerBase, folder: Path, ranks: Ranks) -> None:
    with ranks.together("save_model") if ranks.topology.splits_weights else nullcontext():
        if ranks.is_rank_zero:
            folder.mkdir(parents=True, exist_ok=True)  # Given a file, transformers would only log an error.
            tokenizer.save_pretrained(folder)
        model.save_pretrained(folder)


def save_through_host(model: Any, placement: Placement, name_of: NameOf) -> None:
    """Make `save_pretrained` work on shards, and on XLA, where safetensors cannot read a tensor."""
    model.save_pretrained = partial(save_pretrained, model, placement, name_of)
    if isinstance(model, PeftModel):  # What is left once the adapter is merged
        base = model.get_base_model()
        base.save_pretrained = partial(save_pretrained, base, placement, partial(unwrapped_name, base))


def disable_saving(model: Any) -> None:
    """For a process whose graphs are not run, so that its weights are zeros."""
    for each in (model, *([model.get_base_model()] if isinstance(model, PeftModel) else [])):
        each.save_pretrained = lambda *_, **__: None


def save_pretrained(
    model: Any, placement: Placement, name_of: NameOf, save_directory: str | Path, *args: Any, **options: Any
) -> None:
    if placement.topology.splits_weights:
        placement.ranks.barrier("save_pretrained")
    with Wrappers(model).left_out():
        unwrapped_names(model, name_of)
        given = options.pop("state_dict", None)
        state = given or model.state_dict(keep_vars=True)
        wanted = dict.fromkeys(adapter_tensors(model, state) if isinstance(model, PeftModel) else state.values())
        on_host = dict(zip(wanted, placement.gather_for_saving(list(wanted)), strict=False))
        if not placement.ranks.is_rank_zero:
            return
        save = partial(type(model).save_pretrained, model, save_directory, *args, **options)
        if not isinstance(model, PeftModel):
            keeps_names = given or hasattr(model, "peft_config")  # transformers then picks out the adapter by name.
            named = {name if keeps_names else name_of(name): on_host[tensor] for name, tensor in state.items()}
            save(state_dict={name: tensor for name, tensor in named.items() if name})
            return
        save(state_dict={name: on_host[tensor] for name, tensor in state.items() if tensor in on_host})
        layers = (BaseTunerLayer, AuxiliaryTrainingWrapper)
        paths = [path for path, module in model.named_modules() if isinstance(module, layers)]
        unwrap_adapter_file(Path(save_directory, SAFETENSORS_WEIGHTS_NAME), {path: name_of(path) for path in paths})


def unwrap_adapter_file(file: Path, layer_names: dict[str, str | None]) -> None:
    """PEFT writes a layer under its wrapped path, where a bare model would not find it."""
    wanted = {path: f"base_model.model.{name}" for path, name in layer_names.items()}
    moved = {path: target for path, target in wanted.items() if path != target}
    if not moved:
        return
    tensors = {}
    for key, tensor in load_file(file).items():
        layer = next((path for path in moved if key.startswith(f"{path}.")), None)
        tensors[moved[layer] + key[len(layer) :] if layer else key] = tensor.clone()  # Off the file that is replaced
    save_file(tensors, file, {"format": "pt"})


def adapter_tensors(model: Any, state: dict[str, Tensor]) -> list[Tensor]:
    """What PEFT may save. The frozen layers are not saved, so they are not read."""
    embeddings = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    resizable = {weight for module in embeddings for weight in module.parameters()}
    return [
        tensor
        for name, tensor in state.items()
        if tensor.requires_grad
        or tensor.ndim < 2
        or tensor in resizable
        or set(name.split(".")) & set(model.peft_config)
    ]
