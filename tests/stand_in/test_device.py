"""The stand-in refuses and counts what it says that it does."""

import pytest
import torch
import torch_neuronx

from conformance.stand_in import COUNTS


def ones(*shape):
    return torch.ones(shape, device="neuron")


def test_pytorch_takes_it_for_the_accelerator():
    assert torch.accelerator.current_accelerator(check_available=True).type == ones(2).device.type == "neuron"


@pytest.mark.parametrize(
    "mixed",
    [
        lambda: ones(2) + torch.ones(2),
        lambda: torch.cat([ones(2), torch.ones(2)]),
        lambda: ones(2).index_select(0, torch.tensor([0])),
        lambda: torch.ones(2)[torch.tensor([0], device="neuron")],
    ],
)
def test_mixed_devices_are_rejected(mixed):
    with pytest.raises(RuntimeError, match="device"):
        mixed()


def test_an_upload_shares_no_memory_and_a_view_does():
    uploaded = (host := torch.zeros(2, 2)).to("neuron")
    uploaded.T[0].add_(1)
    assert (uploaded.tolist(), host.any().item()) == ([[1, 0], [1, 0]], False)


def test_fp64_is_computed_as_fp32():
    value = torch.tensor([1.0], dtype=torch.float64, device="neuron")
    assert ((value + 1e-12).item(), (value + 1e-12).dtype) == (1, torch.float64)


def test_operations_reads_and_fallbacks_are_counted():
    values = ones(3)
    operations, reads, sorts = COUNTS.operations, COUNTS.reads, COUNTS.fallbacks["aten::sort"]
    doubled, ordered = values * 2, values.sort().values
    doubled.cpu(), ordered.cpu(), values.sum().item()
    assert (COUNTS.operations - operations, COUNTS.reads - reads) == (3, 2)
    assert COUNTS.fallbacks["aten::sort"] == sorts + 1
    assert "aten::sort" in torch_neuronx.get_fallback_ops()


def test_indexing_by_a_mask_is_a_read_since_the_host_must_learn_the_size():
    values = ones(3)
    mask, reads = values > 0, COUNTS.reads
    values[mask]
    assert COUNTS.reads == reads + 1
