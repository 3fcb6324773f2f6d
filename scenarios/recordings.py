"""Prompts, and the completions that are played to a subject in place of its own."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from .vocabulary import ASSISTANT, BOS, END_OF_TURN, EOS, ORDINARY, USER, WORDS

NEVER_STOPS = 0


@dataclass(frozen=True)
class RecordedPrompt:
    prompt: Any  # As it stands in the dataset
    ids: tuple[int, ...]  # What it must be tokenised to
    completions: tuple[tuple[int, ...], ...]  # Raw: all of one length, with junk after the stop token


@dataclass(frozen=True)
class Recording:
    prompt_words: tuple[int, ...] = (3, 11, 7, 14, 9, 5, 12, 4)
    # Counting the stop token. Taken in turn, and prime in number so that no two groups match.
    completion_lengths: tuple[int, ...] = (8, 1, 5, NEVER_STOPS, 3, 7, 2, 6, NEVER_STOPS, 4, 8)
    stops: tuple[int, ...] = (EOS,)
    chat: bool = False
    reversed_in_rollouts_of: int = 0  # Prompts. The completions of each are reversed too.

    def prompts(self, group_size: int, length: int) -> list[RecordedPrompt]:
        endings = zip(cycle(self.completion_lengths), cycle(self.stops))
        step = -1 if self.reversed_in_rollouts_of else 1
        prompts = []
        for index, count in enumerate(self.prompt_words):
            words = tokens(f"prompt {index}", count)
            text = " ".join(WORDS[word] for word in words)
            completions = tuple(completion(f"completion {index} {n}", length, endings) for n in range(group_size))
            prompts.append(
                RecordedPrompt(
                    [{"role": "user", "content": text}] if self.chat else text,
                    (BOS, USER, *words, END_OF_TURN, ASSISTANT) if self.chat else (BOS, *words),
                    completions[::step],
                )
            )
        size = self.reversed_in_rollouts_of or 1
        return [prompt for start in range(0, len(prompts), size) for prompt in prompts[start : start + size][::-1]]


def tokens(seed: str, count: int) -> list[int]:
    # random() is the one method whose stream Python keeps the same between versions.
    generator = random.Random(seed)
    return [ORDINARY[int(generator.random() * len(ORDINARY))] for _ in range(count)]


def completion(seed: str, length: int, endings: Iterator[tuple[int, int]]) -> tuple[int, ...]:
    raw, (end, stop) = tokens(seed, length), next(endings)
    # The junk holds a second stop token, for a subject that cuts at the last.
    for place in (end - 1, end + 1):
        if end != NEVER_STOPS and place < length:
            raw[place] = stop
    return tuple(raw)
