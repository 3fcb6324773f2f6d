"""Choosing the shape of the rows: little padding, and no new graph where an old one will do."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from .buckets import RowShape, round_up, row_shape
from .packing import RowPlan, Tokens, plan_rows
from .probe import ModelFacts

MOST_PADDING = 1 / 3
SMALLEST_BUDGET = 2048


@dataclass
class RowPlanner:
    max_completion_length: int
    micro_batch_size: int
    prompt_buckets: Sequence[int] | None = None
    row_buckets: Sequence[int] | None = None
    max_row_tokens: int | None = None
    one_each: bool = False  # For a model that cannot be packed
    known: list[RowShape] = field(default_factory=list)

    @classmethod
    def for_run(cls, config: Any, facts: ModelFacts) -> "RowPlanner":
        # An unpacked row has no positions of its own, so its padding counts against the model's limit.
        limits = [config.max_row_tokens, None if facts.packed else facts.position_limit]
        return cls(
            config.max_completion_length,
            config.per_device_train_batch_size,
            config.prompt_buckets,
            config.row_buckets,
            max_row_tokens=min(filter(None, limits), default=None),
            one_each=not facts.packed,
        )

    def plan(self, prompts: Sequence[Tokens], completions: Sequence[Tokens]) -> tuple[RowShape, list[RowPlan]]:
        """Take a known shape if one wastes little, or else one that no batch like this can outgrow, or the tightest."""
        longest = max(len(prompt) - 1 + len(tokens) for prompt, tokens in zip(prompts, completions, strict=True))
        longest_completion = max(map(len, completions))

        def layout(shape: RowShape) -> list[RowPlan]:
            return plan_rows(prompts, completions, shape, self.one_each)

        def computed(shape: RowShape) -> int:
            return shape.tokens * len(layout(shape))

        def holds(shape: RowShape) -> bool:
            return longest <= (shape.history or shape.tokens) and longest_completion <= shape.slots

        fresh = [shape for shape in self.shapes_for(prompts, completions, longest) if holds(shape)]
        tightest = min(fresh, key=lambda shape: (computed(shape), -shape.tokens, shape.slots))
        needed = sum(row.tokens for row in layout(tightest))
        acceptable = max(needed / (1 - MOST_PADDING), computed(tightest))
        choices = [*sorted(filter(holds, self.known), key=computed), fresh[-1], tightest]
        shape = next(shape for shape in choices if computed(shape) <= acceptable)
        if shape not in self.known:
            self.known.append(shape)
        return shape, layout(shape)

    def shapes_for(self, prompts: Sequence[Tokens], completions: Sequence[Tokens], longest: int) -> Iterator[RowShape]:
        """The shapes worth trying, ending with the largest that prompts of this bucket could need."""
        width = round_up(max(map(len, prompts)), self.prompt_buckets) - 1
        length = self.max_completion_length
        if max(map(len, completions)) > length:  # A rollout_func may go over.
            length = round_up(max(map(len, completions)))
        count = 1 if self.one_each else len(completions)
        groups = min(count, 1 + sum(before != after for before, after in itertools.pairwise(prompts)))
        for tokens in self.sizes(longest, sequence=width + length, worst=groups * width + count * length):
            slots = min(tokens, count * length)
            # Rows that are mostly prompt need far fewer logits than they have tokens.
            share = round_up(-(-tokens * count * length // (groups * width + count * length)) + length)
            yield row_shape(tokens, min(slots, share) if 2 * share <= slots else slots, width + length)

    def sizes(self, longest: int, sequence: int, worst: int) -> list[int]:
        if self.row_buckets:
            return sorted({min(size, self.max_row_tokens or size) for size in self.row_buckets})
        # By default a row is about as large as the padded micro-batch that the user has room for, at most.
        budget = self.max_row_tokens or round_up(
            min(max(SMALLEST_BUDGET, 2 * sequence), self.micro_batch_size * sequence)
        )
        largest = min(budget, round_up(worst))
        # Many small rows would pad least, and run slowest.
        sizes = [min(round_up(longest if self.one_each or worst <= budget else max(longest, budget // 2)), largest)]
        while sizes[-1] < largest:
            sizes.append(min(round_up(sizes[-1] + 1), largest))
        return sizes
