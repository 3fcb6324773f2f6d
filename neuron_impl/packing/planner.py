"""Choosing the shape of the rows.

The shapes follow from the config and the prompt bucket, and never from the completions. Longer completions take more
rows, so a run compiles nothing once it has met its prompt buckets.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from ..options import NeuronOptions
from ..types import ModelFacts
from .buckets import RowShape, power_of_two, round_up, row_shape, row_size
from .mixed_sizes import ROW_OVERHEAD, plan_mixed
from .pack import Tokens, plan_rows

# An accelerator needs long rows to be kept busy. A CPU is at its full rate with short ones, which take less memory.
SMALLEST_BUDGET, SMALLEST_ON_A_CPU = 2048, 512
# A shape is tried on completions whose mean length is each of these fractions of the most allowed.
TRIAL_FILLS = (0.25, 0.5, 0.75, 1.0, 2.0)
EVEN_FILLS = [*(step / 16 for step in range(2, 17)), 2.0]  # To judge it on other batches than it was chosen for
# A second shape takes graphs of its own. So it is only for a run of these steps, which would pad more than this.
STEPS_THAT_REPAY_A_SHAPE, MOST_PADDING = 10, 0.2
MOST_EXTRA_WHEN_FULL = 1.25  # Shorter rows repeat a prompt more often, if every completion runs to the limit.


def micro_batches_packed_together(config: NeuronOptions) -> int:
    """The longest run of micro-batches that is never split between two optimizer steps."""
    return math.gcd(config.steps_per_generation, config.gradient_accumulation_steps)


@dataclass
class RowPlanner:
    max_completion_length: int
    micro_batch_size: int
    batch_size: int  # The completions that are packed together
    group_size: int
    prompt_buckets: Sequence[int] | None = None
    row_buckets: Sequence[int] | None = None
    max_row_tokens: int | None = None
    one_per_row: bool = False  # For a model that cannot be packed
    devices: int = 1  # That hold one row between them, under SPMD
    smallest_budget: int = SMALLEST_BUDGET
    chosen: dict[tuple[int, int], RowShape] = field(default_factory=dict)
    pairs: dict[tuple[int, int], list[RowShape]] = field(default_factory=dict)

    @classmethod
    def for_run(cls, config: NeuronOptions, facts: ModelFacts, devices: int = 1, on_cpu: bool = False) -> "RowPlanner":
        # An unpacked row has no position ids, so its padding counts against the model's limit.
        limits = [config.max_row_tokens, None if facts.packed else facts.position_limit]
        return cls(
            config.max_completion_length,
            config.per_device_train_batch_size * devices,
            config.per_device_train_batch_size * devices * micro_batches_packed_together(config),
            config.num_generations,
            config.prompt_buckets,
            config.row_buckets,
            max_row_tokens=min(filter(None, limits), default=None),
            one_per_row=not facts.packed,
            devices=devices,
            smallest_budget=SMALLEST_ON_A_CPU if on_cpu else SMALLEST_BUDGET,
        )

    def for_one_sequence(self, length: int) -> "RowPlanner":
        """For a single completion of a one-token prompt."""
        alone = replace(self, micro_batch_size=1, batch_size=1, group_size=1, max_completion_length=length)
        return replace(alone, prompt_buckets=[1], row_buckets=None, chosen={}, pairs={})

    def buckets_of(self, prompts: Sequence[Tokens], completions: Sequence[Tokens]) -> tuple[int, int]:
        width, longest = round_up(max(map(len, prompts)), self.prompt_buckets), max(map(len, completions))
        # A rollout_func may go over.
        return width, round_up(longest) if longest > self.max_completion_length else self.max_completion_length

    def shapes_for(self, prompts: Sequence[Tokens], completions: Sequence[Tokens], steps: int) -> list[RowShape]:
        """One, or two that the rows of a batch may mix. `steps` are those of the run."""
        shape, buckets = self.shape_for(prompts, completions), self.buckets_of(prompts, completions)
        if steps < STEPS_THAT_REPAY_A_SHAPE or self.row_buckets or self.one_per_row:
            return [shape]
        if buckets not in self.pairs:
            self.pairs[buckets] = self.pair_in_place_of(shape, *buckets)
        return self.pairs[buckets] or [shape]

    def shape_for(self, prompts: Sequence[Tokens], completions: Sequence[Tokens]) -> RowShape:
        width, length = self.buckets_of(prompts, completions)
        if self.row_buckets:  # Whoever lists several sizes wants less padding, at the price of a graph for each.
            longest = max(len(prompt) - 1 + len(tokens) for prompt, tokens in zip(prompts, completions, strict=True))
            shapes = [self.shape(size, width, length) for size in self.row_buckets if size >= longest]
            return min(shapes, key=lambda shape: self.cost(shape, prompts, completions))
        if (width, length) not in self.chosen:
            self.chosen[width, length] = self.best(width, length)
        return self.chosen[width, length]

    def best(self, width: int, length: int) -> RowShape:
        """The shape that is cheapest over made-up batches of short to full completions."""
        sequence = width - 1 + length
        # By default a row is about as large as the padded micro-batch that the user has room for, at most.
        budget = self.max_row_tokens or row_size(
            min(max(self.smallest_budget, 2 * sequence) * self.devices, self.micro_batch_size * sequence)
        )
        sizes = [min(row_size(sequence), budget)]
        while sizes[-1] < min(budget, self.batch_size * sequence):
            sizes.append(min(row_size(sizes[-1] + 1), budget))
        prompts, trials = self.trial_batches(width, length, TRIAL_FILLS)
        shapes = [self.shape(size, width, length) for size in sizes]
        return min(shapes, key=lambda shape: sum(math.log(self.cost(shape, prompts, trial)) for trial in trials))

    def pair_in_place_of(self, shape: RowShape, width: int, length: int) -> list[RowShape]:
        """The least that holds any sequence, and 1.4 times that. Empty unless `shape` pads much and they save work."""
        sequence = width - 1 + length
        step = min(max(power_of_two(sequence) // 8, 8), 128)
        small = -(-sequence // step) * step
        pair = [self.shape(size, width, length) for size in (round(small * math.sqrt(2) / step) * step, small)]
        if not shape.tokens > pair[0].tokens > pair[1].tokens:
            return []
        (prompts, trials), flat = self.trial_batches(width, length, EVEN_FILLS), [False] * self.batch_size
        alone = [plan_rows(prompts, trial, shape) for trial in trials]
        if fmean(1 - fmean(row.tokens for row in rows) / shape.tokens for rows in alone) <= MOST_PADDING:
            return []
        mixed = (sum(row.shape.tokens for row in plan_mixed(prompts, trial, flat, pair)) for trial in trials)
        ratios = [tokens / (len(rows) * shape.tokens) for tokens, rows in zip(mixed, alone, strict=True)]
        return pair if fmean(ratios) < 1 and ratios[-1] <= MOST_EXTRA_WHEN_FULL else []

    def trial_batches(
        self, width: int, length: int, fills: Sequence[float]
    ) -> tuple[list[list[int]], list[list[range]]]:
        """Made-up prompts, and for each of `fills` their completions."""
        indices = range(self.batch_size)
        prompts = [[index // self.group_size] * width for index in indices]
        spread = [0.5 + index * 3 % 7 / 6 for index in indices]
        return prompts, [[range(min(math.ceil(fill * scale * length), length)) for scale in spread] for fill in fills]

    def shape(self, tokens: int, width: int, length: int) -> RowShape:
        tokens = min(tokens, self.max_row_tokens or tokens)
        count = 1 if self.one_per_row else self.batch_size
        targets = min(tokens, count * length)
        # Rows that are mostly prompt need far fewer logits than they have tokens.
        group = min(self.group_size, count) * length
        needed = round_up(tokens * group // (width - 1 + group) + length)
        sizes = tokens, needed if 2 * needed <= targets else targets, width - 1 + length
        step = 1 if self.one_per_row else self.devices  # XLA aborts on a scatter whose indices do not split evenly.
        return row_shape(*(-(-size // step) * step for size in sizes))

    def cost(self, shape: RowShape, prompts: Sequence[Tokens], completions: Sequence[Tokens]) -> int:
        return (shape.tokens + ROW_OVERHEAD) * len(plan_rows(prompts, completions, shape, self.one_per_row))
