"""Variants that give each token an advantage, or select their samples."""

from dataclasses import dataclass, replace
from itertools import combinations, product
from pathlib import Path

import pytest
import torch
import trl

import reference
from conformance.checks.dispatch import judge
from conformance.subjects import load_subject
from conformance.subjects.functions import FunctionsSubject
from conformance.subjects.reference import ReferenceSubject
from conformance.subjects.trl.trainer import TrlSubject
from proofs.forks import Edit, import_fork
from reference.objective import grpo_loss
from scenarios import CATALOGUE

EXAMPLES = Path(__file__).parents[2] / "examples"
EntropyShaped = load_subject(f"{EXAMPLES}/token_advantages.py:EntropyShaped").trainer_class
Shortest = load_subject(f"{EXAMPLES}/selection.py:Shortest").trainer_class
entropy_shaped, shortest = EntropyShaped.conformance["token_advantages"], Shortest.conformance["selection"]
SCENARIOS = ["objective/clip", "objective/grpo", "objective/kl", "objective/rollout-over-two-steps"]


def result_of(scenario, trainer):
    return judge(
        CATALOGUE[scenario], (TrlSubject if issubclass(trainer, trl.GRPOTrainer) else ReferenceSubject)(trainer)
    )


def status(scenario, trainer):
    result = result_of(scenario, trainer)
    return f"fail at {result.stage}" if result.status == "fail" else f"{result.status} {result.message}".strip()


def variant(base, **members):
    return type("Variant", (base,), members)


def configured(base, **conventions):
    @dataclass
    class Config(reference.GRPOConfig):
        def __post_init__(self):
            vars(self).update(conventions)
            super().__post_init__()

    return variant(base, config_class=Config)


# The examples


@pytest.mark.parametrize("scenario", [*SCENARIOS, "masks/tool-tokens", "resume/reused-rollout", "invariance/row-order"])
@pytest.mark.parametrize("trainer", [EntropyShaped, Shortest])
def test_an_example_passes(trainer, scenario):
    assert result_of(scenario, trainer).status == "pass"


@pytest.mark.parametrize(("trainer", "stage"), [(EntropyShaped, "advantages"), (Shortest, "masks")])
def test_an_example_fails_undeclared_and_so_does_the_reference_that_declares_it(trainer, stage):
    assert status("objective/dapo", variant(trainer, conformance={})) == f"fail at {stage}"
    assert (
        status("objective/dapo", variant(reference.GRPOTrainer, conformance=trainer.conformance)) == f"fail at {stage}"
    )


class ShiftedByOne(EntropyShaped):
    def token_advantages(self, groups, advantages_PG):
        entropy_PGT = groups.old_entropy_PGT().roll(1, -1)
        return super().token_advantages(replace(groups, old_entropy_PGT=lambda: entropy_PGT), advantages_PG)


class EntropiesOfTheReferencePolicy(EntropyShaped):
    def fixed_log_probs(self, prompt_ids, completion_ids, weights=None, filtered=False, entropies=False):
        weights = self.ref_weights if entropies else weights
        return super().fixed_log_probs(prompt_ids, completion_ids, weights, filtered, entropies)


class OneTooFew(Shortest):
    def selection(self, groups):
        return (groups.tokens_PGT >= 0).sum(-1).argsort(stable=True).argsort() < 2


class DroppedTokensCounted(Shortest):
    def selection(self, groups):
        self.sampled_tokens = int(groups.lengths_PG.sum())
        return super().selection(groups)

    def loss(self, batch):
        return super().loss(replace(batch, mean_tokens=self.sampled_tokens / self.args.micro_batches_per_rollout))


@pytest.mark.parametrize(
    ("trainer", "scenario", "stage", "step"),
    [
        (ShiftedByOne, "objective/dapo", "advantages", 1),
        (EntropiesOfTheReferencePolicy, "objective/kl", "advantages", 2),
        (OneTooFew, "objective/dapo", "masks", 1),
        (DroppedTokensCounted, "objective/dapo", "loss", 1),
    ],
)
def test_a_planted_fault_fails_at_its_stage(trainer, scenario, stage, step):
    result = result_of(scenario, trainer)
    assert (result.status, result.stage, result.message[:7]) == ("fail", stage, f"Step {step}:")


def test_a_copy_that_loses_its_token_advantages_in_a_checkpoint_fails(tmp_path):
    def trainer_of(*edits):
        members = {name: vars(EntropyShaped)[name] for name in ("conformance", "token_advantages")}
        return variant(import_fork(tmp_path, *edits).GRPOTrainer, **members)

    forgetting = Edit("extras/checkpoint.py", "rollout.token_advantages_BT is None", "True")
    assert status("resume/reused-rollout", trainer_of()) == "pass"
    assert status("resume/reused-rollout", trainer_of(forgetting)) == "fail at advantages"


@pytest.mark.parametrize(
    "convention", [{"dropped_in_baseline": True}, {"dropped_in_loss": "masked"}, {"dropped_in_loss": "zeroed"}], ids=str
)
def test_what_becomes_of_a_dropped_completion_is_named_and_then_held_to(convention):
    trainer, declared = configured(Shortest, **convention), Shortest.conformance | convention
    scenario = "objective/dapo" if "zeroed" in convention.values() else "objective/grpo"  # Where no other way fits
    undeclared = result_of(scenario, trainer)
    assert undeclared.status == "fail"
    assert convention.items() <= undeclared.details["convention"].items()
    assert status(scenario, variant(trainer, conformance=declared)) == "pass"
    assert status(scenario, variant(Shortest, conformance=declared)).startswith("fail")


# Other kinds of variant, each written twice


def share_of_the_groups_entropy(groups, advantages_PG, options):
    """A token's credit grows with its part of the entropy that its group has at that position."""
    entropy_PGT, result_PGT = groups.old_entropy_PGT(), torch.zeros_like(groups.old_log_probs_PGT)
    for p, g, t in groups.mask_PGT.nonzero().tolist():
        share = entropy_PGT[p, g, t] / entropy_PGT[p, :, t][groups.mask_PGT[p, :, t]].sum()
        result_PGT[p, g, t] = advantages_PG[p, g] * (1 + share)
    return result_PGT


class GroupEntropy(reference.Trainer):
    conformance = {"token_advantages": share_of_the_groups_entropy}

    def token_advantages(self, groups, advantages_PG):
        entropy_PGT = groups.old_entropy_PGT() * groups.mask_PGT
        return advantages_PG[..., None] * (1 + entropy_PGT / entropy_PGT.sum(1, keepdim=True))


def discounted_with_a_penalty(groups, advantages_PG, options):
    """The advantage comes at the last token, each token pays for its log-ratio, and the return is discounted."""
    result_PGT = torch.zeros_like(groups.old_log_probs_PGT)
    for p, g in product(*map(range, advantages_PG.shape)):
        later = advantages_PG[p, g] / 0.9
        for t in reversed(range(groups.lengths_PG[p, g])):
            later = 0.9 * later + groups.ref_log_probs_PGT[p, g, t] - groups.old_log_probs_PGT[p, g, t]
            result_PGT[p, g, t] = later
    return result_PGT


class Discounted(reference.Trainer):
    conformance = {"token_advantages": discounted_with_a_penalty}

    def token_advantages(self, groups, advantages_PG):
        places_T = torch.arange(groups.mask_PGT.shape[-1])
        rewards_PGT = (groups.ref_log_probs_PGT - groups.old_log_probs_PGT) * groups.mask_PGT
        rewards_PGT += advantages_PG[..., None] * (places_T == groups.lengths_PG[..., None] - 1)
        return rewards_PGT @ (0.9 ** (places_T[:, None] - places_T)).tril()


def of_most_variance(groups, options):
    subsets = list(map(list, combinations(range(options.num_generations), 3)))
    best = [max(subsets, key=lambda subset: rewards_G[subset].var()) for rewards_G in groups.rewards_PG]
    return torch.tensor([[index in subset for index in range(options.num_generations)] for subset in best])


class MostVariance(reference.Trainer):
    conformance = {"selection": of_most_variance}

    def selection(self, groups):
        """The best subset is always some of the lowest and some of the highest."""
        sorted_PG, order_PG = groups.rewards_PG.sort()
        takes_two_lowest_P = sorted_PG[:, [0, 1, 3]].var(1) > sorted_PG[:, [0, 2, 3]].var(1)
        return order_PG.argsort() != torch.where(takes_two_lowest_P, 2, 1)[:, None]


def not_flat(groups, options):
    return torch.tensor([[len(set(group)) > 1] * len(group) for group in groups.rewards_PG.tolist()])


class NoFlatGroups(reference.Trainer):
    conformance = {"selection": not_flat}

    def selection(self, groups):
        return (groups.rewards_PG.std(1, keepdim=True) > 1e-8).expand_as(groups.rewards_PG)


class Both(EntropyShaped, Shortest):
    conformance = EntropyShaped.conformance | Shortest.conformance


def with_current_entropies(batch, options):
    shaped_BT = batch.advantages_B1 * (1 + batch.entropy_BT.detach() / 4)
    return grpo_loss(replace(batch, token_advantages_BT=shaped_BT), options)


class CurrentEntropies(reference.Trainer):
    conformance = {"objective": with_current_entropies}

    def loss(self, batch):
        batch.token_advantages_BT = batch.advantages_B1 + batch.advantages_B1 * batch.entropy_BT.detach() / 4
        return super().loss(batch)


class ShortestRLOO(reference.RLOOTrainer):
    conformance, selection = Shortest.conformance, Shortest.selection


@pytest.mark.parametrize(
    ("trainer", "scenario"),
    [
        (GroupEntropy, "objective/clip"),
        (Discounted, "objective/kl"),
        (MostVariance, "objective/grpo"),
        (Both, "objective/clip"),
        (CurrentEntropies, "objective/clip"),
        (ShortestRLOO, "objective/rloo"),
    ],
)
def test_a_kind_of_variant_passes_only_as_declared(trainer, scenario):
    assert result_of(scenario, trainer).status == "pass", result_of(scenario, trainer)
    assert result_of(scenario, variant(trainer, conformance={})).status == "fail"


def test_dropping_flat_groups_agrees_only_as_declared():
    declared = result_of("rewards/flat-group", NoFlatGroups)
    assert (declared.status, declared.message[:7]) == ("unsupported", "Agrees,")  # The scenario is about keeping them.
    assert status("rewards/flat-group", variant(NoFlatGroups, conformance={})) == "fail at masks"


# Subclasses of TRL's trainer


class TrlEntropyShaped(trl.GRPOTrainer):
    conformance, shift = EntropyShaped.conformance, 0

    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        ids, mask = (torch.cat([batch[f"prompt_{kind}"], batch[f"completion_{kind}"]], 1) for kind in ("ids", "mask"))
        with torch.no_grad():
            entropies = self._get_per_token_logps_and_entropies(
                self.model, ids, mask, batch["completion_ids"].size(1), compute_entropy=True
            )[1]
        advantages = batch["advantages"][:, None]
        shaped = advantages + torch.minimum(0.1 * entropies, advantages.abs() / 2)
        return batch | {"advantages": shaped.roll(self.shift, 1)}

    def _compute_loss(self, model, inputs):
        cut = inputs["advantages"][:, : inputs["completion_ids"].size(1)]
        return super()._compute_loss(model, inputs | {"advantages": cut})


class TrlShortest(trl.GRPOTrainer):
    """It takes the dropped rows out, so its normalisers owe nothing to the reference's way of masking them."""

    conformance, counts_again = Shortest.conformance, True

    def _calculate_rewards(self, *args):
        rewards = super()._calculate_rewards(*args)
        lengths, size = torch.tensor(list(map(len, args[-1]))), self.num_generations
        self.kept = (lengths.view(-1, size).argsort(stable=True).argsort() < size - size // 4).flatten()
        self.rewards = rewards.sum(1)[self.kept].view(len(lengths) // size, -1)
        return rewards

    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        advantages = (self.rewards - self.rewards.mean(1, keepdim=True)) / (self.rewards.std(1, keepdim=True) + 1e-4)
        batch["advantages"][self.kept] = advantages.flatten()
        batch = self.drop(batch)
        return batch | ({"num_items_in_batch": batch["completion_mask"].sum()} if self.counts_again else {})

    def drop(self, batch):
        return {name: value[self.kept] if value.ndim else value for name, value in batch.items()}


class TrlShortestByMask(TrlShortest):
    conformance = Shortest.conformance | {"dropped_in_loss": "masked"}

    def drop(self, batch):
        return batch | {"completion_mask": batch["completion_mask"] * self.kept[:, None]}


@pytest.mark.parametrize("scenario", [*SCENARIOS, "objective/bnpo", "objective/dr-grpo"])
@pytest.mark.parametrize("trainer", [TrlEntropyShaped, TrlShortest, TrlShortestByMask])
def test_a_subclass_of_trl_passes(trainer, scenario):
    result = result_of(scenario, trainer)
    assert result.status == "pass", result


@pytest.mark.parametrize(
    ("trainer", "members", "stage"),
    [
        (TrlEntropyShaped, {"shift": 1}, "advantages"),
        (TrlEntropyShaped, {"conformance": {}}, "advantages"),
        (TrlShortest, {"counts_again": False}, "loss"),
        (TrlShortest, {"conformance": {}}, "masks"),
    ],
)
def test_a_subclass_of_trl_fails_with_a_fault_or_undeclared(trainer, members, stage):
    assert status("objective/dapo", variant(trainer, **members)) == f"fail at {stage}"


# Functions alone, and functions that cannot be used


@pytest.mark.parametrize(
    ("name", "right", "wrong", "stage"),
    [
        ("token_advantages", EntropyShaped, GroupEntropy, "advantages"),
        ("selection", Shortest, OneTooFew, "masks"),
    ],
)
def test_a_function_is_checked_without_its_trainer(name, right, wrong, stage):
    def judged(trainer):
        def method(self, *arguments):
            *inputs, self.args = arguments
            return getattr(trainer, name)(self, *inputs)

        functions = variant(object, conformance=right.conformance, **{name: method})
        return judge(CATALOGUE["rewards/scale-none"], FunctionsSubject(functions()))

    assert judged(right).status == "pass"
    assert (judged(wrong).status, judged(wrong).stage) == ("fail", stage)


@pytest.mark.parametrize(
    ("name", "function", "message"),
    [
        ("selection", lambda groups, _: groups.kept_PG.flatten(), "shape [2, 4], not one of shape [8]"),
        ("selection", lambda groups, _: groups.kept_PG.long(), "torch.bool, not of torch.int64"),
        ("selection", lambda groups, _: [0, 1], "not list"),
        ("token_advantages", lambda groups, advantages, _: advantages, "shape [2, 4, 8], not one of shape [2, 4]"),
        ("token_advantages", lambda groups, *_: groups.mask_PGT, "floats, not torch.bool"),
        ("token_advantages", lambda groups, *_: groups.old_log_probs_PGT.log(), "not finite for a token that counts"),
    ],
)
def test_a_result_that_cannot_be_used_is_explained(name, function, message):
    result = result_of("objective/dapo", variant(reference.Trainer, conformance={name: function}))
    assert result.status == "error"
    assert f"`{name}`" in result.message and message in result.message


def test_a_declared_function_may_work_in_place():
    def careless(groups, advantages_PG, options):
        shaped_PGT = entropy_shaped(groups, advantages_PG, options)
        for each in (groups.old_entropy_PGT(), groups.old_log_probs_PGT, groups.mask_PGT, advantages_PG):
            each.zero_()
        return shaped_PGT

    assert status("objective/clip", variant(EntropyShaped, conformance={"token_advantages": careless})) == "pass"


@pytest.mark.parametrize("name", ["selection", "token_advantages"])
@pytest.mark.parametrize(("margin", "expected"), [(1e-7, "unsupported"), (1e-3, "pass")])
def test_a_threshold_that_rounding_could_cross_is_no_failure(name, margin, expected):
    limits = []

    def rule(groups, *_):
        entropy_PGT = groups.old_entropy_PGT()
        limits.append(entropy_PGT[0, 0, 0].item() - margin)
        above_PGT = entropy_PGT > limits[0]
        return above_PGT[..., 0] if name == "selection" else above_PGT.to(entropy_PGT)

    trainer = variant(reference.Trainer, conformance={name: rule}, **{name: staticmethod(rule)})
    result = result_of("objective/one-step", trainer)
    assert result.status == expected, result
    assert ("near a tie or a threshold" in result.message) == (expected == "unsupported")
