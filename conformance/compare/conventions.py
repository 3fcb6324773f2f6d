"""Searching for the conventions and fixed options under which a failing run would pass."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, NamedTuple

from scenarios.kinds import Parity

from ..api.declaration import Declaration
from ..api.options import ADAM_OPTIONS, STRENGTHS
from ..api.proposals import NESTED, Flat, nested
from ..api.results import Finding, ScenarioError
from ..api.settings import Settings
from ..fixtures.observation import Observation
from ..oracle.run import by_oracle
from .stages import Comparison, comparison_for, update_error

MATCH = 1e-3  # The error in the update under which a run is taken to be the same as another
NOISE = 1e-6
MOST_PASSES = 3
# By subject, what has explained its failures in this process. Most of a first run's failures have the same causes.
EXPLAINED: dict[str, Flat] = defaultdict(dict)


class Distance(NamedTuple):
    first_update: float  # No KL term, ratio or momentum reaches it, so it settles the rest by itself.
    update: float  # The furthest
    loss: float  # Two KL terms may have one gradient.

    def is_under(self, other: "Distance") -> bool:
        """The first part that differs by more than rounding decides."""
        for mine, theirs in zip(self, other, strict=True):
            if abs(mine - theirs) > 0.02 * min(mine, theirs) + NOISE:
                return mine < theirs
        return False


class Proposal(NamedTuple):
    entries: dict[str, Any]
    effects: dict[str, float]  # By path, the error in the update without that entry


@dataclass
class Search:
    failure: Finding
    scenario: Parity
    declaration: Declaration
    comparison: Comparison
    found: Observation
    measured: dict[str, Distance] = field(default_factory=dict)

    def proposal(self) -> Proposal | None:
        subject = Settings.current().subject
        chosen = self.nearest(EXPLAINED[subject])
        if not self.distance(chosen).update < MATCH:
            return None
        for path in list(chosen):
            if not self.distance(chosen).is_under(self.distance(without(chosen, path))):
                chosen = without(chosen, path)
        for reported in self.ways_to_report():
            if (entries := nested(chosen) | reported) and self.passes(entries):
                if subject:
                    EXPLAINED[subject] |= chosen
                effects = {path: min(self.distance(without(chosen, path)).update, 1) for path in chosen}
                # Whole, since it is pasted over the dict of the same name
                declared = self.declaration.described()
                whole = {name: declared.get(name, {}) | entries[name] for name in NESTED if name in entries}
                return Proposal(entries | whole, effects)
        return None

    def nearest(self, hint: Flat) -> Flat:
        """Take the nearest of each kind in turn. A small difference shows only once the large ones are settled."""
        rounding = 3 * update_error(self.comparison.spread.roundings[0], self.comparison.exact)
        chosen = dict(hint) if self.distance(hint).is_under(self.distance({})) else {}
        for _ in range(MOST_PASSES):
            before = self.distance(chosen)
            for candidates in self.kinds(self.declaration.but(**nested(chosen))):
                if self.distance(chosen).update < rounding:
                    return chosen
                for trial in [chosen | entries for entries in candidates]:
                    if self.distance(trial).is_under(self.distance(chosen)):
                        chosen = trial
            after = self.distance(chosen)
            if not (after.update < 0.8 * before.update or after.first_update < 0.8 * before.first_update):
                break
        return chosen

    def distance(self, entries: Flat) -> Distance:
        if (key := repr(sorted(entries.items()))) not in self.measured:
            run, declaration = self.scenario.same_as or self.scenario.run, self.declaration.but(**nested(entries))
            try:
                exact = by_oracle(run, declaration, self.found) if entries else self.comparison.exact
                pairs = zip(self.found.steps, exact.steps, strict=False)
                loss = max(abs(given.log.get("loss", 0) - right.log["loss"]) for given, right in pairs)
                first = update_error(self.found, replace(exact, steps=exact.steps[:1]))
                self.measured[key] = Distance(first, update_error(self.found, exact), loss)
            except ScenarioError:
                self.measured[key] = Distance(math.inf, math.inf, math.inf)
        return self.measured[key]

    def passes(self, entries: dict[str, Any]) -> bool:
        comparison = comparison_for(self.scenario, self.declaration.but(**entries), self.found)
        return not any(finding.fails for finding in comparison.findings(self.found))

    def ways_to_report(self) -> Iterator[dict[str, Any]]:
        other_mean = {"metrics_by_micro_batch": not self.declaration.conventions.get("metrics_by_micro_batch", False)}
        yield from ({}, other_mean)
        if all(math.isfinite(step.log.get("loss", 0)) for step in self.found.steps):
            yield {"logged_loss": "other"}
            if self.scenario.metrics:
                yield {"logged_loss": "other"} | other_mean

    def kinds(self, declaration: Declaration) -> Iterator[list[Flat]]:
        """Those with the largest effect come first. Stages that agreed rule some out."""
        run, own, stage = declaration.applied_to(self.scenario.run), declaration.own_options, self.failure.stage
        options, samples, is_grpo = run.options, self.found.steps[0].samples, run.algorithm == "grpo"
        has_steps = len(self.found.steps) > 1

        def fixed(name: str, *values: Any) -> list[Flat]:
            """An option that the subject takes and gets wrong is a fault."""
            is_free = name not in run.pinned or name in (*ADAM_OPTIONS, *STRENGTHS)
            return each(f"fixed.{name}", *values) if is_free and not own.can_set(name) else []

        if samples and options["per_device_train_batch_size"] < len(self.found.rewarded[0]):
            yield each("micro_batches", "observed")
        if declaration.selection:
            ways = each("dropped_in_loss", "removed", "masked", "zeroed")
            yield together(ways, each("dropped_in_baseline", False, True))
        yield fixed("temperature", 1.0, 0.9, 0.8, 0.7, 0.6)
        yield fixed("mask_truncated_completions", False, True)
        # An early stage hides the later ones, until something has explained it.
        if stage in ("masks", "rewards", "log-probs", "metrics") and declaration == self.declaration:
            return
        advantages_may_differ = stage == "advantages" or not samples or samples[0].advantage is None
        if is_grpo:
            loss_types = fixed("loss_type", "grpo", "dapo", "bnpo", "dr_grpo")
            yield together(loss_types, fixed("scale_rewards", "group", "none", "batch"))
        yield fixed("max_grad_norm", 0.0, 1.0, 0.5, 0.1)
        if options["mask_truncated_completions"]:
            yield each("truncated_in_baseline", False, True)
            yield each("empty_in_mean", False, True)
        if advantages_may_differ:
            yield each("std_correction", 0, 1)
        if has_steps:
            yield fixed("lr_scheduler_type", "constant", "linear", "cosine")
            if betas := fixed("beta", 0.1, 0.05, 0.04, 0.02, 0.01, 0.001):
                yield fixed("beta", 0.0) + together(betas, each("kl_estimator", "k3", "k2"))
        if options["num_iterations"] > 1 or "steps_per_generation" in options:
            yield fixed("epsilon", 0.2, 0.1, 0.3, 1e6) + fixed("epsilon_high", 0.28)
        if options["beta"] and is_grpo:
            yield self.kl_terms(declaration)
        decays = fixed("weight_decay", 0.0, 0.01, 0.1)
        if decays or options["weight_decay"]:
            yield together(
                decays, each("decay_all_weights", False) + each("decay_by_name", True) + each("decay_all_weights", True)
            )
        if has_steps and own.has_only_adam:
            yield fixed("adam_beta2", 0.999, 0.99, 0.95)
        if advantages_may_differ:
            # Together, since where the spread is tiny neither comes near by itself
            epsilons = each("std_epsilon", 1e-6, 1e-8, 0.0, 1e-5, 1e-4)
            yield together(epsilons, each("std_correction", 1, 0))

    def kl_terms(self, declaration: Declaration) -> list[Flat]:
        run, name = declaration.applied_to(self.scenario.run), "use_bias_correction_kl"
        clamps = each("kl_clamp", 10.0, 20.0, 5.0)
        terms = each("kl_estimator", "k3", "k2", "k1", "abs") + clamps + each("kl_log_ratio_clamp", 20.0, 10.0, 5.0)
        if run.options[name] or name not in run.pinned:
            terms += together(clamps, each("kl_clamp_after_ratio", True))
        if name in run.pinned:
            return terms
        section = "options" if declaration.own_options.can_set(name) else "fixed"
        return terms + together([{}, *terms], each(f"{section}.{name}", not run.options[name]))


def each(path: str, *values: Any) -> list[Flat]:
    return [{path: value} for value in values]


def together(first: list[Flat], second: list[Flat]) -> list[Flat]:
    """Every pair, or the one list if the other is empty"""
    return [one | other for one, other in product(first or [{}], second or [{}])]


def without(entries: Flat, path: str) -> Flat:
    return {name: value for name, value in entries.items() if name != path}
