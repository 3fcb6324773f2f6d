"""Choosing the shape of the rows.

The shape follows from the config and the prompt bucket, and never from the completions. Longer completions take more
rows, so a run compiles nothing once it has met its prompt buckets.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ..options import NeuronOptions
from ..types import ModelFacts
from .buckets import RowShape, round_up, row_shape, row_size
from .pack import Tokens, plan_rows

# An accelerator needs long rows to be kept busy. A CPU is at its full rate with short ones, which take less memory.
SMALLEST_BUDGET, SMALLEST_ON_A_CPU = 2048, 512
# What a row costs beyond its tokens, as tokens: the weights are read, and the gradient added, once for each row.
ROW_OVERHEAD = 32
# A shape is tried on completions whose mean length is each of these fractions of the most allowed.
TRIAL_FILLS = (0.25, 0.5, 0.75, 1.0, 2.0)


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
        return replace(alone, prompt_buckets=[1], row_buckets=None, chosen={})

    def shape_for(self, prompts: Sequence[Tokens], completions: Sequence[Tokens]) -> RowShape:
        width, length = round_up(max(map(len, prompts)), self.prompt_buckets), self.max_completion_length
        if max(map(len, completions)) > length:  # A rollout_func may go over.
            length = round_up(max(map(len, completions)))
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

        indices = range(self.batch_size)
        prompts = [[index // self.group_size] * width for index in indices]
        spread = [0.5 + index * 3 % 7 / 6 for index in indices]
        trials = [[range(min(math.ceil(fill * scale * length), length)) for scale in spread] for fill in TRIAL_FILLS]
        shapes = [self.shape(size, width, length) for size in sizes]
        return min(shapes, key=lambda shape: sum(math.log(self.cost(shape, prompts, trial)) for trial in trials))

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
