"""Prompts, and the completions that are played to a subject in place of sampling."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

from .episodes import PLANS
from .text import drawn
from .vocabulary import ASSISTANT, BOS, END_OF_TURN, EOS, PAD, SMALL, SPECIAL, USER, word

NEVER_STOPS = 0

Tokens = tuple[int, ...]
Answer = tuple[Tokens, Tokens, tuple[float, ...]]  # A prompt, its completion, and the sampler's log-probs


@dataclass(frozen=True)
class RecordedPrompt:
    prompt: Any  # As it stands in the dataset
    ids: tuple[int, ...]  # What it must be tokenised to
    completions: tuple[tuple[int, ...], ...]  # Raw: all of one length, with junk after the stop token

    def cut_to(self, length: int | None, protected: Collection[int]) -> "RecordedPrompt":
        """Protected tokens go first into the room that there is, and then the latest."""
        by_priority = sorted(
            range(len(self.ids)), key=lambda position: (self.ids[position] not in protected, -position)
        )
        return replace(self, ids=tuple(self.ids[position] for position in sorted(by_priority[:length])))


@dataclass(frozen=True)
class Recording:
    prompt_words: tuple[int, ...] = (3, 11, 7, 14, 9, 5, 12, 4)
    # Counting the stop token. Taken in turn, and prime in number so that no two groups match.
    completion_lengths: tuple[int, ...] = (8, 1, 5, NEVER_STOPS, 3, 7, 2, 6, NEVER_STOPS, 4, 8)
    stops: tuple[int, ...] = (EOS,)
    chat: bool = False
    junk: bool = True  # After the stop token. Or else padding, as `generate` leaves.
    writes_bos: bool = True  # Into the text of a plain prompt, for a tokenizer that does not add it
    reversed_in_rollouts_of: int = 0  # Prompts. The completions of each are reversed too.
    vocabulary: int = SMALL
    one_prompt: bool = False  # Rows of the same length have the same words.
    in_prompts: int | None = None  # A special token to put second in every prompt
    in_completions: int | None = None  # And third in every completion that goes on after it
    tools: str = ""  # "masked" or "unmasked": completions come from a rollout_func, and hold a tool's answer.
    sampler_gap: float = 0  # The sampler gives log-probs, up to this far from those of the starting weights.
    answers: tuple[Answer, ...] = ()  # What a server gave in a live run, to play in place of made-up completions
    seed: int = 0
    form: str = "plain"  # Of the prompts, for a model with the BPE tokenizer: see `text.prompt_of`.
    held_out: int = 0  # The last prompts, which are for evaluation
    plans: tuple[str, ...] = ()  # Names in `episodes.PLANS`, taken in turn. The subject then calls tools itself.
    trains_on_answers: bool = False  # Of those tools, for a control

    @property
    def is_chat(self) -> bool:
        return self.chat or self.form not in ("plain", "templated")

    @property
    def has_environment(self) -> bool:
        return any(call.tool == "sum" for plan in self.plans for turn in PLANS[plan] for call in turn.calls)

    def prompts(self, group_size: int, length: int) -> list[RecordedPrompt]:
        endings = self.endings()
        step = -1 if self.reversed_in_rollouts_of else 1
        prompts = []
        for index, count in enumerate(self.prompt_words):
            words = self.tokens(f"prompt {0 if self.one_prompt else index}", count)
            if self.in_prompts is not None:
                words[1] = self.in_prompts
            text = " ".join(map(word, words))
            completions = tuple(
                self.ended(self.tokens(f"completion {index} {n}", length), *next(endings)) for n in range(group_size)
            )
            prompts.append(
                RecordedPrompt(
                    [{"role": "user", "content": text}] if self.chat else "<bos> " * self.writes_bos + text,
                    (BOS, USER, *words, END_OF_TURN, ASSISTANT) if self.chat else (BOS, *words),
                    completions[::step],
                )
            )
        size = self.reversed_in_rollouts_of or 1
        return [prompt for start in range(0, len(prompts), size) for prompt in prompts[start : start + size][::-1]]

    def endings(self) -> Iterator[tuple[int, int]]:
        """The length of each completion in turn, and its stop token."""
        return zip(cycle(self.completion_lengths), cycle(self.stops))

    def tokens(self, name: str, count: int, among: Sequence[int] = ()) -> list[int]:
        return drawn(f"{name} {self.seed}" if self.seed else name, among or range(len(SPECIAL), self.vocabulary), count)

    def ended(self, raw: list[int], end: int, stop: int) -> tuple[int, ...]:
        length = len(raw)
        if self.in_completions is not None:
            raw[2] = self.in_completions
        # The junk holds a second stop token, for a subject that cuts at the last.
        for position in (end - 1, end + 1):
            if end != NEVER_STOPS and position < length:
                raw[position] = stop
        if not self.junk and NEVER_STOPS < end < length:
            raw[end:] = [PAD] * (length - end)
        return tuple(raw)

    def episode(self, raw: Sequence[int]) -> tuple[list[int], list[int]]:
        """A completion and its env_mask. In the longer ones the model ends a turn, and a tool answers in two tokens."""
        tokens = list(raw[: raw.index(EOS) + 1] if EOS in raw else raw)
        mask = [1] * len(tokens)
        if len(tokens) > 4:
            tokens[1:4] = EOS, USER, ASSISTANT
            mask[2:4] = [int(self.tools == "unmasked")] * 2
        return tokens, mask
