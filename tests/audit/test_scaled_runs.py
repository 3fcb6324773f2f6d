"""Runs on several processes, and with a server. The server here is the suite's stand-in."""

import pytest
from auditing import assert_right, assert_wrong, audit_of, audit_of_a_case, audited
from helpers import evidence, neuron_trainer, reference_trainer
from on_ranks import on_ranks, record_training
from served import server

from conformance.fixtures.models import build_model
from conformance.subjects.trl.trainer import TrlSubject
from grpo_runtime.vllm.server_state import Engine
from scenarios.runs import SERVED

pytestmark = pytest.mark.filterwarnings("ignore")
both = pytest.mark.parametrize("make", [neuron_trainer, reference_trainer])


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (neuron_trainer, {"fsdp": True}),
        evidence(reference_trainer, {"fsdp": True}),
        evidence(neuron_trainer, {"zero1": True}),
        evidence(neuron_trainer, {"tensor_parallel_size": 2}),
        evidence(reference_trainer, {"tensor_parallel_size": 2}),
        evidence(neuron_trainer, {"fsdp": True, "backend": "xla", "spmd_devices": 2}),
    ],
)
def test_on_two_devices(make, options, tmp_path):
    on_ranks(1 if "spmd_devices" in options else 2, record_training, make, options, tmp_path / "trace")
    assert_right(audit_of(tmp_path / "trace"), "order", "rewards", "advantages", "loss", "optimizer state")


@pytest.mark.parametrize(
    ("make", "options"), [(neuron_trainer, {}), (reference_trainer, {}), (neuron_trainer, {"vllm_overlap": True})]
)
def test_with_a_server(make, options, tmp_path):
    with server() as served:
        trainer = make(
            served | options | {"max_steps": 4, "output_dir": str(tmp_path / "run")}, model=build_model(SERVED)
        )
        assert_right(audited(trainer, tmp_path / "trace"), "sampling", "loss")


def test_trl_with_a_samplers_log_probs(tmp_path):
    """TRL reaches vLLM only over NCCL, so a recording stands in. Its tokens and log-probs are not the policy's."""
    audit = audit_of_a_case(TrlSubject(), "correction=token_truncate", tmp_path / "trace")
    assert [each.stage for each in audit.stages if not each.status.startswith("right")] == ["sampling"]


@both
def test_a_server_that_is_synced_only_once(make, tmp_path, monkeypatch):
    def only_the_first(engine, version):
        return 0.0 if engine.version else switch_to(engine, version)

    switch_to = Engine.switch_to
    monkeypatch.setattr(Engine, "switch_to", only_the_first)
    with server() as served:
        trainer = make(served | {"max_steps": 3, "output_dir": str(tmp_path / "run")}, model=build_model(SERVED))
        assert_wrong(audited(trainer, tmp_path / "trace"), "sampling", "stale")
