"""Decoding as a captured graph, with a stand-in for CUDA's that replays operators on the tensors that they met."""

import pytest
import torch
from helpers import evidence, neuron_trainer, weights_of
from peft import LoraConfig
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from neuron_impl.backends import capture
from neuron_impl.backends.eager import EagerBackend


class Recording(TorchDispatchMode):
    """As in CUDA's capture, nothing that exists is changed and nothing may be read."""

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func is not torch.ops.aten._local_scalar_dense.default, "A read in a capture"
        if func._schema.is_mutable:
            self.overwritten.append((args[0], args[0].clone()))
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.calls.append((func, args, kwargs or {}, result))
        return result


@pytest.fixture
def replays(monkeypatch):
    def recorded(work):
        with Recording() as graph:
            work()
        for tensor, before in reversed(graph.overwritten):
            tensor.copy_(before)
        counts.append(0)

        @torch.no_grad()
        def replay():
            counts[-1] += 1
            for func, args, kwargs, result in graph.calls:
                for kept, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                    kept.copy_(new)

        return replay

    counts = []
    monkeypatch.setitem(capture.CAPTURES, "cpu", recorded)
    return counts


def outcome(trainer):
    trainer.train()
    return [each.completion_ids for each in trainer.last_update.samples], weights_of(trainer.model).tolist()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"top_k": 20, "bf16": True}, [10]),  # One graph for both steps, after the two tokens that warm it up
        ({"bf16": True, "optim": "sgd"}, [4, 4]),  # Which puts the weights at new addresses
        evidence({"backend": "compile", "compiler": "eager"}, [11]),
    ],
)
def test_a_replayed_graph_has_the_same_tokens_after_the_weights_have_moved(options, expected, replays, monkeypatch):
    if "compiler" in options:  # Dynamo would refuse to run under the stand-in's mode.
        monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    options = options | {"learning_rate": 0.5}
    monkeypatch.setattr(EagerBackend, "free_bytes", lambda _: 1 << 30)
    adapter = LoraConfig(r=2, target_modules="all-linear")
    captured = outcome(neuron_trainer(options, peft_config=adapter))
    assert replays == expected
    monkeypatch.delitem(capture.CAPTURES, "cpu")
    assert captured == outcome(neuron_trainer(options, peft_config=adapter))


def test_a_hook_is_called_for_every_token(replays):
    trainer, calls = neuron_trainer({"max_steps": 1}), []
    trainer.model.model.norm.register_forward_hook(lambda _, inputs, __: calls.append(inputs[0].shape[1]))
    trainer.train()
    assert (calls.count(1), replays) == (6, [])


@pytest.mark.parametrize(
    "access",
    [
        lambda hidden: hidden.sum().item(),
        lambda hidden: hidden[hidden > 0],
        lambda hidden: torch.tensor(0.5, device=hidden.device),
        lambda hidden: hidden.to("meta"),
    ],
)
def test_a_model_that_needs_the_host_is_not_captured(access, replays):
    trainer = neuron_trainer({"max_steps": 1})
    norm = trainer.model.model.norm
    norm.forward = lambda hidden, forward=norm.forward: (access(hidden), forward(hidden))[1]
    trainer.train()
    assert (trainer.state.global_step, replays) == (1, [])
