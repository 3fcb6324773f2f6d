"""The run on Trainium, with the probe of the device and the launcher replaced."""

import json
import multiprocessing
import os
import re
import subprocess
import sys
import threading
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import neuron_trainer

from conformance.api.capabilities import Capabilities
from conformance.api.results import CannotRun
from conformance.api.settings import Settings, environment
from conformance.checks.dispatch import judge
from conformance.launch import processes
from conformance.subjects.neuron import TrainiumSubject
from conformance.trainium import cores, machine
from grpo_cli.check import main
from grpo_cli.hardware import on_this_machine
from grpo_runtime import devices
from neuron_impl import backends
from neuron_impl.topology import Topology
from scenarios import CATALOGUE

GOOD = machine.Installation("python", "3.11", "site-packages", "2.35", machine.SDK)


@pytest.fixture
def trn1(tmp_path, monkeypatch):
    (tmp_path / "neuron0").touch()
    tool = tmp_path / "neuron-ls"
    tool.write_text(f"#!/bin/sh\ncat {tmp_path}/listed\n")
    tool.chmod(0o755)
    (tmp_path / "listed").write_text(json.dumps([{"nc_count": 2, "neuron_processes": []}] * 2))
    for name, value in {"DEVICE_FOLDER": tmp_path, "AWS_ENVIRONMENTS": tmp_path, "NEURON_LS": [str(tool)]}.items():
        monkeypatch.setattr(machine, name, value)
    return tmp_path


def test_what_is_missing_is_named_with_what_to_run_instead(trn1, capsys):
    assert machine.find_devices().cores == [0, 1, 2, 3]
    steps = {
        "SDK is not installed": lambda: None,
        "Process 77 is using": lambda: (trn1 / "listed").write_text(
            '[{"nc_count": 2, "neuron_processes": [{"pid": 77}]}]'
        ),
        "Install aws-neuronx-tools": (trn1 / "neuron-ls").unlink,
        "There is no Neuron device": (trn1 / "neuron0").unlink,
    }
    for message, step in steps.items():
        step()
        assert main(["trainium"]) == 2
        said = capsys.readouterr().err
        assert message in said
        assert "nox -s conformance-cpu" in said


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"versions": machine.SDK | {"torch-neuronx": "2.9.0.2.15.32035+de43f57c"}},
            "is not of Neuron SDK 2.27 to 2.29",
        ),
        ({"versions": machine.SDK | {"torch-neuronx": "2.8.0.2.10.16998"}}, "is not of Neuron SDK"),
        ({"versions": machine.SDK | {"neuronx-cc": "1.0"}}, "placeholder"),
        ({"versions": {"neuronx-cc": "2.27.5334.0"}}, "but not torch-neuronx, libneuronxla"),
        ({"python_version": "3.13"}, "3.11 or 3.12"),
        ({"glibc": "2.34"}, "glibc 2.35"),
    ],
)
def test_a_wrong_sdk_is_refused(change, message, trn1, monkeypatch):
    monkeypatch.setattr(machine, "installation_of", lambda python: replace(GOOD, **change))
    with pytest.raises(CannotRun, match=message):
        machine.find_installation()


def test_the_machines_sdk_is_linked_and_else_the_last_that_trains_is_installed(trn1, monkeypatch):
    bare = replace(GOOD, python=sys.executable, versions={})
    monkeypatch.setattr(machine, "installation_of", lambda python: bare if python == sys.executable else GOOD)
    _, install = machine.setup_commands(machine.find_installation(), trn1 / "env")
    assert {"torch-neuronx==2.9.0.2.13.26312", f"--extra-index-url={machine.INDEX}"} < set(install)

    (trn1 / "aws_neuronx_venv_pytorch_2_9/bin").mkdir(parents=True)
    (trn1 / "aws_neuronx_venv_pytorch_2_9/bin/python").touch()
    assert machine.find_installation() == GOOD
    monkeypatch.undo()
    (trn1 / "sdk/torch_neuronx-2.9.0.2.11.1.dist-info").mkdir(parents=True)
    (trn1 / "sdk/torch_neuronx-2.9.0.2.11.1.dist-info/METADATA").write_text(
        "Name: torch_neuronx\nVersion: 2.9.0.2.11.1"
    )
    make, link, _ = machine.setup_commands(
        replace(GOOD, python=sys.executable, packages_folder=str(trn1 / "sdk")), trn1 / "env"
    )
    for command in ([*make, "--without-pip"], link):
        subprocess.run(command, check=True)
    assert machine.installation_of(link[0]).versions == {"torch-neuronx": "2.9.0.2.11.1"}


NATIVE = replace(
    GOOD,
    python_version="3.12",
    versions={"torch-neuronx": "2.14.3.0.4527", "neuronx-cc": "2.28.7631.0"},
    is_native=True,
)


@pytest.mark.parametrize(
    ("instance", "driver", "expected"),
    [("trn2.3xlarge", "2.31.7.0", True), ("trn2.48xlarge", "2.27.4.0", False), ("trn1.2xlarge", "2.31.7.0", False)],
)
def test_a_bare_machine_gets_the_stack_that_its_chips_and_driver_take(instance, driver, expected, trn1, monkeypatch):
    monkeypatch.setattr(machine, "installation_of", lambda python: replace(GOOD, python_version="3.12", versions={}))
    installation = machine.find_installation(machine.Devices(instance, [0], driver).suit_torch_neuron)
    words = {word for command in machine.setup_commands(installation, trn1 / "env") for word in command}
    assert ({"torch==2.14.0", "torch-neuronx==2.14.*", ".[neuron]"} < words, ".[xla]" in words) == (
        expected,
        not expected,
    )


def test_torch_neuron_is_known_by_its_version_and_is_left_as_it_is(trn1, monkeypatch):
    for name, version in NATIVE.versions.items():
        (info := trn1 / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}")
    monkeypatch.setenv("PYTHONPATH", str(trn1))
    found = replace(machine.installation_of(sys.executable), python_version="3.14", glibc="2.39")
    assert (found.is_native, machine.problem_with(found)) == (True, None)
    assert "torch-neuronx==2.14.3.0.4527" in machine.setup_commands(found, trn1 / "env")[-1]


def test_on_torch_neuron_the_subject_trainium_is_the_compiled_trainer_on_leased_cores(trn1, monkeypatch):
    monkeypatch.setattr(machine, "installation_of", lambda python: NATIVE)
    settings, _ = on_this_machine(Settings("trainium"))
    assert settings == Settings("compile", compiler="neuron", neuron_cores=4, device="neuron", accelerators=4)
    with environment(settings.as_environment()):
        assert Capabilities.of(object()).holds_cores
    monkeypatch.setattr(machine, "installation_of", lambda python: GOOD)
    with pytest.raises(CannotRun, match="this is the XLA stack"):
        on_this_machine(Settings("eager", device="neuron"))


def test_no_two_runs_hold_a_core(tmp_path):
    def wait_for_two():
        with cores.leased(2, 4, tmp_path) as pair:
            taken.append(pair)

    taken, waiting = [], threading.Thread(target=wait_for_two)
    with cores.leased(1, 4, tmp_path) as first, ExitStack() as second:
        assert (first, second.enter_context(cores.leased(2, 4, tmp_path))) == (range(1), range(2, 4))
        waiting.start()
        waiting.join(0.5)
        assert not taken
        second.close()
        waiting.join()
    assert taken == [range(2, 4)]


class OnTheCpu(TrainiumSubject):
    hardware = "CPU"


@pytest.fixture
def launched(monkeypatch):
    """Each launch is noted as it would be made, and then made on XLA's CPU device."""

    def launch(start_method, function, arguments, environments):
        calls.append((start_method, [{**os.environ, **each} for each in environments]))
        multiprocessing.set_forkserver_preload(list(processes.PRELOADED))
        with environment({"PJRT_DEVICE": "CPU", "TORCHELASTIC_RUN_ID": None}):
            return real("forkserver", function, arguments, environments)

    calls, real = [], processes.launch
    monkeypatch.setattr(processes, "launch", launch)
    monkeypatch.setenv(*Settings(neuron_cores=2).as_environment().popitem())
    monkeypatch.setenv("NEURON_CC_FLAGS", "--auto-cast all --model-type=transformer")
    monkeypatch.setenv("XLA_USE_BF16", "1")
    return calls


def test_a_run_across_cores_gets_its_cores_and_its_flags_and_is_right(launched):
    result = judge(CATALOGUE["sharding/replicas-lora"], OnTheCpu(), f"{__file__}:OnTheCpu")
    assert result.status == "pass", result.message
    assert result.details["compile_seconds"]
    ((method, (first, second)),) = launched
    assert (method, first["LOCAL_RANK"], second["LOCAL_RANK"]) == ("spawn", "0", "1")
    expected = {"PJRT_DEVICE": "NEURON", "NEURON_RT_VISIBLE_CORES": "0,1", "NEURON_RT_STOCHASTIC_ROUNDING_EN": "0"}
    expected |= {"NEURON_CC_FLAGS": "--model-type=transformer --auto-cast=none"}
    assert expected.items() <= second.items()
    assert "XLA_USE_BF16" not in second
    assert os.environ["XLA_USE_BF16"] == "1"


def test_a_run_that_lands_on_the_cpu_does_not_pass(launched):
    result = judge(CATALOGUE["rewards/scale-group"], TrainiumSubject(), "trainium")
    assert (result.status, len(launched)) == ("error", 1)
    assert "not on a Neuron core" in result.message


@pytest.fixture
def after_the_import(tmp_path, monkeypatch):
    """As torch-xla leaves the environment: it sets the device by the libraries alone."""

    def arrange(has_device, has_libraries, asked=None):
        (tmp_path / ("neuron0" if has_device else "null")).touch()
        monkeypatch.setattr(devices, "DEVICE_FOLDER", tmp_path)
        monkeypatch.setattr(backends, "find_spec", lambda name: has_libraries or name == "torch_xla")
        monkeypatch.setattr(backends, "device_at_launch", lambda: asked)
        monkeypatch.setenv("PJRT_DEVICE", asked or ("NEURON" if has_libraries else "CPU"))

    return arrange


@pytest.mark.parametrize(("has_device", "use_cpu", "expected"), [(1, 0, "NEURON"), (0, 0, "CPU"), (1, 1, "CPU")])
def test_auto_takes_neuron_only_where_there_is_a_device(has_device, use_cpu, expected, after_the_import):
    after_the_import(has_device, has_libraries=True)
    for topology in (Topology(), Topology(processes=2, tensor_size=2)):
        assert backends.best_backend(use_cpu, topology) == ("xla" if expected == "NEURON" else "eager")
    backends.choose_xla_device(use_cpu)
    assert os.environ["PJRT_DEVICE"] == expected


def test_a_device_without_its_libraries_or_the_reverse_is_refused(after_the_import):
    after_the_import(has_device=False, has_libraries=True, asked="NEURON")
    with pytest.raises(ValueError, match="there is no /dev/neuron device"):
        neuron_trainer({"backend": "xla"})
    after_the_import(has_device=True, has_libraries=False)
    with pytest.raises(ValueError, match="libneuronxla is not installed"):
        neuron_trainer({"backend": "auto", "use_cpu": False})


def test_what_nox_imports_needs_only_the_standard_library():
    root = Path(__file__).parents[2]
    imports = re.findall(r"^from (?:conformance|proofs).*", (root / "noxfile.py").read_text(), re.MULTILINE)
    assert imports
    subprocess.run([sys.executable, "-S", "-c", "\n".join(imports)], cwd=root, check=True)
