"""Eager mode's own forward pass for linear layers, against PEFT's."""

import pytest
import torch
from helpers import neuron_trainer
from peft import LoraConfig, inject_adapter_in_model

from neuron_impl.model.linear_layers import LinearLayers
from neuron_impl.model.wrapping import forwards_replaced


def adapted(**options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(32, 48), torch.nn.Tanh(), torch.nn.Linear(48, 20, bias=False))
    config = LoraConfig(r=4, lora_alpha=12, target_modules=["0"], init_lora_weights=False, **options)
    return inject_adapter_in_model(config, model).requires_grad_().eval()


def with_gradients(model):
    inputs = torch.randn(2, 5, 32, generator=torch.Generator().manual_seed(1), requires_grad=True)
    outputs = model(inputs)
    return outputs, torch.autograd.grad(outputs.square().sum(), [inputs, *model.parameters()])


@pytest.mark.parametrize("options", [{}, {"use_rslora": True}, {"use_dora": True}, {"lora_bias": True}])
def test_outputs_and_gradients_are_those_of_peft(options):
    expected = with_gradients(model := adapted(**options))
    with forwards_replaced(LinearLayers(model, None).for_training()):
        torch.testing.assert_close(with_gradients(model), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("may_copy", [True, False])
@torch.no_grad()
def test_decoding_merges_the_adapter_into_a_copy_if_there_is_room(may_copy):
    model, inputs = adapted(), torch.randn(3, 32)
    expected, before = model(inputs), [weight.clone() for weight in model.parameters()]
    forwards, made = LinearLayers(model, None).for_decoding(may_copy)
    with forwards_replaced(forwards):
        torch.testing.assert_close(model(inputs), expected)
    assert bool(made) == may_copy and all(map(torch.equal, model.parameters(), before))


@torch.no_grad()
def test_an_update_that_16_bits_would_round_away_still_reaches_decoding():
    model, inputs = adapted(), torch.ones(1, 32)
    model[0].base_layer.weight.copy_(torch.tensor([1.0, -1.0]).repeat(48, 16))
    model[0].base_layer.bias.zero_()
    model[0].lora_B["default"].weight.mul_(1e-4)
    expected = model[0](inputs)
    forwards, _ = LinearLayers(model, torch.bfloat16).for_decoding(True)
    with forwards_replaced(forwards), torch.autocast("cpu", torch.bfloat16):
        assert (model[0](inputs) - expected).norm() < 0.05 * expected.norm()


def test_a_hook_on_a_part_of_the_layer_still_runs():
    model, inputs = adapted(), torch.randn(3, 32)
    model[0].lora_A["default"].register_forward_hook(lambda _, __, output: 0 * output)
    expected = model(inputs)
    with forwards_replaced(LinearLayers(model, None).for_training()):
        torch.testing.assert_close(model(inputs), expected)


@pytest.mark.parametrize(("most_bytes", "is_copied"), [(None, True), (1000, False)])
@torch.no_grad()
def test_between_two_tokens_the_model_is_as_it_was(most_bytes, is_copied):
    """A tool may call it there, as with its adapter off."""
    adapter = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    trainer = neuron_trainer({"max_cache_bytes": most_bytes, "verify_model": False}, peft_config=adapter)
    model, decoder, ids = trainer.model, trainer.generator.sampler.decoder, torch.tensor([[10, 11, 12]])
    with model.disable_adapter():
        expected = model(ids).logits
    with decoder.sampling(), model.disable_adapter():
        assert bool(decoder.weights) == is_copied and torch.equal(model(ids).logits, expected)
