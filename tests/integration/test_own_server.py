"""`use_vllm=True` with no server. vLLM here is a relay to the suite's stand-in, and real in `nox -s vllm-own`."""

import json
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from helpers import neuron_trainer, reference_trainer, weights_of
from peft import LoraConfig
from served import server

from conformance.fixtures.models import build_model
from neuron_impl import EngineError
from scenarios.runs import SERVED

both = pytest.mark.parametrize("make", [neuron_trainer, reference_trainer])
RELAY = """#!{python} -S
import json, os, socket, socketserver, subprocess, sys, threading
child = subprocess.Popen(["sleep", "600"])
path = sys.argv[3].removeprefix("--uds=")
seen = dict(argv=sys.argv, pids=[os.getpid(), child.pid], path=path, mode=os.stat(os.path.dirname(path)).st_mode)
with open(sys.argv[0] + ".json", "w") as file:
    json.dump(seen | dict(environ=dict(os.environ)), file)

def copy(source, target):
    while data := source.recv(65536):
        target.sendall(data)
    target.shutdown(socket.SHUT_WR)

class Relay(socketserver.BaseRequestHandler):
    def handle(self):
        engine = socket.create_connection(("127.0.0.1", {port}))
        threading.Thread(target=copy, args=(self.request, engine)).start()
        copy(engine, self.request)

socketserver.ThreadingUnixStreamServer(path, Relay).serve_forever()
"""
KILLED = """
import sys, time, types
from grpo_runtime.vllm.client import Client
from grpo_runtime.vllm.own_server import OwnServer
own = OwnServer(types.SimpleNamespace(vllm_python=sys.argv[1], output_dir=sys.argv[2]), [])
own.start(Client(own.url, 1, 1))
print(flush=True)
time.sleep(600)
"""


def program(path, text):
    path.write_text(text)
    path.chmod(0o700)
    return str(path)


@pytest.fixture
def vllm(tmp_path):
    with server() as served:
        port = served["vllm_server_base_url"].rpartition(":")[2]
        python = program(tmp_path / "python", RELAY.format(python=sys.executable, port=port))
        yield SimpleNamespace(python=python, seen=lambda: json.loads(Path(f"{python}.json").read_text()))


def named():
    (model := build_model(SERVED)).config.name_or_path = "someone/model"
    return model


def is_gone(seen):
    def is_alive(pid):
        return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    for _ in range(200):
        if not (any(map(is_alive, seen["pids"])) or Path(seen["path"]).parent.exists()):
            return True
        time.sleep(0.05)
    return False


@both
def test_a_private_server_is_started_synced_and_stopped(make, vllm, tmp_path, monkeypatch):
    monkeypatch.setenv("MASTER_PORT", "1")
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:9")
    options = {
        "use_vllm": True,
        "vllm_python": vllm.python,
        "vllm_max_model_length": 99,
        "output_dir": tmp_path / "out",
    }
    trainer = make(options, model=named(), peft_config=LoraConfig(r=4, target_modules="all-linear"))
    for trainer.state.max_steps in (1, 2):  # The second time, on a new server
        trainer.train()
        assert is_gone(seen := vllm.seen())
    assert stat.S_IMODE(seen["mode"]) == 0o700 and "MASTER_PORT" not in seen["environ"]
    assert {"--model=someone/model", "--enable-lora", "--max-model-len=99", "--dtype=float32"} <= set(seen["argv"])
    assert not [flag for flag in seen["argv"] if flag.startswith(("--host", "--port"))]
    assert [each["sampling/policy_version"] for each in trainer.state.log_history if "reward" in each] == [0, 1]


def test_it_ends_with_a_trainer_that_is_killed(vllm, tmp_path):
    with subprocess.Popen([sys.executable, "-c", KILLED, vllm.python, tmp_path], stdout=subprocess.PIPE) as trainer:
        trainer.stdout.readline()
        assert Path(vllm.seen()["path"]).is_socket()
        trainer.send_signal(signal.SIGKILL)
    assert is_gone(vllm.seen())


@pytest.mark.parametrize(
    ("text", "words"), [("#!/bin/sh\necho Out of memory; exit 1", "Out of memory"), ("", "No such")]
)
def test_one_that_does_not_start_is_told_with_the_end_of_its_log(text, words, tmp_path):
    python = program(tmp_path / "python", text) if text else tmp_path / "none"
    with pytest.raises(EngineError, match=f"(?s)vLLM did not start.*{words}"):
        neuron_trainer({"use_vllm": True, "vllm_python": python, "output_dir": tmp_path}, model=named()).train()


@both
def test_without_vllm_the_trainer_says_so_and_samples_by_itself(make):
    with pytest.warns(UserWarning, match="vLLM is not installed"):
        trainers = make({"use_vllm": True, "vllm_gpu_memory_utilization": 0.1}), make()
    for trainer in trainers:
        trainer.train()
    assert torch.equal(*(weights_of(each.model) for each in trainers))
