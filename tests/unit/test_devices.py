"""Choosing the device and the back end, on machines that are emulated."""

from types import SimpleNamespace

import pytest
import torch
from helpers import neuron_trainer, reference_trainer

import reference
from grpo_cli.check import main
from grpo_runtime import devices
from neuron_impl import backends
from neuron_impl.sampling.cache_sizes import cache_bytes_in
from neuron_impl.topology import Topology


@pytest.fixture
def machine_with(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "DEVICE_FOLDER", tmp_path)
    monkeypatch.setattr(backends, "device_at_launch", lambda: None)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return lambda name: (tmp_path / name).touch()


@pytest.mark.parametrize(("node", "message"), [("nvidia0", "has a GPU, but torch"), ("neuron0", "has a Neuron device")])
@pytest.mark.parametrize("backend", ["auto", "eager", "compile", "xla", None])
def test_an_accelerator_that_cannot_be_used_is_an_error(backend, node, message, machine_with):
    machine_with(node)
    with pytest.raises(ValueError, match=f"{message}.*use_cpu=True"):
        neuron_trainer({"backend": backend, "use_cpu": False}) if backend else reference_trainer({"use_cpu": False})


def test_the_cpu_is_used_if_it_is_asked_for_or_the_gpu_is_hidden(machine_with, monkeypatch):
    machine_with("nvidia0")
    assert devices.open_device(use_cpu=True).type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.open_device(use_cpu=False).type == "cpu"


@pytest.mark.parametrize(("kind", "expected"), [("cuda", "eager"), ("xpu", "eager"), ("neuron", "compile")])
def test_auto_leaves_no_accelerator_to_xla(kind, expected, machine_with, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: SimpleNamespace(type=kind))
    assert [backends.best_backend(use_cpu, Topology()) for use_cpu in (False, True)] == [expected, "eager"]
    with pytest.raises(ValueError, match=f"torch-xla cannot use this machine's {kind} device"):
        backends.open_backend("xla", use_cpu=False)


@pytest.mark.parametrize(("free", "expected"), [(None, 2 << 30), (25 << 30, 8 << 30), (64 << 30, 16 << 30), (-5, 1)])
def test_the_kv_cache_takes_a_share_of_free_memory(free, expected):
    assert cache_bytes_in(free) == expected


def test_the_reference_follows_the_launchers_precision(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert reference.GRPOConfig().bf16


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("eager --device mtia", "--device mtia cannot be used here"),
        ("eager --device cuda:1", "Choose among GPUs with CUDA_VISIBLE_DEVICES"),
        ("eager --device neuron", "There is no Neuron device"),
        ("eager --lazy", "--lazy is for the subjects xla and trainium"),
    ],
)
def test_a_check_on_a_device_that_is_not_there_is_refused(arguments, message, capsys):
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err
