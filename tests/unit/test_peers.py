"""What the subjects of other people's trainers share. `nox -s conformance-peers` runs the trainers themselves."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch

from conformance.api.known_failures import SHIPPED, known_path, read_known, with_known
from conformance.api.results import CannotRun, Mismatch, Result
from conformance.api.versions import DISTRIBUTIONS
from conformance.fixtures.models import saved_model
from conformance.fixtures.vllm.receiver import Receiver
from conformance.subjects import load_subject
from conformance.subjects.peers import base, stand_ins
from conformance.subjects.peers.finding import PEERS, peer_in_source
from proofs import scoreboard
from scenarios.kinds import Model

ROOT = Path(__file__).parents[2]
FAILED = {"scenario": "objective/dapo", "status": "fail"}


@pytest.mark.parametrize(
    ("source", "peer"),
    [
        ("from verl.trainer.ppo.v1 import PPOTrainerSync\nclass Mine(PPOTrainerSync): ...", "verl"),
        ("import swift.rlhf_trainers as rl\nclass Base(rl.GRPOTrainer): ...\nclass Mine(Base): ...", "swift"),
        ("from openrlhf.models import PolicyLoss as Loss\nclass Mine(Loss): ...", "openrlhf"),
        ("from tunix.rl.grpo import grpo_learner as g\nclass Mine(g.GRPOLearner[int]): ...", "tunix"),
        ("from unsloth import FastLanguageModel\nimport trl\nclass Mine(trl.GRPOTrainer): ...", "unsloth"),
        ("import trl\nclass Mine(trl.GRPOTrainer): ...", None),
        ("from verl.trainer.ppo import core_algos\nclass Mine: ...", None),
        ("import verl\nclass Mine(Mine): ...", None),
        ("class Mine(:", None),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_subclass_is_known_by_its_source(source, peer, encoding, tmp_path, monkeypatch):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/mine.py").write_text(source, encoding, newline="\r\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert peer_in_source(str(tmp_path / "package/mine.py"), "Mine") == peer_in_source("package.mine", "Mine") == peer


@pytest.mark.parametrize(
    "child",
    ["from .base import Base", "from package.base import Base", "from package import base\nclass Base(base.Base): ..."],
)
def test_a_base_class_is_followed_into_its_file(child, tmp_path, monkeypatch):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/base.py").write_text("import verl.trainer\nclass Base(verl.trainer.PPOTrainerSync): ...")
    (tmp_path / "package/child.py").write_text(f"{child}\nfrom package.child import Loop\nclass Mine(Loop, Base): ...")
    monkeypatch.syspath_prepend(tmp_path)
    assert peer_in_source("package.child", "Mine") == "verl"


def test_a_known_crash_excuses_no_other():
    known = read_known(SHIPPED / "verl-0.9.yaml")
    crashes = (Result("logprobs/gpt2", "error", "run", message=text) for text in ("no num_key_value_heads", "KeyError"))
    assert [with_known(each, known).status for each in crashes] == ["known", "error"]


def test_a_trainer_that_is_not_installed_is_named(monkeypatch):
    monkeypatch.setattr("conformance.subjects.peers.finding.find_spec", lambda _: None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(CannotRun, match="ms-swift is not installed here"):
        load_subject("swift")


def test_an_untested_release_says_so(monkeypatch):
    for module in (base, sys.modules[known_path.__module__]):
        monkeypatch.setattr(module, "installed_version", {"verl": "0.8.0", "ms-swift": base.TESTED["swift"]}.get)
    assert "not with 0.8.0" in base.untested("verl") and not base.untested("swift")
    with pytest.raises(CannotRun, match=r"no list for the verl that is installed, only for verl-0\.9"):
        known_path("verl")


@pytest.mark.parametrize("peer", PEERS)
def test_each_known_fault_has_a_reproduction_in_the_release_that_is_installed(peer):
    (path,) = SHIPPED.glob(f"{peer}-*.yaml")
    reproduced = re.findall(r"^def fault_(\w+)", (ROOT / f"reproductions/of_{peer}.py").read_text(), re.MULTILINE)
    assert {entry.fault for entry in read_known(path).values()} == set(reproduced)
    installed = tomllib.loads((ROOT / "proofs/peers/environments.toml").read_text())[peer]
    assert any(f"{DISTRIBUTIONS[peer]}=={base.TESTED[peer]}" in each for each in installed)


def test_actors_call_each_other_in_one_process():
    class Inner:
        async def double(self, values):
            values.append(2 * values[0])
            return values

    class Outer:
        def __init__(self):
            self.inner = stand_ins.Remote(Inner).remote()

        async def run(self, values):
            return await self.inner.double.remote(values), values

    result = stand_ins.Remote(Outer).options(num_gpus=1).remote().run.remote(stand_ins.ObjectRef([3]))
    assert stand_ins.get([result]) == [([3, 6], [3])]  # The inner one had a copy.


def test_the_real_ray_is_never_imported(tmp_path):
    (tmp_path / "ray.py").write_text("raise SystemExit('imported')")
    source = "from conformance.subjects.peers.stand_ins import run_ray_in_process as run; run(); import ray.util.queue"
    done = subprocess.run(
        [sys.executable, "-c", f"{source}; print(ray.is_initialized())"], cwd=tmp_path, capture_output=True
    )
    assert done.stdout.strip() == b"True", done.stderr


@pytest.mark.parametrize(
    ("name", "size", "words"),
    [("model._orig_mod.norm.weight", None, "does not have"), ("model.norm.weight", 3, "a shard of")],
)
def test_the_receiver_refuses_what_vllm_would_pass_over(name, size, words):
    receiver = Receiver("http://127.0.0.1:1", saved_model(Model())[0])  # It asks nothing of the server until `load`.
    weight = torch.ones_like(receiver.weights["model.norm.weight"])
    with pytest.raises(Mismatch, match=words):
        receiver.receive([(name, weight[:size])])
    receiver.receive([("model.norm.weight", weight)])
    assert receiver.weights["model.norm.weight"].equal(weight.zero_() + 1)


@pytest.mark.parametrize(
    "change",
    [{"expression": "objective"}, {"stopped_by": "SIGTERM"}, {"caveat": "New"}, {"results": [FAILED]}],
)
def test_the_scoreboard_takes_only_a_whole_check_that_is_explained(change):
    report = dict.fromkeys(("expression", "stopped_by", "bf16", "caveat", "versions", "replaced", "declared", "full"))
    report |= {"subject": "verl", "results": [FAILED | {"status": "known"}]}
    assert scoreboard.summary_of(report)["statuses"] == {"known": 1}
    assert scoreboard.summary_of(report, report | {"results": [FAILED | {"status": "pass"}]})["statuses"] == {"pass": 1}
    with pytest.raises(ValueError, match="verl"):
        scoreboard.summary_of(report | change)
