"""Comparing two observations, stage by stage, within bounds that are measured.

`exact` is the reference in fp64. The gap between it and the reference in the subject's precision is what rounding
alone does to a value.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from scenarios.kinds import Parity

from ..api.declaration import Declaration
from ..api.job import Step, TrainedSample
from ..api.results import Finding, Stage
from ..fixtures.observation import Observation, Sequences
from ..fixtures.tokens import completion_pattern, prompt_pattern, shown
from .patterns import padding_pattern, tensor_pattern, unscored_pattern
from .scale import Scale, Updates
from .spread import Spread, ValueOf, spread_of

GAPS_ALLOWED = 4
# A tensor's gap in bf16 is the mean of several, most from runs that are rounded a second time, which adds a sixth.
GAPS_OF_A_TENSOR = {"fp32": GAPS_ALLOWED, "tf32": GAPS_ALLOWED, "bf16": 3.4}
# Added to each bound, as a fraction of the value: one gap is a single draw, and may be near zero by luck.
FLOORS = {"fp32": 32 * 2.0**-23, "tf32": 2.0**-10, "bf16": 2.0**-7}
# Rewards and advantages do not pass through the model, so bf16 is no excuse for them.
HOST_STAGES = ("rewards", "advantages")
OF_A_SAMPLE: dict[Stage, str] = {"advantages": "advantage", "log-probs": "log_probs"}


@dataclass
class Comparison:
    spread: Spread
    options: Mapping[str, Any]
    metrics: tuple[str, ...]
    compares_loss: bool

    @property
    def exact(self) -> Observation:
        return self.spread.exact

    @cached_property
    def scale(self) -> Scale:
        """In fp32 each tensor's own bound is tighter."""
        return Scale.of(self.spread, self.options) if self.precision != "fp32" else Scale([], self.options)

    @property
    def precision(self) -> str:
        return self.spread.precision

    def findings(self, found: Observation) -> list[Finding]:
        """In the order of cause and effect, so the first failure is nearest to the fault."""
        findings = []
        for index in range(len(self.exact.steps)):
            for finding in self.of_step(found, index):
                finding.message = f"Step {index + 1}: {finding.message}"
                findings.append(finding)
        findings += self.scale.findings(found.update, len(found.steps))
        updates = [finding for finding in findings if finding.stage == "update"]
        if updates and not any(finding.fails for finding in updates):
            # A right trainer may keep its advantages, log-probs or gradients in another form.
            return [finding for finding in findings if not finding.fails or not finding.is_diagnostic]
        return findings

    def of_step(self, found: Observation, index: int) -> Iterator[Finding]:
        if differing := unmatched(found.rewarded[index], self.exact.rewarded[index], "rewarded"):
            if not self.exact.rewarded[index]:
                differing.cause = "A rollout was sampled while the last one was still in use."
            yield differing
            return
        yield from (replace(finding, is_diagnostic=True) for finding in self.before_loss(found, index))
        step = found.steps[index]
        if self.compares_loss:
            if "loss" not in step.log:
                yield Finding("loss", None, None, "the log has no 'loss'.")
            yield from self.logged("loss", "loss", found, index)
        # Subjects differ on whether the gradient that they show is clipped yet.
        if step.gradients and not self.options["max_grad_norm"]:
            gradients = self.by_tensor("gradient", step.gradients, lambda each: each.steps[index].gradients or {})
            yield from (replace(finding, is_diagnostic=True) for finding in gradients)
        yield from self.of_update(found.update(index), index)
        for name in self.metrics:
            yield from self.logged("metrics", name, found, index)

    def of_update(self, update: Mapping[str, Tensor], index: int) -> Iterator[Finding]:
        return self.by_tensor("update", update, lambda each: self.spread.update(each, index), self.spread.least_gap)

    def excess(self, update: Updates, steps: int) -> float:
        """How far past its bound the update is, which is all that a subject has to show."""
        findings = [finding for index in range(steps) for finding in self.of_update(update(index), index)]
        return max(finding.excess for finding in [*findings, *self.scale.findings(update, steps)])

    def before_loss(self, found: Observation, index: int) -> Iterator[Finding]:
        def keys_of(observation: Observation) -> list[Sequences]:
            return [key_of(sample) for sample in counted(observation.steps[index].samples)]

        samples, given_keys, keys = found.steps[index].samples, keys_of(found), keys_of(self.exact)
        if any(Counter(keys_of(each)) != Counter(keys) for each in [*self.spread.roundings, *self.spread.shifted]):
            return  # Rounding decides which samples are trained on.
        if samples and (differing := unmatched(given_keys, keys, "trained on")):
            if len(given_keys) < len(keys) and not differing.cause:
                differing.cause = "Whole completions are masked, or a mask that ends early has emptied the shortest."
            yield differing
            return
        yield Finding("masks", 0, 0, "the tokens agree.")
        by_sample = {
            stage: self.by_sample(stage, keys, found, index)
            for stage, attribute in OF_A_SAMPLE.items()
            if samples and all(getattr(sample, attribute) is not None for sample in samples)
        }
        # If the advantages are right, a wrong logged reward is a matter for metrics/.
        is_excused = "advantages" in by_sample and not by_sample["advantages"].fails
        yield from (each for each in self.logged("rewards", "reward", found, index) if not each.fails or not is_excused)
        yield from by_sample.values()

    def not_logged(self, found: Observation) -> list[str]:
        pairs = list(zip(found.steps, self.exact.steps, strict=True))
        return [
            name for name in self.metrics if any(name in right.log and name not in given.log for given, right in pairs)
        ]

    def not_in_the_oracle(self) -> list[str]:
        return [name for name in self.metrics if not any(name in step.log for step in self.exact.steps)]

    def lost_in_rounding(self) -> list[str]:
        """The metrics that bf16 or TF32 would let pass in every step at half their size."""

        def is_lost(name: str) -> bool:
            values = {index: abs(step.log[name]) for index, step in enumerate(self.exact.steps) if step.log.get(name)}
            return bool(values) and all(
                (finding.bound or 0) > value / 2
                for index, value in values.items()
                for finding in self.logged("metrics", name, self.exact, index)
            )

        return [name for name in self.metrics if self.precision != "fp32" and is_lost(name)]

    def logged(self, stage: Stage, name: str, found: Observation, index: int) -> Iterator[Finding]:
        exact, value = self.exact.steps[index].log.get(name), found.steps[index].log.get(name)
        if exact is None or value is None or (math.isnan(exact) and math.isnan(value)):
            return
        gaps = [self.spread.gap(logged_at(step, name)) for step in range(len(self.exact.steps))]
        gap = max(filter(math.isfinite, gaps), default=0)
        # In a count, such as of clipped tokens, a token that flips one way would hide one that flips the other.
        moves = [abs(each.steps[index].log.get(name, exact) - exact) for each in self.spread.shifted]
        flips = sum(filter(math.isfinite, moves))
        # A loss is a sum of terms of about 1 that may cancel, so its size says little about its rounding.
        floor = self.floor(stage) * (self.spread.coherence(index) if self.precision != "fp32" else 1)
        bound = GAPS_ALLOWED * gap + flips + floor * max(abs(exact), 1)
        yield Finding(stage, abs(value - exact), bound, f"{name} is {value:.7g}, and should be {exact:.7g}.")

    def by_sample(self, stage: Stage, keys: list[Sequences], observation: Observation, index: int) -> Finding:
        given_by_token, due_by_token = (has_token_advantages(each.steps[index]) for each in (observation, self.exact))

        def values_of(each: Observation) -> list[Tensor]:
            return sorted_values(each.steps[index].samples, OF_A_SAMPLE[stage], given_by_token or due_by_token)

        found, exact = values_of(observation), values_of(self.exact)
        finding = self.measure(stage, f"the {stage}", flattened(found), lambda each: flattened(values_of(each)))
        if finding.fails and list(map(len, found)) == list(map(len, exact)):
            finding.cause = tensor_pattern(flattened(found), flattened(exact), self.options)
            if stage == "log-probs" and not finding.cause:
                errors = [(one - other).abs().max().item() for one, other in zip(found, exact, strict=True)]
                lengths = [len(prompt) for prompt, _ in sorted(keys)]
                finding.cause = unscored_pattern(found, exact) or padding_pattern(lengths, errors)
        if finding.fails and stage == "advantages" and not due_by_token and any(map(is_uneven, found)):
            finding.cause = "There is one for each token. If that is on purpose, declare `token_advantages`."
        return finding

    def by_tensor(
        self,
        stage: Stage,
        found: Mapping[str, Tensor],
        tensors_of: Callable[[Observation], Mapping[str, Tensor]],
        least_gap: float = 0,
    ) -> Iterator[Finding]:
        def tensor_of(name: str) -> ValueOf:
            return lambda each: tensors_of(each)[name]

        exact = tensors_of(self.exact)
        given = {name: found.get(name, torch.zeros_like(value)) for name, value in exact.items()}
        findings = [
            self.measure(stage, f"the {stage} of {name}", given[name], tensor_of(name), least_gap) for name in given
        ]
        wrong = sum(finding.fails for finding in findings)
        findings.sort(key=lambda finding: -finding.excess)
        if wrong and all(given[name].shape == exact[name].shape for name in given):
            findings[0].message += f" {wrong} of {len(findings)} tensors differ."
            findings[0].cause = tensor_pattern(flattened(given.values()), flattened(exact.values()), self.options)
        yield from findings

    def measure(self, stage: Stage, what: str, found: Tensor, value_of: ValueOf, least_gap: float = 0) -> Finding:
        """The error and the bound are fractions of the norm of the exact value, unless that is 0."""
        exact = value_of(self.exact)
        if found.shape != exact.shape:
            return Finding(stage, None, None, f"{what}: {list(found.shape)} values, not {list(exact.shape)}.")
        size = exact.norm().item()
        error = (found - exact).norm().item() / (size or 1)
        gap = max(self.spread.gap(value_of), least_gap * size)
        allowed = GAPS_OF_A_TENSOR[self.precision] * gap + self.spread.flips(value_of)
        bound = allowed / (size or 1) + (self.floor(stage) if size else 0)
        if not size:
            return Finding(stage, error, bound, f"{what} should be zero.", {"zero": True})
        ratio = found.norm().item() / size
        cosine = (found * exact).sum().item() / (size * size * ratio) if ratio else 0
        return Finding(stage, error, bound, f"{what}: {ratio:.5g} times the right size, at a cosine of {cosine:.5g}.")

    def floor(self, stage: Stage) -> float:
        return FLOORS["fp32" if stage in HOST_STAGES else self.precision]


def comparison_for(scenario: Parity, declaration: Declaration, found: Observation) -> Comparison:
    spread = spread_of(scenario.same_as or scenario.run, declaration, found)
    options = declaration.applied_to(scenario.run).options
    return Comparison(spread, options, scenario.metrics, declaration.logged_loss == "objective")


def update_error(found: Observation, exact: Observation) -> float:
    """The largest error of any step's whole update, as a fraction of that update."""
    errors = []
    for index in range(min(len(found.steps), len(exact.steps))):
        given, right = flattened(found.update(index).values()), flattened(exact.update(index).values())
        errors.append(((given - right).norm() / (right.norm() or 1)).item() if given.shape == right.shape else math.inf)
    return max(math.inf if math.isnan(error) else error for error in errors)


def logged_at(index: int, name: str) -> ValueOf:
    return lambda each: torch.tensor(each.steps[index].log.get(name, math.nan), dtype=torch.float64)


def flattened(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([torch.zeros(0, dtype=torch.float64), *(tensor.flatten() for tensor in tensors)])


def counted(samples: list[TrainedSample] | None) -> list[TrainedSample]:
    return [sample for sample in samples or [] if len(sample.completion_ids)]


def key_of(sample: TrainedSample) -> Sequences:
    return tuple(map(int, sample.prompt_ids)), tuple(map(int, sample.completion_ids))


def unmatched(found: list[Sequences], exact: list[Sequences], verb: str) -> Finding | None:
    extra, missing = Counter(found) - Counter(exact), Counter(exact) - Counter(found)
    if not extra and not missing:
        return None
    if len(found) != len(exact):
        return Finding("masks", None, None, f"{len(found)} completions were {verb}, not {len(exact)}.")
    prompt, wrong = min(extra)
    right = max(missing, key=lambda pair: (pair[0] == prompt, len(set(pair[1]) & set(wrong)), pair[1] == wrong))
    if right[1] == wrong:
        message = f"a completion was {verb} after the prompt {shown(prompt)}, not {shown(right[0])}."
        return Finding("masks", None, None, message, cause=prompt_pattern(prompt, right[0]))
    message = f"the completion {shown(wrong)} was {verb}, not {shown(right[1])}."
    return Finding("masks", None, None, message, cause=completion_pattern(wrong, right[1]))


def is_uneven(values: Tensor) -> bool:
    return bool((values != values[:1]).any())


def has_token_advantages(step: Step) -> bool:
    return any(
        sample.advantage is not None and torch.as_tensor(sample.advantage).ndim for sample in counted(step.samples)
    )


def sorted_values(samples: list[TrainedSample] | None, attribute: str, by_token: bool) -> list[Tensor]:
    """Equal completions of one prompt may be in different groups, so their values are put in order too."""
    pairs = []
    for sample in counted(samples):
        values = torch.as_tensor(getattr(sample, attribute), dtype=torch.float64, device="cpu")
        is_shared = by_token and not values.ndim
        pairs.append((key_of(sample), values.expand(len(sample.completion_ids)) if is_shared else values.flatten()))
    return [values for _, values in sorted(pairs, key=lambda pair: (pair[0], pair[1].tolist()))]
