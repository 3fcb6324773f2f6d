"""Judging a step's advantages, log-probs, loss, gradient and logged values."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from ..api.results import Finding
from ..compare.patterns import padding_pattern, unscored_pattern
from ..oracle import load as oracle
from ..trace.folder import Tensors
from ..trace.format import Step, Trained
from .bounds import FLOOR, GAPS_OF_A_FACTOR, Sums, mean_gap, number_finding, tensor_findings, whole_findings
from .inputs import first_reward
from .ledger import CannotJudge, differs, unchecked
from .membership import RolloutInUse, advantages_of
from .replay import Outcome, Part, Replay
from .scoring import Precision, Scorer

NO_SIGNAL = "Every advantage is 0 or every completion is masked, so the gradient is 0, and no fault in it would show."
NO_NORM = "The gradient was clipped and its norm is not in the log, so a wrong scale would not show."
OTHER_REFERENCE = (
    "The KL differs in step 1, so the reference policy is not the model that training began with. TRL has this "
    "fault with PiSSA, and with a model that was changed in memory."
)
# Trainers differ on purpose over the others, such as what a reward's spread is taken over.
OF_A_ROLLOUT = ("reward", "completions/mean_length", "completions/clipped_ratio")
OF_TOKENS = ("kl", "entropy")


@dataclass
class Member:
    """A completion as the trainer had it, and its place in the oracle's rollout."""

    sample: Trained
    rollout: RolloutInUse
    row: int

    @property
    def key(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return tuple(self.rollout.exact.prompt_ids[self.row]), tuple(self.rollout.exact.completion_ids[self.row])

    def log_probs(self, scorer: Scorer, precision: Precision) -> Tensor:
        found_T = scorer.scores(self.key, precision).log_probs_T
        return found_T[self.rollout.exact.mask_BT[self.row, : len(found_T)]].double()

    def old_log_probs(self, precision: Precision) -> Tensor:
        rollout = getattr(self.rollout, precision)
        return rollout.old_log_probs_BT[self.row][rollout.mask_BT[self.row]].double()


def advantage_findings(members: list[Member], options: Mapping[str, Any], tokenizer: Any) -> Iterator[Finding]:
    members = [each for each in members if each.sample.completion_ids]
    if not members or any(each.sample.advantage is None for each in members):
        yield unchecked("advantages", "The trace has none, so they are judged by the gradient alone.")
        return
    exact, rounded = (
        [advantages_of(getattr(each.rollout, kind), each.row) for each in members] for kind in ("exact", "rounded")
    )
    found = [torch.tensor(each.sample.advantage, dtype=torch.float64).flatten() for each in members]
    if any(len(given) not in (1, len(right)) for given, right in zip(found, exact, strict=True)):
        yield differs("advantages", "A completion has another number of advantages than of tokens.")
        return
    found = [given.expand_as(right) for given, right in zip(found, exact, strict=True)]
    sums = Sums.of(*map(torch.cat, (found, exact, rounded)))
    sums.gap = max(sums.gap, sums.count * FLOOR**2 / 16)  # A reward's mean is rounded, whatever is left of it.
    worst = max(
        range(len(members)), key=lambda index: (found[index] - exact[index]).abs().max().nan_to_num(math.inf).item()
    )
    for finding in whole_findings("advantages", "The vector of advantages", sums, options):
        finding.cause = finding.cause or advantage_pattern(found, exact)
        text = f"for {tokenizer.decode(members[worst].sample.completion_ids)!r:.200}"
        finding.details = {"found": f"{found[worst].mean():.6g} {text}", "expected": f"{exact[worst].mean():.6g}"}
        yield finding


def advantage_pattern(found: list[Tensor], exact: list[Tensor]) -> str:
    found_B, exact_B = (torch.stack([each.mean() for each in values]) for values in (found, exact))
    if torch.allclose(found_B.sort().values, exact_B.sort().values, atol=1e-4):
        return "They are the right values, given to other completions."
    if torch.allclose(found_B, exact_B.clamp(found_B.min(), found_B.max()), atol=1e-4):
        return "They are clamped."
    return "Look at reward_weights, scale_rewards, and whether the rewards stay in step with their completions."


def log_prob_findings(
    members: list[Member], scorer: Scorer, options: Mapping[str, Any], tokenizer: Any
) -> Iterator[Finding]:
    members = [each for each in members if each.sample.completion_ids]
    if not members or any(len(each.sample.log_probs or ()) != len(each.sample.completion_ids) for each in members):
        yield unchecked("log-probs", "The trace has none, so they are judged by the gradient alone.")
        return
    found = [torch.tensor(each.sample.log_probs, dtype=torch.float64) for each in members]
    exact, rounded = ([each.log_probs(scorer, precision) for each in members] for precision in ("exact", "rounded"))
    errors = [(given - right).abs().nan_to_num(math.inf) for given, right in zip(found, exact, strict=True)]
    worst = max(range(len(members)), key=lambda index: errors[index].max().item())
    ids, position = members[worst].sample.completion_ids, int(errors[worst].argmax())
    sums = Sums.of(*map(torch.cat, (found, exact, rounded)))
    for finding in whole_findings("log-probs", "The vector of log-probs", sums, options):
        lengths, largest = [len(each.sample.prompt_ids) for each in members], [each.max().item() for each in errors]
        finding.cause = finding.cause or unscored_pattern(found, exact) or padding_pattern(lengths, largest)
        text = (
            f"for {tokenizer.decode(ids[position : position + 1])!r} after {tokenizer.decode(ids[:position])[-100:]!r}"
        )
        finding.details = {"found": f"{found[worst][position]:.6g} {text}", "expected": f"{exact[worst][position]:.6g}"}
        yield finding


def old_log_prob_findings(members: list[Member], options: Mapping[str, Any]) -> Iterator[Finding]:
    members = [each for each in members if each.rollout.has_log_probs and each.sample.old_log_probs]
    if any(len(each.sample.old_log_probs or ()) != len(each.sample.completion_ids) for each in members):
        yield differs("log-probs", "A completion has another number of old log-probs than of tokens.")
    elif members:
        found = [torch.tensor(each.sample.old_log_probs, dtype=torch.float64) for each in members]
        exact, rounded = ([each.old_log_probs(precision) for each in members] for precision in ("exact", "rounded"))
        sums = Sums.of(*map(torch.cat, (found, exact, rounded)))
        for finding in whole_findings("log-probs", "The vector of old log-probs", sums, options):
            finding.cause = finding.cause or "They are not those of the policy that sampled, as it scores in training."
            yield finding


@dataclass
class Objective:
    """The loss and the gradient of a step."""

    step: Step
    scorer: Scorer
    exact: Outcome
    rounded: Outcome
    undecided: Outcome
    options: Mapping[str, Any]

    @classmethod
    def of(
        cls, step: Step, replays: dict[str, Replay], parts: list[tuple[RolloutInUse, Part]], options: Any
    ) -> "Objective":
        exact, rounded = (
            [replace(part, rollout=getattr(rollout, kind)) for rollout, part in parts] for kind in ("exact", "rounded")
        )
        scorer = replays["exact"].scorer
        assert scorer
        outcomes = replays["exact"].outcome(exact), replays["rounded"].outcome(rounded)
        return cls(step, scorer, *outcomes, replays["exact"].undecided(exact, replays["rounded"]), options)

    def loss_findings(self) -> Iterator[Finding]:
        if "loss" not in self.step.log:
            yield unchecked("loss", "The log has no loss.")
            return
        noise = 0.0  # One run's errors may cancel by luck, so each token's is also taken on its own.
        for row, by in self.exact.by_scores:
            exact, rounded = (self.scorer.scores(row, precision) for precision in ("exact", "rounded"))
            noise += (by.log_probs_T * (rounded.log_probs_T - exact.log_probs_T)).square().sum().item()
            noise += (by.entropy_T * (rounded.entropy_T - exact.entropy_T)).square().sum().item()
        gap = abs(self.rounded.loss - self.exact.loss) + math.sqrt(noise) + self.undecided.loss
        size = sum(by.log_probs_T.abs().sum().item() for _, by in self.exact.by_scores)  # Of terms that may cancel
        yield number_finding(
            "loss", "The loss", self.step.log["loss"], self.exact.loss, gap + FLOOR * size / 16, self.options
        )

    def gradient_of(self, outcome: Outcome, precision: Precision, names: list[str]) -> tuple[dict[str, Tensor], float]:
        """For the tensors that the trace has, and the norm of all."""
        gradient = self.scorer.gradient(outcome.by_scores, precision)
        norm = math.sqrt(sum(each.double().square().sum().item() for each in gradient.values()))
        return {name: gradient[name].cpu() for name in names if name in gradient}, norm

    def gradient_findings(self, found: Tensors, shapes: Tensors, previous: Tensors) -> Iterator[Finding]:
        """`previous` is the gradient of the step before, if the trace has it."""
        names, step, limit = list(shapes), self.step, self.options["max_grad_norm"]
        rounded, rounded_norm = self.gradient_of(self.rounded, "rounded", names)
        flips, flips_norm = self.gradient_of(self.undecided, "rounded", names)
        exact, norm = self.gradient_of(self.exact, "exact", names)
        # The clip is undone by the logged norm, which is judged too.
        clipped_from = step.log.get("grad_norm", norm) if step.gradient_is_clipped and limit else 0.0
        factor = max((clipped_from + 1e-6) / limit, 1) if clipped_from and math.isfinite(clipped_from) else 1.0
        by_name, less_previous = {}, 0.0
        for name in names:
            zeros = torch.zeros(shapes[name].shape)
            given = factor * found[name].double() if name in found else zeros
            less_previous += (given - previous.get(name, zeros) - exact.get(name, zeros)).square().sum().item()
            by_name[name] = Sums.of(given, exact.pop(name, zeros), rounded.pop(name, zeros), flips.pop(name, None))
        whole = Sums.total(by_name.values())
        findings = list(tensor_findings("gradient", "The gradient", by_name, self.options)) if by_name else []
        if factor > 1 and findings and math.isclose(whole.factor, factor, rel_tol=whole.bound(GAPS_OF_A_FACTOR)):
            findings[0].cause = "The gradient is not clipped to max_grad_norm."
        if findings and less_previous < whole.error / 100:
            findings[0].cause = "The gradient of the step before is still in it: it is not zeroed."
        if not norm and not any(each.fails for each in findings):
            raise CannotJudge("gradient", NO_SIGNAL)
        yield from findings
        if "grad_norm" in step.log:
            gap = (
                abs(rounded_norm - norm) / 4 + GAPS_OF_A_FACTOR / 4 * whole.relative(whole.gap) * norm + flips_norm / 4
            )
            yield number_finding(
                "gradient", "grad_norm", step.log["grad_norm"], norm, max(gap, rounded_norm * (not norm)), self.options
            )
        elif factor > 1:
            yield unchecked("gradient", NO_NORM)
        if step.sampled_tensors is not None:
            yield unchecked("gradient", f"Apart from its norm, it is compared in a sample of {len(names)} tensors.")

    def metric_findings(self, config: Any) -> Iterator[Finding]:
        logged = list(self.exact.logged.values())
        means = oracle.module("metrics").update_metrics(logged, config.metrics_by_micro_batch)
        for name in (name for name in OF_TOKENS if name in means and name in self.step.log):
            exact, rounded = (
                [each[name] for each in outcome.logged.values()] for outcome in (self.exact, self.rounded)
            )
            yield number_finding(
                "metrics", name, self.step.log[name], means[name], mean_gap(exact, rounded), self.options
            )

    def reference_cause(self, config: Any) -> str:
        """Empty if the logged KL is right."""
        if not any(each.fails and each.message.startswith("kl ") for each in self.metric_findings(config)):
            return ""
        return (
            OTHER_REFERENCE if self.step.step == 1 else "The KL differs, so the reference policy or its estimator does."
        )


def rollout_metric_findings(step: Step, replay: Replay, options: Mapping[str, Any]) -> Iterator[Finding]:
    pad = replay.processing_class.pad_token_id
    ends = {each.given["completion_ids"][-1] for each in first_reward(step.draws[0])}
    for name, values in replay.rollout_metrics.items():
        if name == "completions/clipped_ratio" and pad in ends - replay.stop_ids:
            yield unchecked(
                "metrics", "A completion was cut off on the pad token, which some trainers take for a stop."
            )
        elif name in step.log and (name in OF_A_ROLLOUT or (name.startswith("rewards/") and name.endswith("/mean"))):
            yield number_finding("metrics", name, step.log[name], fmean(values), 0, options)
