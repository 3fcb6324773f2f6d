"""Building the recorded model again, from its base and the trace. Nothing that the trace names is imported."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import fields
from functools import cached_property
from typing import Any

import torch
import transformers
from peft import PEFT_TYPE_TO_CONFIG_MAPPING, PeftType, get_peft_model
from torch import Tensor

from ..api.results import CannotRun
from ..trace.folder import Tensors, Trace
from ..trace.format import Hashed
from ..trace.values import dtype_name, hashed
from .ledger import CannotJudge

DTYPES = {dtype_name(each): each for each in (torch.float16, torch.bfloat16, torch.float32, torch.float64)}
# These entries of a config name code to load, or a file.
NAMES_CODE = ("implementation", "auto_map", "quantization", "megatron", "transformers_weights", "kernel_config")
CHANGES_THE_BASE = ("pissa", "olora")  # Ways to begin an adapter


class RecordedModel:
    """`base` is where the base model is now, and `checkpoint` has trainable weights that the trace only hashes."""

    def __init__(self, trace: Trace, device: torch.device, base: str | None, checkpoint: str | None) -> None:
        self.trace, self.described, self.device = trace, trace.header.model, device
        self.base, self.checkpoint = base or self.described.name, checkpoint
        self.revision = None if base else self.described.revision
        self.sources: list[Tensors] = []  # Of the hashed trainable weights

    @cached_property
    def model_class(self) -> Any:
        found = getattr(transformers, self.described.class_name, None)
        if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
            raise CannotJudge(
                "log-probs", f"transformers has no {self.described.class_name}, and no other code is run."
            )
        return found

    @cached_property
    def module(self) -> Any:
        """With its frozen weights verified, and its trainable ones yet to be set."""
        described, copied = self.described, self.trace.start("frozen")
        needs_base = described.frozen or described.start or self.trace.step(self.trace.steps[0]).weights
        model = self.loaded(self.base if needs_base else None, self.revision)
        if described.peft_config:
            model = get_peft_model(model, self.adapter_config(described.peft_config))
        weights = dict(model.named_parameters())
        if unknown := [name for name in described.trainable if name not in weights]:
            raise CannotJudge("log-probs", f"The model was changed after it was built: its class has no {unknown[0]}.")
        self.sources = [{name: weight.data for name, weight in weights.items()}] if needs_base else []
        for name, weight in weights.items():
            weight.requires_grad_(name in described.trainable)
            if not weight.requires_grad:
                weight.data = copied[name] if name in copied else self.verified(name, weight.data)
                self.sources = [{key: each[key] for key in each if key != name} for each in self.sources]
        for name, buffer in model.named_buffers():
            if name in copied:
                buffer.data = copied[name]
        return model.eval().to(self.device)

    def loaded(self, name: str | None, revision: str | None = None) -> Any:
        config = self.model_class.config_class.from_dict(without_code(self.described.config))
        recorded = [*self.described.frozen.values(), *self.described.start.values()]
        dtypes = {DTYPES.get(each.dtype, torch.float32) for each in recorded} or {torch.float32}
        options: dict[str, Any] = {
            "dtype": min(dtypes, key=str) if len(dtypes) == 1 else torch.float32,
            # The others leave out some models' soft caps, or have no fp64.
            "attn_implementation": "sdpa" if self.described.attention == "sdpa" else "eager",
        }
        try:
            if name is None:
                model = self.model_class(config)
                model.set_attn_implementation(options["attn_implementation"])
            else:
                options |= {"revision": revision, "ignore_mismatched_sizes": True, "trust_remote_code": False}
                model = self.model_class.from_pretrained(name, config=config, **options)
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            raise CannotRun(f"The model {name} does not load: {first_line} If it has moved, give --base.") from error
        if hasattr(model, "set_experts_implementation"):
            model.set_experts_implementation("eager")
        return model

    def adapter_config(self, given: dict[str, Any]) -> Any:
        try:
            config_class = PEFT_TYPE_TO_CONFIG_MAPPING[PeftType(given["peft_type"])]
        except (KeyError, ValueError) as error:
            raise CannotJudge("log-probs", f"This PEFT has no adapter {given.get('peft_type')!r}.") from error
        known = {each.name for each in fields(config_class) if each.init} - {
            "runtime_config",
            "base_model_name_or_path",
        }
        options = {name: value for name, value in without_code(given).items() if name in known}
        start = str(options.get("init_lora_weights"))
        if "init_lora_weights" in options and not (start.startswith(CHANGES_THE_BASE) and self.described.frozen):
            options["init_lora_weights"] = True  # The trace has the weights, and some other ways need data.
        return config_class(**options)

    def verified(self, name: str, tensor: Tensor) -> Tensor:
        expected = self.described.frozen.get(name)
        if expected and (found := as_hashed(tensor, expected)) is not None:
            return found
        raise CannotRun(
            f"The base model has changed: {name} in {self.base} is not the weight that the run had. Give the model as "
            "it was with --base. If the script changes it after loading, record with copy_base=True, or --copy-base."
        )

    def weights(self, kept: Tensors, hashes: Mapping[str, Hashed]) -> Tensors | None:
        """All the trainable ones, or None if some that are only hashed are neither the base's nor the checkpoint's."""
        self.module  # noqa: B018
        if hashes and self.checkpoint:
            self.sources.append({name: each.data for name, each in self.loaded(self.checkpoint).named_parameters()})
            self.checkpoint = None
        found: dict[str, Tensor] = {}
        for name in (name for name in self.described.trainable if name not in kept):
            matches = (as_hashed(each[name], hashes[name]) for each in self.sources if name in each and name in hashes)
            if (match := next((each for each in matches if each is not None), None)) is None:
                return None
            found[name] = match
        return ChainMap(found, kept)  # type: ignore[arg-type]


def as_hashed(tensor: Tensor, expected: Hashed) -> Tensor | None:
    """A run may have loaded it in 16 bits, and then widened it."""
    for loaded_as in dict.fromkeys([tensor.dtype, torch.bfloat16, torch.float16]):
        if hashed(cast := tensor.to(loaded_as).to(DTYPES.get(expected.dtype, tensor.dtype))) == expected:
            return cast
    return None


def without_code(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {name: without_code(value) for name, value in config.items() if not any(part in name for part in NAMES_CODE)}
