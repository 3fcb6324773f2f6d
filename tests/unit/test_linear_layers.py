"""Eager mode's own forward pass for linear layers, against PEFT's."""

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model

from neuron_impl.model.linear_layers import LinearLayers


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
    with LinearLayers(model, None).for_training():
        torch.testing.assert_close(with_gradients(model), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("may_copy", [True, False])
@torch.no_grad()
def test_decoding_merges_the_adapter_into_a_copy_if_there_is_room(may_copy):
    model, inputs = adapted(), torch.randn(3, 32)
    expected, before = model(inputs), [weight.clone() for weight in model.parameters()]
    replaced, made = LinearLayers(model, None).for_decoding(may_copy)
    with replaced:
        torch.testing.assert_close(model(inputs), expected)
    assert bool(made) == may_copy and all(map(torch.equal, model.parameters(), before))


@torch.no_grad()
def test_an_update_that_16_bits_would_round_away_still_reaches_decoding():
    model, inputs = adapted(), torch.ones(1, 32)
    model[0].base_layer.weight.copy_(torch.tensor([1.0, -1.0]).repeat(48, 16))
    model[0].base_layer.bias.zero_()
    model[0].lora_B["default"].weight.mul_(1e-4)
    expected = model[0](inputs)
    with LinearLayers(model, torch.bfloat16).for_decoding(True)[0], torch.autocast("cpu", torch.bfloat16):
        assert (model[0](inputs) - expected).norm() < 0.05 * expected.norm()


def test_a_hook_on_a_part_of_the_layer_still_runs():
    model, inputs = adapted(), torch.randn(3, 32)
    model[0].lora_A["default"].register_forward_hook(lambda _, __, output: 0 * output)
    expected = model(inputs)
    with LinearLayers(model, None).for_training():
        torch.testing.assert_close(model(inputs), expected)
