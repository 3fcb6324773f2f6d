"""The completions that one call of the sampler asks for, and the tokens that each has so far."""

from collections.abc import Collection
from dataclasses import dataclass, field

from ..options import NeuronOptions
from .stops import StopStrings, end_of


@dataclass
class Request:
    prompts: list[list[int]]  # Of each completion
    config: NeuronOptions
    length: int  # The most tokens of one
    stop_ids: Collection[int]
    stop_strings: StopStrings
    tokens: list[list[int]] = field(init=False)

    def __post_init__(self) -> None:
        self.tokens = [[] for _ in self.prompts]

    def runs(self, most: int) -> list[list[int]]:
        return runs_of(self.prompts, most)

    def add(self, index: int, new: list[int]) -> bool:
        """Whether the completion has ended, anywhere in them."""
        tokens = self.tokens[index]
        tokens += new
        has_stopped = end_of(tokens if self.stop_strings.strings else new, self.stop_ids, self.stop_strings)
        return bool(has_stopped) or len(tokens) >= self.length

    def mean_length(self) -> float:
        """Of those that have begun."""
        return sum(map(len, self.tokens)) / max(sum(map(bool, self.tokens)), 1)


def runs_of(prompts: list[list[int]], most: int) -> list[list[int]]:
    """The places of equal prompts that follow one another, `most` at a time."""
    runs: list[list[int]] = []
    for index, prompt in enumerate(prompts):
        if not runs or len(runs[-1]) == most or prompt != prompts[index - 1]:
            runs.append([])
        runs[-1].append(index)
    return runs
