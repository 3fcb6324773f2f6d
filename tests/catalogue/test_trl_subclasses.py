"""Subclasses of TRL's trainer that go their own way round its methods."""

import functools

import pytest
import torch
import trl
from helpers import evidence
from torch.nn.functional import pad

from conformance.api.known_failures import with_known
from conformance.checks.dispatch import judge
from conformance.subjects.trl.releases import FEATURES_SINCE, LOSS_TYPES_SINCE, has_feature, lacks_loss_type
from conformance.subjects.trl.trainer import TrlSubject, playing
from scenarios import CATALOGUE


def result_of(scenario, trainer_class):
    return judge(CATALOGUE[scenario], TrlSubject(trainer_class))


class Reordering(trl.GRPOTrainer):
    def _compute_loss(self, model, inputs):
        flipped = {name: each.flip(0) if getattr(each, "ndim", 0) else each for name, each in inputs.items()}
        return super()._compute_loss(model, flipped)


class OtherSign(trl.GRPOTrainer):
    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        return batch | {"advantages": -batch["advantages"]}

    def _compute_loss(self, model, inputs):
        return super()._compute_loss(model, inputs | {"advantages": -inputs["advantages"]})


class OwnStep(trl.GRPOTrainer):
    scale = 1

    def training_step(self, model, inputs, num_items_in_batch):
        model.train()
        loss = self._compute_loss(model, self._prepare_inputs(inputs))
        (loss * self.scale).backward()
        self._step += 1
        return loss.detach()


@pytest.mark.parametrize("trainer_class", [Reordering, OtherSign, OwnStep])
@pytest.mark.parametrize("scenario", ["objective/rollout-over-two-steps", "metrics/micro-batches"])
def test_a_right_subclass_passes_whatever_it_keeps_inside(trainer_class, scenario):
    result = result_of(scenario, trainer_class)
    assert result.status == "pass", result.message


def with_rows(inputs, rows):
    return {name: each[rows] if getattr(each, "ndim", 0) else each for name, each in inputs.items()}


class SortedByLength(trl.GRPOTrainer):
    def _compute_loss(self, model, inputs):
        inputs.update(with_rows(inputs, inputs["completion_mask"].sum(1).argsort()))
        return super()._compute_loss(model, inputs)


class PaddedWider(trl.GRPOTrainer):
    def _compute_loss(self, model, inputs):
        shape = inputs["completion_ids"].shape
        wider = {name: pad(each, (0, 3)) for name, each in inputs.items() if getattr(each, "shape", None) == shape}
        wider |= {name: pad(inputs[name], (2, 0)) for name in ("prompt_ids", "prompt_mask")}
        return super()._compute_loss(model, inputs | wider)


class ScoredInChunks(trl.GRPOTrainer):
    def _get_per_token_logps_and_entropies(self, model, input_ids, attention_mask, *args, **kwargs):
        if len(input_ids) <= 3:
            return super()._get_per_token_logps_and_entropies(model, input_ids, attention_mask, *args, **kwargs)
        chunks = zip(input_ids.split(3), attention_mask.split(3), strict=True)
        parts = [self._get_per_token_logps_and_entropies(model, *chunk, *args, **kwargs) for chunk in chunks]
        return tuple(None if each[0] is None else torch.cat(each) for each in zip(*parts, strict=True))


class ScoredTwice(trl.GRPOTrainer):
    """First with other embeddings, as for a metric."""

    def _compute_loss(self, model, inputs):
        ids, mask = (torch.cat([inputs[f"prompt_{part}"], inputs[f"completion_{part}"]], 1) for part in ("ids", "mask"))
        with model.get_input_embeddings().register_forward_hook(lambda *call: 2 * call[-1]):
            self._get_per_token_logps_and_entropies(model, ids, mask, inputs["completion_ids"].size(1))
        return super()._compute_loss(model, inputs)


class Wrapped(trl.GRPOTrainer):
    """It wraps a method of the instance, and takes entries out of its inputs."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        score = self._get_per_token_logps_and_entropies
        self._get_per_token_logps_and_entropies = functools.wraps(score)(
            lambda model, input_ids, attention_mask, logits_to_keep, *args, **kwargs: score(
                model, input_ids, attention_mask, logits_to_keep, *args, **kwargs
            )
        )

    def _prepare_inputs(self, generation_batch):
        return dict(super()._prepare_inputs(generation_batch))

    def _compute_loss(self, model, inputs):
        return super()._compute_loss(model=model, inputs={name: inputs.pop(name) for name in list(inputs)})


HARMLESS = [Reordering, SortedByLength, PaddedWider, ScoredInChunks, ScoredTwice, Wrapped]
# One known failure from before the log-probs, one in them, and two from after them
KNOWN = [evidence("resume/reused-rollout"), "logprobs/dropout", "masks/overflow-in-tool-tokens", "metrics/flat-groups"]


@pytest.mark.parametrize("trainer_class", HARMLESS)
@pytest.mark.parametrize("scenario", KNOWN)
def test_a_harmless_subclass_has_trls_known_failures_and_no_others(trainer_class, scenario):
    result = with_known(result_of(scenario, trainer_class), TrlSubject().inherited_failures)
    assert result.status == "known", result.message


@pytest.mark.parametrize("trainer_class", HARMLESS)
def test_a_harmless_subclass_still_has_its_log_probs_compared(trainer_class):
    result = result_of("masks/tool-tokens-in-ratio", trainer_class)
    assert result.status == "pass", result.message
    assert "log-probs" in result.details["stages"]


def test_a_known_failure_in_log_probs_that_cannot_be_seen_is_still_known():
    class OwnScoring(trl.GRPOTrainer):
        def train(self, **arguments):
            del self._get_per_token_logps_and_entropies  # The suite's hook
            return super().train(**arguments)

    result = with_known(result_of("logprobs/gpt2", OwnScoring), TrlSubject().inherited_failures)
    assert (result.status, result.details["unseen"]) == ("known", ["log-probs"]), result.message


def test_wrong_log_probs_are_still_named_among_reordered_rows():
    class Hot(Reordering):
        def _compute_loss(self, model, inputs):
            with model.get_input_embeddings().register_forward_hook(lambda *call: 1.1 * call[-1]):
                return super()._compute_loss(model, inputs)

    assert result_of("objective/one-step", Hot).stage == "log-probs"


def test_a_wrong_one_cannot_hide_by_going_round_compute_loss():
    class Wrong(OwnStep):
        scale = 0.5

    assert result_of("objective/rollout-over-two-steps", Wrong).stage == "gradient"


def test_one_that_samples_elsewhere_is_told_so():
    class Elsewhere(trl.GRPOTrainer):
        def train(self, **arguments):
            del self.model.generate
            return super().train(**arguments)

    result = result_of("objective/one-step", Elsewhere)
    assert result.status == "unsupported"
    assert "never asked for" in result.message


def test_the_recorded_generate_takes_the_usual_forms_of_call():
    generate, ids = playing(lambda prompts: [[sum(prompt)] for prompt in prompts]), torch.tensor([[9, 7, 8]])
    assert generate(input_ids=ids, attention_mask=torch.tensor([[0, 1, 1]])).tolist() == [[9, 7, 8, 15]]
    output = generate(inputs=ids, return_dict_in_generate=True, num_return_sequences=2)
    assert output.sequences.tolist() == [[9, 7, 8, 24]] * 2


class WithoutEos(trl.GRPOTrainer):
    def _compute_loss(self, model, inputs):
        mask = inputs["completion_mask"] * (inputs["completion_ids"] != self.processing_class.eos_token_id)
        return super()._compute_loss(model, inputs | {"completion_mask": mask})


def test_a_mask_that_is_narrowed_inside_the_loss_is_named():
    assert "last token has a log-prob of 0" in result_of("objective/one-step", WithoutEos).cause


def test_trl_is_blamed_only_for_a_failure_at_the_stage_of_its_own():
    inherited, own = (result_of("metrics/flat-groups", each) for each in (OwnStep, WithoutEos))
    assert inherited.status == own.status == "fail"
    assert "--known trl" in inherited.cause
    assert "--known trl" not in own.cause


@pytest.mark.parametrize(("reason", "status"), [("No streams.", "unsupported"), ("", "error")])
def test_only_a_refusal_with_a_reason_is_unsupported(reason, status):
    class Unfinished(trl.GRPOTrainer):
        def __init__(self, **_):
            raise NotImplementedError(reason)

    assert result_of("objective/one-step", Unfinished).status == status


NEWEST = "parsing router_loss reward_kinds tools environments"


@pytest.mark.parametrize(
    ("version", "lacking"),
    [
        ("0.21.0", f"dapo cispo sapo luspo vespo batch_scaling env_mask correction {NEWEST}"),
        ("0.26.0.dev0", f"luspo vespo env_mask correction {NEWEST}"),
        ("1.0.0rc1", f"correction {NEWEST}"),
        ("1.17.0", f"correction {NEWEST}"),
        ("1.17.1+fork", NEWEST),
        ("1.20.0", ""),
        ("0.0.3", ""),
        ("unknown", ""),
    ],
)
def test_features_go_by_the_release_and_an_unknown_one_tries_them_all(version, lacking, monkeypatch):
    monkeypatch.setattr("trl.__version__", version)
    found = [*filter(lacks_loss_type, LOSS_TYPES_SINCE), *(name for name in FEATURES_SINCE if not has_feature(name))]
    assert found == lacking.split()


def test_a_loss_that_no_release_has_is_tried(monkeypatch):
    class Lacking(trl.GRPOTrainer):
        def _compute_loss(self, model, inputs):
            self.loss_type = "sapo, misspelt"
            return super()._compute_loss(model, inputs)

    assert result_of("objective/sapo", Lacking).status == "error"
    monkeypatch.delitem(LOSS_TYPES_SINCE, "sapo")
    assert [result_of("objective/sapo", each).status for each in (trl.GRPOTrainer, Lacking)] == ["pass", "unsupported"]
