"""What is compiled for one layer serves for all that are like it."""

import pytest
import torch
from helpers import evidence, neuron_trainer, weights_of
from peft import LoraConfig

from conformance.fixtures.models import build_model
from neuron_impl.backends import compiled, open_backend
from scenarios.kinds import Model

OPTIONS = {"verify_model": False, "prompt_buckets": [16], "weight_decay": 0.1, "max_grad_norm": 0.1}


def deep(layers, options, lora=True):
    adapter = LoraConfig(r=2, target_modules="all-linear") if lora else None
    model = build_model(Model().but(num_hidden_layers=layers))
    return neuron_trainer(OPTIONS | options, model=model, peft_config=adapter)


def trained(layers, options, lora=True):
    trainer = deep(layers, options, lora)
    trainer.train()
    return [each.completion_ids for each in trainer.last_update.samples], weights_of(trainer.model)


@pytest.fixture
def operators(monkeypatch):
    """Of each graph that goes to the compiler, which here runs it as it is."""
    sizes = []
    compiled.place_for.cache_clear()
    monkeypatch.setattr(
        torch, "compile", lambda forward, **_: sizes.append(len(forward.__self__.graph.nodes)) or forward
    )
    yield sizes
    compiled.place_for.cache_clear()


@pytest.mark.parametrize(("options", "lora"), [({}, False), evidence({"bf16": True}, True)])
def test_a_deeper_model_gives_the_compiler_no_more_to_do(options, lora, operators):
    options = options | {"backend": "compile", "compiler": "eager", "max_steps": 1}
    trained(5, options, lora)
    shallow, operators[:] = sorted(operators), []
    compiled.place_for.cache_clear()
    trained(6, options, lora)
    assert len(operators) == len(shallow) > 6 and sum(operators) == pytest.approx(sum(shallow), rel=0.01)


@pytest.mark.parametrize(
    ("options", "lora"),
    [
        ({"backend": "compile", "compiler": "aot_eager"}, False),
        ({"backend": "xla", "optim": "adamw_torch", "adam_epsilon": 1e-3}, False),
        evidence({"backend": "xla"}, True),
        evidence({"backend": "compile"}, True),
    ],
)
def test_a_deep_model_trains_as_in_eager_mode(options, lora):
    options = {"optim": "sgd"} | options
    tokens, weights = trained(5, options, lora)
    eager_tokens, eager_weights = trained(5, options | {"backend": "eager", "compiler": "inductor"}, lora)
    assert tokens == eager_tokens
    torch.testing.assert_close(weights, eager_weights)


def test_xla_compiles_the_optimizers_step_for_one_layer():
    optimizer = deep(4, {"backend": "xla"}).optimizer
    optimizer.step(optimizer.placement.zeros())
    (layer,) = optimizer.layer_program.graphs.values()
    assert layer.structure.num_leaves == 4 * 14  # For each of a layer's matrices: a weight, zeros and two moments


def test_no_read_is_moved_ahead_of_a_write(operators):
    model, backend = build_model(Model().but(num_hidden_layers=5)), open_backend("compile", True, compiler="eager")
    backend.follow(model)

    def running_sums(total):
        first, found = total[:1], []
        for layer in model.model.layers:
            total.add_(layer.input_layernorm.weight.detach().sum())
            found.append(first * 2)
        return found

    assert backend.program(running_sums)(torch.zeros(2)) == running_sums(torch.zeros(2))
    assert len(operators) < 5
