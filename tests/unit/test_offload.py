import pytest
import torch
from helpers import neuron_trainer
from torch.multiprocessing.reductions import StorageWeakRef

from neuron_impl.model import offload
from reference.extras.offload import offloading as plain_offloading

BOTH = pytest.mark.parametrize(
    "offloading", [lambda model: plain_offloading(), offload.offloading], ids=["plain", "tuned"]
)


def reused_buffer(x):
    scratch = x.detach().clone()
    first = (x * scratch.clone()).sum()
    return first + (x * scratch.mul_(3)).sum()


CASES = {
    "a transpose": lambda x: (x @ x.T).sum() + (x.T * x).sin().sum(),
    "slices that overlap": lambda x: (x[1:, 2:] * x[:-1, :-2]).sum() + x[::2].cos().sum(),
    "a broadcast": lambda x: (x[3].expand(32, 32) * x).sum(),
    "another type over the same bytes": lambda x: (x * x.detach().view(torch.int32).sign()).sum() + x.square().sum(),
    "a conjugate": lambda x: (torch.view_as_complex(x.view(32, 16, 2)).conj() * torch.complex(x, x)[:, :16]).imag.sum(),
    "addresses that are used again": lambda x: sum((x + n).sin().sum() for n in range(6)),
    "a buffer that is written": reused_buffer,
    "an empty view": lambda x: x[:0].sin().sum() + x.sin().sum(),
}


@BOTH
@pytest.mark.parametrize("case", CASES)
def test_the_gradient_is_the_same_bit_for_bit(offloading, case):
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(32, 32), torch.randn(32, 32)
    expected = torch.autograd.grad(CASES[case](layer(inputs)), layer.weight)[0]
    with offloading(layer):
        loss = CASES[case](layer(inputs))
    for _ in range(2):
        assert torch.equal(torch.autograd.grad(loss, layer.weight, retain_graph=True)[0], expected)


def test_a_storage_is_copied_once_and_freed_and_a_weight_never(monkeypatch):
    copied, build = [], offload.HostCopy.__init__
    monkeypatch.setattr(offload.HostCopy, "__init__", lambda self, tensor: build(self, tensor) or copied.append(self))
    layer = torch.nn.Linear(64, 64)
    with offload.offloading(layer):
        hidden = torch.ones(16, 64, requires_grad=True) + 1
        original = StorageWeakRef(hidden.untyped_storage())
        loss = layer(hidden).sum() + (hidden.T @ hidden).sum() + (hidden @ layer.weight.detach()).sum()
    del hidden
    assert original.expired()
    assert [len(each.bytes) for each in copied] == [16 * 64 * 4]
    loss.backward()


def test_the_bf16_cast_of_a_weight_is_made_again_and_not_offloaded(monkeypatch):
    copied, build = [], offload.HostCopy.__init__
    monkeypatch.setattr(offload.HostCopy, "__init__", lambda self, tensor: build(self, tensor) or copied.append(self))
    layer, inputs = torch.nn.Linear(64, 64).requires_grad_(False), torch.randn(16, 64, requires_grad=True)
    with torch.autocast("cpu", cache_enabled=False):
        expected = layer(inputs).sum()
        with offload.offloading(layer, autocast=True):
            loss = layer(inputs).sum()
    assert not copied
    assert torch.equal(*(torch.autograd.grad(each, inputs)[0] for each in (loss, expected)))


@pytest.mark.parametrize("offloaded", [False, True])
def test_with_checkpointing_the_input_of_each_layer_is_offloaded(offloaded):
    trainer = neuron_trainer({"activation_offloading": offloaded, "activation_checkpointing": True, "max_steps": 1})
    inputs, alive, gradient_of = [], [], trainer.placement.gradient_of
    for layer in trainer.model.model.layers:
        layer.register_forward_pre_hook(lambda _, args: inputs.append(StorageWeakRef(args[0].untyped_storage())))
    trainer.placement.gradient_of = lambda loss: (
        alive.append([not each.expired() for each in inputs[-2:]]) or gradient_of(loss)
    )
    trainer.train()
    assert alive[0] == [not offloaded] * 2


def test_on_xla_the_user_is_told_that_it_recomputes():
    with pytest.warns(UserWarning, match="activations are recomputed and not moved to the host"):
        neuron_trainer({"activation_offloading": True, "backend": "xla"})
