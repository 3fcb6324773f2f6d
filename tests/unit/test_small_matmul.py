import pytest
import torch

from neuron_impl.kernels.small_matmul import WeightsFirst


@pytest.mark.parametrize("bias", [True, False])
def test_a_wide_layer_gives_what_it_would_have(bias):
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(128, 192, bias=bias), torch.randn(5, 1, 128)
    inputs[0, 0, 0] = torch.nan
    with WeightsFirst():
        found = layer(inputs)
    assert "Clone" in str(found.grad_fn.next_functions) or "Add" in str(found.grad_fn)  # It took the other way.
    torch.testing.assert_close(found, layer(inputs), equal_nan=True)
