"""A trace that is damaged, partial or newer names the cause, and reading one runs nothing of it."""

import json
import shutil

import pytest
import torch
from auditing import assert_right, audit_of, audited, trl_trainer
from helpers import reference_trainer
from peft import LoraConfig
from safetensors.torch import load_file, save_file

import conformance
from conformance.api.results import CannotRun
from conformance.fixtures.models import build_model, saved_model
from conformance.trace.folder import Trace, checksum
from scenarios.kinds import Model

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.quick]


def with_lora(model, **options):
    return reference_trainer(options, model=model, peft_config=LoraConfig(r=2, target_modules="all-linear"))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    trainer = with_lora(str(shutil.copytree(saved_model(Model())[0], folder / "base")))
    conformance.record(trainer, folder / "trace")
    trainer.train()
    return folder


@pytest.fixture
def trace(original, tmp_path):
    return shutil.copytree(original / "trace", tmp_path / "a trace, copied")


def edit(path, change):
    data = json.loads(path.read_text())
    change(data)
    path.write_text(json.dumps(data))


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-20])


DAMAGE = {
    "There is no folder": shutil.rmtree,
    "has no trace.json": lambda trace: (trace / "trace.json").unlink(),
    "holds no finished step": lambda trace: [path.unlink() for path in trace.glob("step-*.json")],
    "step-2.safetensors is missing": lambda trace: (trace / "step-2.safetensors").unlink(),
    "step-1.safetensors is damaged": lambda trace: cut_short(trace / "step-1.safetensors"),
    "tokenizer.json is damaged": lambda trace: cut_short(trace / "tokenizer/tokenizer.json"),
    "step-1.json is damaged, or was cut short": lambda trace: cut_short(trace / "step-1.json"),
    "trace.json is damaged at its top": lambda trace: (trace / "trace.json").write_text("[]"),
    "it holds step 1": lambda trace: shutil.copy(trace / "step-1.json", trace / "step-2.json"),
    "damaged at draws.0.sampled": lambda trace: edit(
        trace / "step-1.json", lambda step: step["draws"][0].update(sampled=1)
    ),
    "has format 2, and this release reads 1": lambda trace: edit(
        trace / "trace.json", lambda it: it.update(format=2, model=0)
    ),
    "which is outside it": lambda trace: edit(trace / "trace.json", lambda it: it["checksums"].update({"../x": ""})),
    "cannot take the run's options": lambda trace: edit(trace / "trace.json", lambda it: it.update(options={})),
    "If it has moved, give --base": lambda trace: edit(
        trace / "trace.json", lambda it: it["model"].update(name=str(trace / "gone"))
    ),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_damage_is_named(words, trace):
    DAMAGE[words](trace)
    with pytest.raises(CannotRun, match=words):
        audit_of(trace)


def test_a_partial_trace_is_judged_as_far_as_it_goes(trace):
    (trace / "step-2.json").rename(trace / "step-2.partial")
    assert_right(audit := audit_of(trace))
    assert "it lacks step 2" in audit.verdict


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_that_an_editor_has_saved_again(encoding, trace):
    for path in trace.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding=encoding, newline="\r\n")
    assert_right(audit_of(trace))


def test_a_frozen_base_is_hashed_and_not_copied(original, trace, tmp_path):
    opened = Trace.open(trace)
    assert opened.header.model.frozen and not opened.start("frozen")
    moved = shutil.copytree(original / "base", tmp_path / "moved")
    assert_right(audit_of(trace, base=str(moved)))
    weights = load_file(moved / "model.safetensors")
    weights["model.norm.weight"][0] += 0.5
    save_file(weights, moved / "model.safetensors")
    with pytest.raises(CannotRun, match=r"base model has changed: .*model\.norm\.weight"):
        audit_of(trace, base=str(moved))


def test_a_base_that_was_changed_in_memory_can_be_copied(tmp_path):
    def trainer():
        model = type(build_model(Model())).from_pretrained(saved_model(Model())[0])
        model.model.norm.weight.data *= 2
        return with_lora(model)

    with pytest.raises(CannotRun, match="copy_base"):
        audited(trainer(), tmp_path / "hashed")
    assert_right(audited(trainer(), tmp_path / "copied", copy_base=True))


def test_no_code_of_a_trace_is_run(trace, tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    for folder in (trace, trace / "tokenizer"):
        (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    config = trace / "tokenizer/tokenizer_config.json"
    edit(config, lambda it: it.update(auto_map={"AutoTokenizer": ["custom.Own", "custom.Own"]}))

    def change(header):
        header["checksums"]["tokenizer/tokenizer_config.json"] = checksum(config)
        header["model"]["config"] |= {"auto_map": {"AutoModelForCausalLM": "custom.Own"}}
        header["model"]["class_name"] = "custom.Own"

    edit(trace / "trace.json", change)
    assert audit_of(trace).status == 2
    assert not (tmp_path / "ran").exists()


def test_whoever_may_read_its_json_may_read_its_tensors(original):
    assert len({path.stat().st_mode for path in (original / "trace").glob("*.*")}) == 1


def test_a_trace_holds_no_credential(tmp_path):
    trainer = trl_trainer({"hub_token": "hf_secret", "output_dir": str(tmp_path / "hf_secret"), "max_steps": 1})
    audited(trainer, tmp_path / "trace")
    assert not [path for path in (tmp_path / "trace").rglob("*.*") if b"hf_secret" in path.read_bytes()]


def test_an_earlier_trace_is_moved_aside(original, trace):
    before = (trace / "step-1.json").read_bytes()
    with pytest.warns(UserWarning, match="is now in"):
        assert_right(audited(reference_trainer(), trace))
    assert (trace.with_name(f"{trace.name}.1") / "step-1.json").read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "words"),
    [({"steps": 4}, "whole numbers"), ({"steps": range(3)}, "the first is 1"), ({"steps": []}, "must name a step")],
)
def test_wrong_steps_are_refused_at_once(arguments, words, tmp_path):
    with pytest.raises((TypeError, ValueError), match=words):
        conformance.record(reference_trainer(), tmp_path / "trace", **arguments)


def test_a_wrong_trainer_or_folder_is_refused_at_once(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match=r"holds other files, such as notes\.txt"):
        conformance.record(reference_trainer(), tmp_path)
    with pytest.raises(TypeError, match="can write a trace by itself"):
        conformance.record(torch.nn.Linear(1, 1), tmp_path / "trace")


def test_a_full_disk_stops_the_recording_and_not_the_run(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("conformance.recording.recorder.write_step", fail)
    conformance.record(trainer := reference_trainer(), tmp_path / "trace")
    with pytest.warns(UserWarning, match="has stopped: OSError: No space"):
        trainer.train()
    assert trainer.state.global_step == 2
