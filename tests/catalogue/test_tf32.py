"""Judging a trainer whose matrix products are in TF32, which is emulated on the CPU."""

import pytest
import torch
from helpers import evidence

from conformance.api.tensors import allows_tf32
from conformance.checks.dispatch import judge
from conformance.oracle.tf32 import Tf32
from conformance.subjects.neuron import NeuronSubject
from neuron_impl.parallel.layout import Placement
from scenarios import CATALOGUE
from scenarios.kinds import Parity


class InTf32(NeuronSubject):
    def __init__(self, precision="tf32"):
        super().__init__("eager")
        self.conformance |= {"precision": precision}

    def train(self, job):
        job.skips_self_checks = True  # The trainer holds a CPU to fp32.
        with Tf32():
            super().train(job)


def test_a_factor_keeps_ten_bits():
    with Tf32():
        products = torch.tensor([[1 + 3 * 2**-12], [-1 - 2**-12]]) @ torch.ones(1, 1)
    assert products.tolist() == [[1 + 2**-10], [-1]]


def test_the_switch_is_seen():
    assert not allows_tf32()
    try:
        torch.backends.cuda.matmul.allow_tf32 = True
        assert allows_tf32()
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


def test_it_fails_the_bounds_of_fp32_and_passes_its_own_where_a_percent_of_scale_fails(monkeypatch):
    scenario, gradient_of = CATALOGUE["objective/lora-kl"], Placement.gradient_of
    assert judge(scenario, InTf32(precision="any")).status == "fail"
    result = judge(scenario, InTf32())
    assert (result.status, result.details["precision"]) == ("pass", "tf32")
    monkeypatch.setattr(Placement, "gradient_of", lambda self, loss: gradient_of(self, 1.01 * loss))
    assert judge(scenario, InTf32()).status == "fail"


ON_ONE_DEVICE = [name for name, each in CATALOGUE.items() if type(each) is Parity and each.run.devices == 1]


@pytest.mark.parametrize("name", [evidence(name) for name in ON_ONE_DEVICE])
def test_a_right_trainer_raises_no_alarm(name):
    result = judge(CATALOGUE[name], InTf32())
    assert result.status in ("pass", "unsupported"), result.message
