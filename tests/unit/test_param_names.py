import pytest
import torch
from helpers import ROWS, SMALL, neuron_trainer, varied
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper, offload_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel

import reference
from conformance.fixtures.models import build_model, build_tokenizer, randomize
from neuron_impl import NeuronGRPOTrainer, param_names
from reference.extras import param_names as reference_names
from scenarios.kinds import Model

BOTH = pytest.mark.parametrize(
    "unwrap", [reference_names.unwrapped_name, param_names.unwrapped_name], ids=["reference", "neuron"]
)


def holder(cls, key):
    """A real instance of a wrapper whose constructor needs a group of devices."""

    def wrap(inner):
        wrapper = object.__new__(cls)
        nn.Module.__init__(wrapper)
        wrapper._modules[key] = inner
        return wrapper

    return wrap


WRAPPERS = [
    checkpoint_wrapper,
    offload_wrapper,
    lambda inner: torch.compile(inner) if type(inner).__name__ != "OptimizedModule" else inner,
    nn.DataParallel,
    holder(nn.parallel.DistributedDataParallel, "module"),
    holder(FullyShardedDataParallel, "_fsdp_wrapped_module"),
    holder(SpmdFullyShardedDataParallel, "_orig_module"),
]


def awkward():
    """Its layers really have the names that wrappers use."""
    inner = nn.ModuleDict({name: nn.Linear(2, 2) for name in ("module", "base_layer", "_orig_mod", "original_module")})
    model = nn.ModuleDict({"model": inner})
    return nn.ModuleDict({"base_model": model, "base_layer_norm": nn.LayerNorm(2), "head": nn.Linear(2, 2)})


def all_names(unwrap, model):
    return [unwrap(model, name) for name, _ in nn.Module.named_parameters(model)]


@BOTH
@pytest.mark.parametrize("outer", WRAPPERS)
@pytest.mark.parametrize("inner", WRAPPERS)
def test_any_nesting_gives_the_unwrapped_names_back(unwrap, outer, inner):
    model, bare = awkward(), [name for name, _ in awkward().named_parameters()]
    layers = model["base_model"]["model"]
    layers["module"] = outer(inner(layers["module"]))
    model = inner(outer(model))
    assert all_names(unwrap, model) == bare
    # As `state_dict` has them
    short = [name.replace("_checkpoint_wrapped_module.", "") for name, _ in nn.Module.named_parameters(model)]
    assert [unwrap(model, name) for name in short] == bare


@BOTH
def test_the_names_of_peft_go_and_the_stale_copy_with_them(unwrap):
    bare = {name for name, _ in awkward().named_parameters()}
    model = get_peft_model(awkward(), LoraConfig(target_modules=["module"], modules_to_save=["head"]))
    found = dict(zip(dict(model.named_parameters()), all_names(unwrap, model), strict=True))
    adapter = {f"base_model.model.module.lora_{side}.default.weight" for side in "AB"}
    assert set(found.values()) == bare | adapter | {None}
    assert found["base_model.model.head.modules_to_save.default.weight"] == "head.weight"
    assert found["base_model.model.head.original_module.weight"] is None


class Traced(nn.Module):
    """A wrapper that the trainers do not know."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


def trainer_with(kind, rename, lora):
    def renamed(self, name):
        return rename(kind.own_name(self, name))

    model, cls = build_model(Model()), type("Renaming", (kind,), {"own_name": renamed})
    if lora:
        model = get_peft_model(model, LoraConfig(target_modules=["up_proj", "q_proj"]))
        randomize({name: weight for name, weight in model.named_parameters() if weight.requires_grad})
    layer = model.get_decoder().layers[0]
    layer.mlp = Traced(layer.mlp)
    if kind is NeuronGRPOTrainer:
        return neuron_trainer(model=model, cls=cls)
    return cls(
        model, varied, reference.GRPOConfig(**SMALL, save_strategy="no"), ROWS, processing_class=build_tokenizer()
    )


TRAINERS = pytest.mark.parametrize("kind", [reference.GRPOTrainer, NeuronGRPOTrainer])


@TRAINERS
@pytest.mark.parametrize("lora", [False, True])
def test_saving_goes_through_an_overridden_method(kind, lora, tmp_path):
    trainer = trainer_with(kind, lambda name: name.replace(".inner.", "."), lora)
    trainer.save_model(tmp_path)
    assert not [name for name in load_file(next(tmp_path.glob("*.safetensors"))) if "inner" in name]
    loaded = build_model(Model())
    loaded = PeftModel.from_pretrained(loaded, tmp_path) if lora else loaded.from_pretrained(tmp_path)
    ids = torch.tensor([[7, 8, 9]])
    assert torch.equal(loaded(ids).logits, trainer.model(ids).logits)


@TRAINERS
@pytest.mark.parametrize(
    ("rename", "message"),
    [
        (lambda name: name.replace("layers.1", "layers.0"), "would both be named model.layers.0.self_attn"),
        (lambda name: None if "lora_B" in name else name, "The LoRA weight .*lora_B.default.weight cannot be placed"),
    ],
)
def test_a_weight_that_would_be_lost_is_an_error(kind, rename, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        trainer_with(kind, rename, lora=True).save_model(tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))


@pytest.mark.parametrize("wrap", [torch.compile, nn.DataParallel])
def test_a_model_that_is_wrapped_whole_trains(wrap):
    assert neuron_trainer(model=wrap(build_model(Model()))).train().global_step == 2
