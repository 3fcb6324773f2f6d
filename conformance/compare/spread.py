"""How far rounding alone can take a value, measured by running the oracle."""

import math
import statistics
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from scenarios.kinds import Run

from ..api.declaration import FUNCTIONS, Declaration
from ..api.results import TooCoarse
from ..fixtures.observation import Observation
from ..fixtures.runs import make_job, pristine_model
from ..oracle.rounding import JITTER, TF32_JITTER, Rounding
from ..oracle.run import by_oracle
from ..oracle.tf32 import Tf32

DRAWS = 3  # In bf16 or TF32, beside the run as it plainly rounds
SHIFT = 4  # In root-mean-square errors of a log-prob
MANY_TOKENS = 32

ValueOf = Callable[[Observation], Tensor]


@dataclass
class Spread:
    exact: Observation  # In fp64
    roundings: Sequence[Observation]  # In the subject's precision
    # In fp64, with all that meets a threshold moved up, and down, as far as bf16 could move it
    shifted: Sequence[Observation] = ()
    has_signs: bool = False  # Adam makes a whole step of a gradient near zero, whose sign is up to bf16's rounding.
    precision: str = "fp32"  # Or "tf32" or "bf16"
    updates: dict[tuple[int, int], dict[str, Tensor]] = field(default_factory=dict, repr=False)

    def update(self, observation: Observation, index: int) -> dict[str, Tensor]:
        """Of one of these runs. It is kept, as it is asked for once for each tensor."""
        if (key := (id(observation), index)) not in self.updates:
            self.updates[key] = observation.update(index)
        return self.updates[key]

    def update_of(self, index: int, name: str) -> ValueOf:
        return lambda observation: self.update(observation, index)[name]

    def gap(self, value_of: ValueOf) -> float:
        exact = value_of(self.exact)
        return root_mean_square([(value_of(each) - exact).norm().item() for each in self.roundings])

    @cached_property
    def least_gap(self) -> float:
        """As a fraction of a tensor's update. Signs flip so seldom that a small tensor's own gap may be 0."""
        medians = []
        for index in range(len(self.exact.steps) if self.has_signs else 0):
            sizes = {name: exact.norm().item() for name, exact in self.update(self.exact, index).items()}
            gaps = [self.gap(self.update_of(index, name)) / size for name, size in sizes.items() if size]
            medians.append(statistics.median(gaps or [0]))
        return max(medians, default=0)

    def coherence(self, index: int) -> float:
        """How many times less than usual rounding averages out, in a step of few tokens."""
        tokens = sum(len(sample.completion_ids) for sample in self.exact.steps[index].samples or [])
        return math.sqrt(max(MANY_TOKENS / (tokens or MANY_TOKENS), 1))

    def flips(self, value_of: ValueOf) -> float:
        """The effect of every token that could fall on either side of a threshold. What is smooth cancels."""
        if not self.shifted:
            return 0
        up, down = map(value_of, self.shifted)
        return (up + down - 2 * value_of(self.exact)).norm().item()


def spread_of(run: Run, declaration: Declaration, found: Observation) -> Spread:
    options = declaration.applied_to(run).options
    is_tf32 = declaration.precision == "tf32" or any(step.allows_tf32 for step in found.steps)
    precision = "bf16" if options["bf16"] else "tf32" if is_tf32 else "fp32"
    if precision != "fp32" and routes_tokens(run):
        raise TooCoarse(
            f"A mixture of experts is not checked in {precision}, where rounding sends a token to another expert."
        )

    def rounded(draw: int) -> Observation:
        rounding = Rounding(draw, jitter=TF32_JITTER if precision == "tf32" else JITTER) if draw else None
        with Tf32() if precision == "tf32" else nullcontext():
            return by_oracle(run, declaration, found, rounding, fp64=False)

    exact = by_oracle(run, declaration, found)
    if precision == "fp32":
        return Spread(exact, [rounded(0)])
    spread = Spread(
        exact, list(map(rounded, range(1 + DRAWS))), has_signs=options["optim"] != "sgd", precision=precision
    )
    if meets_thresholds(run, declaration):
        shift = SHIFT * log_prob_error(spread)
        spread.shifted = [by_oracle(run, declaration, found, Rounding(shift=sign * shift)) for sign in (1, -1)]
    return spread


def routes_tokens(run: Run) -> bool:
    config = pristine_model(make_job(run.plainly())[0]).config.get_text_config()
    return bool(getattr(config, "num_experts_per_tok", None))


def meets_thresholds(run: Run, declaration: Declaration) -> bool:
    options = declaration.applied_to(run).options
    accumulation = options["gradient_accumulation_steps"]
    return bool(
        accumulation % (options.get("steps_per_generation", accumulation) * options["num_iterations"])
        or options.get("top_entropy_quantile", 1) < 1
        or options.get("use_adaptive_entropy")
        or run.recording.sampler_gap
        or run.recording.answers
        or (options["beta"] and any(name.startswith("kl_") for name in declaration.conventions))
        or any(getattr(declaration, name) for name in FUNCTIONS)
    )


def log_prob_error(spread: Spread) -> float:
    """A token's, in the step where it is largest."""
    errors = []
    for index, step in enumerate(spread.exact.steps):
        gaps = [
            torch.as_tensor(sample.log_probs) - torch.as_tensor(right.log_probs)
            for each in spread.roundings
            for sample, right in zip(each.steps[index].samples or [], step.samples or [], strict=False)
            if sample.completion_ids == right.completion_ids
        ]
        # From the median, which a token with a log-prob of -100,000 does not move
        errors += [1.5 * torch.cat(gaps).abs().median().item()] if sum(map(len, gaps)) else []
    return max(errors, default=0)


def root_mean_square(values: Sequence[float]) -> float:
    return math.hypot(*values) / math.sqrt(len(values))
