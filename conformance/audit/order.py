"""Judging which rows a run takes: whole groups, in the dataset's order or a shuffle of it, each once in an epoch."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..api.results import Finding
from ..compare.inputs import FALSE_ALARM_RATE
from ..trace.format import Draw
from .ledger import CannotJudge, agreed, differs, unchecked

VARIED = "A random transform of the dataset runs for each copy of a row, or the copies are not kept together."


@dataclass
class Order:
    rows: int | None  # Of the dataset
    uses: Counter[tuple[int, tuple[int, ...]]] = field(default_factory=Counter)  # By epoch and the places of a row
    chance: float = 1.0  # That a shuffle keeps the dataset's order for as long as the run has. 0 once it has not.

    def findings(self, draw: Draw, step: int, config: Any) -> Iterator[Finding]:
        size, count = config.num_generations, config.completions_per_rollout
        if len(draw.rows) != count:
            yield differs("order", f"A rollout has {len(draw.rows)} completions, and the options make it {count}.")
            raise CannotJudge("order", "The rollout has another size than the options give.")
        for index, row in enumerate(draw.rows):
            if row.get("prompt") != (first := draw.rows[index - index % size]).get("prompt"):
                shown = {"found": f"{row.get('prompt')!r:.300}", "expected": f"{first.get('prompt')!r:.300}"}
                yield differs(
                    "order", "A group has more than one prompt, so its rewards are not comparable.", VARIED, **shown
                )
        yield agreed("order", "Each group has one prompt.")
        places = draw.places[::size]
        number = self.number_of(draw, step, config)
        if not self.rows or not places or not all(places) or number is None:
            yield unchecked(
                "order", "The place of each row in the dataset, or of each rollout in the run, is not known."
            )
            return
        epoch, batch = divmod(number, max(self.rows // len(places), 1))
        in_order = range(batch * len(places), (batch + 1) * len(places))
        for index, copies, row in zip(in_order, places, draw.rows[::size], strict=True):
            self.uses[epoch, tuple(copies)] += 1
            self.chance *= len(copies) / self.rows if index in copies else 0
            shown = {"found": f"{row.get('prompt')!r:.300}"}
            if self.uses[epoch, tuple(copies)] > len(copies):
                cause = "The processes take the same rows, or the position in the data is lost."
                yield differs("order", f"Row {copies[0]} is taken twice in epoch {epoch + 1}.", cause, **shown)
            if not config.shuffle_dataset and index not in copies:
                yield differs("order", f"Row {copies[0]} is taken where the dataset's order has row {index}.", **shown)
        if config.shuffle_dataset and 0 < self.chance < FALSE_ALARM_RATE:
            message = (
                f"The rows come in the order of the dataset. A shuffle does that with a chance of {self.chance:.0e}."
            )
            yield differs("order", message, "shuffle_dataset=True is ignored.")

    def number_of(self, draw: Draw, step: int, config: Any) -> int | None:
        """Of the rollout in the run, if the options give it."""
        accumulation, period = (
            config.gradient_accumulation_steps,
            config.micro_batches_per_rollout * config.num_iterations,
        )
        number, left = divmod((step - 1) * accumulation + draw.position, period)
        per_epoch = (self.rows or 0) // config.prompts_per_rollout
        follows_a_short_step = per_epoch * period % accumulation and number >= per_epoch  # As TRL ends an epoch with
        is_irregular = config.dynamic_sampling_tries or vars(config).get("ignore_data_skip")
        return None if left or follows_a_short_step or is_irregular else number

    def last_findings(self, config: Any) -> Iterator[Finding]:
        if config.shuffle_dataset and FALSE_ALARM_RATE <= self.chance < 1:
            yield unchecked(
                "order", "The rows are in the dataset's order, but too few to show that they are not shuffled."
            )
