"""Why a run is not learning: in an audit, and as warnings of our own trainers."""

import json
import warnings

import pytest
import torch
from auditing import audited, trl_trainer
from helpers import ROWS, neuron_trainer, reference_trainer, varied

from conformance.audit import forms
from conformance.fixtures.models import build_model
from scenarios.kinds import Model
from scenarios.vocabulary import EOS

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.quick]
both = pytest.mark.parametrize("make", [neuron_trainer, reference_trainer])
LEAKING = [{"prompt": f"w9 w{20 + n} w10", "answer": f"w{20 + n}"} for n in range(6)]


def mistyped(completions, answer, **_):
    return [float(text.strip() == right) for text, right in zip(completions, answer, strict=True)]


def well_typed(completions, answer, **_):
    return mistyped(completions, list(map(str, answer)))


def silent(completions, **_):
    return [None] * len(completions)


def length(completion_ids, **_):
    return list(map(len, completion_ids))


def of_any_length(prompts, seeds):
    return [[9 + seed % 11] * (2 + index % 4) + [EOS] for index, seed in enumerate(seeds)]


def collapsing():
    def sampler(prompts, seeds):
        lengths.append(70 if len(lengths) < 2 else 1)
        return [[9 + index % 5] * (lengths[-1] - 1) + [EOS] for index in range(len(prompts))]

    lengths = []
    return {"options": {"max_steps": 4, "max_completion_length": 70}, "sampler": sampler}


SYMPTOMS = {
    "'mistyped' gave every completion 0.*one type": lambda: {"options": {"max_steps": 3}, "reward": [varied, mistyped]},
    "'silent' returned None for every": lambda: {"options": {"max_steps": 3}, "reward": [varied, silent]},
    "fallen from 70 tokens to 1": collapsing,
    "prompts hold their own answer": lambda: {"rows": LEAKING},
}


@both
@pytest.mark.parametrize("words", SYMPTOMS)
def test_the_trainer_and_the_audit_both_warn(make, words, tmp_path):
    with pytest.warns(UserWarning, match=words):
        audit = audited(make(**SYMPTOMS[words]()), tmp_path / "trace")
    assert any(words.partition(".*")[0] in each for each in audit.warnings)


@both
def test_a_sound_run_gets_no_warning(make, tmp_path):
    def other(completion_ids, **_):
        return [ids[0] % 7 for ids in completion_ids]

    rows = [{"prompt": row["prompt"]} for row in ROWS]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        audit = audited(make({"max_steps": 6}, [varied, other], rows, sampler=of_any_length), tmp_path / "trace")
    assert not [each for each in caught if "grpo_runtime" in each.filename]
    assert not audit.warnings


def test_the_datasets_own_answer_tells_a_hard_task_from_a_broken_reward(tmp_path):
    audit = audited(trl_trainer(reward=[mistyped, well_typed]), tmp_path / "trace")
    assert [each.answer_scores for each in audit.rewards] == [False, True]
    assert audit.figures["flat_groups"] == 1
    assert any("'well_typed'" in each and "can tell them apart" in each for each in audit.warnings)
    assert any("100% of the groups have equal rewards" in each for each in audit.warnings)


def test_shares_and_the_correlation_with_length(tmp_path):
    options = {"reward_weights": [1, 0.001], "max_steps": 3}
    audit = audited(reference_trainer(options, [length, varied], sampler=of_any_length), tmp_path / "trace")
    assert [round(each.share, 2) for each in audit.rewards] == [1, 0]
    assert audit.rewards[0].length_correlation == pytest.approx(1)
    assert any("'varied'" in each and "drown" in each for each in audit.warnings)
    assert any("teaches longer replies" in each for each in audit.warnings)


def test_options_that_stop_all_learning(tmp_path):
    options = {"learning_rate": 0, "max_completion_length": 2, "mask_truncated_completions": True}
    warned = " ".join(audited(trl_trainer(options), tmp_path / "trace").warnings)
    assert "learning_rate is 0" in warned and "mask_truncated_completions leaves those out" in warned


def test_truncation_and_a_doubled_special_token(tmp_path):
    trainer = trl_trainer({"max_completion_length": 2})
    bos = trainer.processing_class.bos_token
    trainer.train_dataset = trainer.train_dataset.map(lambda row: {"prompt": f"{bos} {row['prompt']}"})
    audit = audited(trainer, tmp_path / "trace")
    assert any("are cut off before they end" in each for each in audit.warnings)
    assert any(f"have {bos!r} twice" in each for each in audit.warnings)


@pytest.mark.parametrize(("dtype", "are_lost"), [(torch.bfloat16, True), (torch.float32, False)])
def test_updates_that_vanish_in_bf16(dtype, are_lost, tmp_path):
    audit = audited(trl_trainer({"learning_rate": 1e-6}, model=build_model(Model()).to(dtype)), tmp_path / "trace")
    assert audit.status == 0
    assert any("spacing of their type" in each for each in audit.warnings) == are_lost


def test_the_users_text_stays_text(tmp_path):
    hostile = "<script>alert(1)</script>\x1b[2J"

    def reward(completion_ids, **_):
        return varied(completion_ids)

    reward.__name__ = hostile
    audit = audited(trl_trainer(reward=reward, rows=[row | {"answer": hostile} for row in ROWS]), tmp_path / "trace")
    page = forms.html(audit)
    assert "<script" not in page and "&lt;script&gt;" in page
    assert all(each.text in page for each in audit.groups[0].completions if "<" not in each.text)
    assert "\x1b" not in forms.text(audit)
    assert json.loads(audit.json())["rewards"][0]["name"] == hostile
