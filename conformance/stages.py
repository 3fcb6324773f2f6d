"""Comparing two observations, stage by stage, within bounds that are measured.

`exact` is the reference in fp64, and `rounded` the reference in the subject's precision. The gap between them is
what rounding alone does to a value.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .interface import TrainedSample
from .results import Finding
from .running import Observation, Sequences

GAPS_ALLOWED = 4
# Added to each bound, as a share of the value: one gap is a single draw, and may be near zero by luck.
FLOORS = {"fp32": 32 * 2.0**-23, "bf16": 2.0**-7}
# Rewards and advantages do not pass through the model, so bf16 is no excuse for them.
HOST_STAGES = ("rewards", "advantages")


@dataclass
class Comparison:
    exact: Observation
    rounded: Observation
    precision: str
    metrics: tuple[str, ...]
    clips_gradient: bool  # Subjects differ on whether the gradient that they show is clipped yet.

    def findings(self, found: Observation) -> Iterator[Finding]:
        """In the order of cause and effect, so the first failure is nearest to the fault."""
        for index in range(len(self.exact.steps)):
            for finding in self.of_step(found, index):
                finding.message = f"Step {index + 1}: {finding.message}"
                yield finding

    def of_step(self, found: Observation, index: int) -> Iterator[Finding]:
        steps = [observation.steps[index] for observation in (found, self.exact, self.rounded)]
        step, exact, _ = steps
        if differing := unmatched(found.rewarded[index], self.exact.rewarded[index], "rewarded"):
            yield differing
            return
        trained = [[key_of(sample) for sample in counted(each.samples)] for each in (step, exact)]
        if step.samples and (differing := unmatched(trained[0], trained[1], "trained on")):
            yield differing
            return
        yield Finding("masks", 0, 0, "the tokens agree.")
        yield from self.logged("rewards", "reward", found, index, required=False)
        for stage, attribute in (("advantages", "advantage"), ("log-probs", "log_probs")):
            if step.samples and all(getattr(sample, attribute) is not None for sample in step.samples):
                yield self.measure(
                    stage, f"the {stage}", *(gathered(counted(each.samples), attribute) for each in steps)
                )
        yield from self.logged("loss", "loss", found, index, required=True)
        if step.gradients and not self.clips_gradient:
            yield from self.by_tensor("gradient", *(each.gradients or {} for each in steps))
        yield from self.by_tensor("update", *(each.update(index) for each in (found, self.exact, self.rounded)))
        for name in self.metrics:
            yield from self.logged("metrics", name, found, index, required=True)

    def logged(self, stage: str, name: str, found: Observation, index: int, required: bool) -> Iterator[Finding]:
        exact, value = self.exact.steps[index].log.get(name), found.steps[index].log.get(name)
        if exact is None or (value is None and not required):
            return
        if value is None:
            yield Finding(stage, None, None, f"the log has no {name!r}.")
            return
        pairs = zip(self.exact.steps, self.rounded.steps, strict=True)
        gap = max(abs(one.log[name] - other.log[name]) for one, other in pairs if name in one.log)
        # A loss is a sum of terms of about 1 that may cancel, so its own size says little about its rounding.
        bound = GAPS_ALLOWED * gap + self.floor(stage) * max(abs(exact), 1)
        yield Finding(stage, abs(value - exact), bound, f"{name} is {value:.7g}, and should be {exact:.7g}.")

    def by_tensor(
        self, stage: str, found: Mapping[str, Tensor], *references: Mapping[str, Tensor]
    ) -> Iterator[Finding]:
        exact, rounded = references
        findings = [
            self.measure(
                stage, f"the {stage} of {name}", found.get(name, torch.zeros_like(value)), value, rounded[name]
            )
            for name, value in exact.items()
        ]
        yield from sorted(findings, key=lambda finding: -finding.excess)

    def measure(self, stage: str, what: str, found: Tensor, exact: Tensor, rounded: Tensor) -> Finding:
        """The error and the bound are shares of the norm of the exact value, unless that is 0."""
        if found.shape != exact.shape:
            return Finding(stage, None, None, f"{what}: {list(found.shape)} values, not {list(exact.shape)}.")
        size = exact.norm().item()
        error = (found - exact).norm().item() / (size or 1)
        bound = GAPS_ALLOWED * (rounded - exact).norm().item() / (size or 1) + (self.floor(stage) if size else 0)
        if not size:
            return Finding(stage, error, bound, f"{what} should be zero.", {"zero": True})
        ratio = found.norm().item() / size
        cosine = (found * exact).sum().item() / (size * size * ratio) if ratio else 0
        return Finding(stage, error, bound, f"{what}: {ratio:.5g} times the right size, at a cosine of {cosine:.5g}.")

    def floor(self, stage: str) -> float:
        return FLOORS["fp32" if stage in HOST_STAGES else self.precision]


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
    right = max(missing, key=lambda pair: (pair[0] == prompt, len(set(pair[1]) & set(wrong))))
    after = "" if right[0] == prompt else f" after the prompt {list(prompt)}"
    return Finding("masks", None, None, f"the completion {list(wrong)} was {verb}{after}, not {list(right[1])}.")


def gathered(samples: list[TrainedSample], attribute: str) -> Tensor:
    values: list[Any] = [getattr(sample, attribute) for sample in sorted(samples, key=key_of)]
    pieces = [torch.as_tensor(value, dtype=torch.float64, device="cpu").flatten() for value in values]
    return torch.cat([torch.zeros(0), *pieces])
