"""Judging a draw from its raw rows: the prompts, where the completions end, and what the rewards were given."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from ..api.results import Finding, Stage
from ..compare.inputs import text_pattern
from ..fixtures.dataset import without_nones
from ..fixtures.tokens import SpecialTokens, completion_pattern, contrasted, prompt_pattern
from ..oracle import load as oracle
from ..oracle.rewards import completion_of
from ..trace.format import NOT_COLUMNS, Draw, Header, Rewarded, Row, Sampled
from ..trace.values import as_data
from .ledger import CannotJudge, agreed, differs, unchecked

EPISODES = "A rollout_func or tools made these episodes, so their tokens are taken as they came."
NOT_PASSED_ON = ("prompt", "completion")
# Of a reward model's scores, between a row alone and in a padded batch
PADDING_NOISE = {"fp32": 1e-3, "half": 0.1}


@dataclass
class Inputs:
    header: Header
    config: Any
    tokenizer: Any
    time: str  # Of the step

    @cached_property
    def end_of_turn(self) -> set[int]:
        return self.stops(chat=True) - self.stops(chat=False) if self.tokenizer.chat_template else set()

    def stops(self, chat: bool) -> set[int]:
        model = SimpleNamespace(generation_config=SimpleNamespace(eos_token_id=self.header.model.eos_token_id))
        return oracle.module("prompts").stop_token_ids(model, self.tokenizer, chat)

    def stop_ids(self, draw: Draw) -> set[int]:
        """Trainers differ on whether a reply to text that is already templated ends with its turn."""
        if self.header.template_stop_ids is not None:
            return self.stops(chat=False) | set(self.header.template_stop_ids)
        if any(not isinstance(row.get("prompt"), str) for row in draw.rows):
            return self.stops(chat=True)
        plain = self.stops(chat=False)
        is_templated = any(self.end_of_turn & set(each.prompt_ids) for each in draw.sampled)
        goes_on = any(self.end_of_turn & set(each.given["completion_ids"][:-1]) for each in first_reward(draw))
        return plain | self.end_of_turn if is_templated and not goes_on else plain

    @cached_property
    def special(self) -> SpecialTokens:
        tokenizer = self.tokenizer
        others = self.stops(chat=bool(tokenizer.chat_template)) - {tokenizer.eos_token_id}
        return SpecialTokens(tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id, tuple(others))

    def trajectories(self, draw: Draw) -> list[Any]:
        """As they should be trained on. Each has the prompt that it was sampled after, right or wrong."""
        counts = {len(draw.sampled), *map(len, draw.rewards.values())}
        if (
            not draw.rewards
            or counts != {len(draw.rows)}
            or any("completion_ids" not in each.given for each in first_reward(draw))
        ):
            raise CannotJudge(
                "order", "The trainer does not sample and reward once for each row, in a way that was seen."
            )
        trajectory, stop_ids, found = oracle.module("rollout").Trajectory, self.stop_ids(draw), []
        for index, (row, sampled) in enumerate(zip(draw.rows, draw.sampled, strict=True)):
            if vars(self.config).get("generation_kwargs"):  # It may have other stops.
                ids = first_reward(draw)[index].given["completion_ids"]
            else:
                cut = oracle.module("sampling").cut_at_stop
                ids = (
                    sampled.ids if draw.is_episodes else cut(sampled.ids[: self.config.max_completion_length], stop_ids)
                )
            mask, log_probs = sampled.env_mask or [1] * len(ids), (sampled.log_probs or [])[: len(ids)]
            values = [math.nan if (value := each[index].value) is None else value for each in draw.rewards.values()]
            found.append(trajectory(row, sampled.prompt_ids, ids, mask, log_probs, values))
        return found

    def findings(self, draw: Draw, trajectories: list[Any]) -> Iterator[Finding]:
        for index, (row, sampled, right) in enumerate(zip(draw.rows, draw.sampled, trajectories, strict=True)):
            yield unchecked("prompts", EPISODES) if draw.is_episodes else self.of_prompt(row, sampled)
            earlier = ""  # The last reward that was given the right values
            for name, entries in draw.rewards.items():
                yield self.of_completion(entries[index], right, draw)
                for finding in self.of_reward(name, entries[index], right, draw.is_episodes):
                    edited = f"The reward {earlier!r} before it was given the right value, and may edit it in place."
                    yield replace(finding, cause=edited) if finding.fails and earlier else finding
                earlier = name
        for name, entries in draw.rewards.items():
            yield from self.of_reward_model(name, entries)

    def prompt_ids(self, prompt: Any, options: dict[str, Any] | None) -> list[int]:
        prompts, config = oracle.module("prompts"), self.config
        then = {"strftime_now": datetime.fromisoformat(self.time).strftime} if self.time else {}
        ids = prompts.encode_prompt(self.tokenizer, prompt, then | (options or {}))
        return prompts.truncated(ids, config.max_prompt_length or len(ids), config.protected_tokens or (), 0)

    def of_prompt(self, row: Row, sampled: Sampled) -> Finding:
        options, found = self.config.chat_template_kwargs, sampled.prompt_ids
        try:
            right = self.prompt_ids(row["prompt"], options)
        except Exception as error:  # A template may raise anything.
            return unchecked("prompts", f"The oracle cannot encode a row's prompt: {type(error).__name__}: {error}")
        if found == right:
            return agreed("prompts", "Every prompt is the row's.")
        cause = prompt_pattern(tuple(found), tuple(right), self.special)
        kept = {name: value for name, value in (options or {}).items() if name == "continue_final_message"}
        if found == self.prompt_ids(row["prompt"], kept):
            cause = "chat_template_kwargs do not reach the template."
        return self.other_tokens("prompts", "The sampler was not given the row's prompt.", found, right, cause)

    def of_completion(self, entry: Rewarded, right: Any, draw: Draw) -> Finding:
        found, ids = entry.given.get("completion_ids", right.completion_ids), right.completion_ids
        if found != ids:
            message = "A completion that was rewarded is not the one that was sampled."
            return self.other_tokens("masks", message, found, ids, self.completion_cause(found, ids, right.prompt_ids))
        if draw.is_episodes or vars(self.config).get("generation_kwargs"):
            return unchecked("masks", "Where a completion ends is taken from the trainer.")
        if len(ids) < self.config.max_completion_length and ids[-1] not in self.stop_ids(draw):
            message = f"A completion ends after {len(ids)} tokens, with no stop token and short of the limit."
            cause = "The sampler has another limit or other stops, or it leaves out the stop token."
            return differs("masks", message, cause, found=repr(self.tokenizer.decode(ids)[-160:]))
        return agreed("masks", "Every completion ends at its first stop token.")

    def completion_cause(self, found: list[int], right: list[int], prompt: list[int]) -> str:
        if (extra := found[: -len(right)]) and found == [*prompt[-len(extra) :], *right]:
            return "The end of the prompt is taken for the model's reply."
        if self.tokenizer.decode(found) == self.tokenizer.decode(right):
            return "The completion is decoded and tokenised again."
        return completion_pattern(tuple(found), tuple(right), self.special)

    def other_tokens(self, stage: Stage, message: str, found: list[int], right: list[int], cause: str) -> Finding:
        one, other = contrasted(tuple(found), tuple(right), self.tokenizer)
        if self.tokenizer.decode(found) == self.tokenizer.decode(right):  # Then it is spelt in other tokens.
            start = next((index for index, pair in enumerate(zip(found, right, strict=False)) if len(set(pair)) > 1), 0)
            pieces = (
                [self.tokenizer.decode([each]) for each in ids[max(start - 3, 0) : start + 6]] for ids in (found, right)
            )
            one, other = map(repr, pieces)
        return differs(stage, message, cause, found=one, expected=other)

    def completion_for_rewards(self, right: Any) -> Any:
        given = self.tokenizer, right.row["prompt"], right.prompt_ids, right.completion_ids
        try:
            return completion_of(*given, parses=self.header.algorithm == "grpo")
        except (ValueError, TypeError):  # A reply that does not fit the response template is only decoded.
            return completion_of(*given, parses=False)

    def of_reward(self, name: str, entry: Rewarded, right: Any, is_episodes: bool) -> Iterator[Finding]:
        expected = {key: value for key, value in right.row.items() if key not in NOT_PASSED_ON}
        if is_episodes:  # An episode may add turns and columns.
            yield unchecked("rewards", EPISODES)
            return
        expected |= {"prompts": right.row["prompt"], "completions": as_data(self.completion_for_rewards(right))}
        if "prompts" in entry.given and (missing := expected.keys() - entry.given.keys() - set(NOT_COLUMNS)):
            yield differs("rewards", f"The reward {name!r} was not given the column `{min(missing)}`.")
        for key in expected.keys() & entry.given.keys():
            found, value = without_nones(entry.given[key]), without_nones(expected[key])
            if found != value and not (key == "completions" and self.is_fair_parse(found, value, right)):
                cause = "A row's cell was edited, or the columns are out of step with the completions."
                if key == "completions":
                    cause = text_pattern(found, value, self.tokenizer, right.completion_ids)
                message = f"The reward {name!r} was given other `{key}` than the row and the sampled tokens make."
                yield differs("rewards", message, cause, found=f"{found!r:.400}", expected=f"{value!r:.400}")
        yield agreed("rewards", "Every reward was given the row's columns and the sampled text.")

    def is_fair_parse(self, found: Any, value: Any, right: Any) -> bool:
        """A parser may leave the EOS in a reply, and half a tool's call is no parse."""
        if isinstance(value, str) or not getattr(self.tokenizer, "response_template", None):
            return False
        content, calls = value[0].get("content"), value[0].get("tool_calls")
        bare = (
            value[0] | {"content": content.removesuffix(self.tokenizer.eos_token or "")}
            if isinstance(content, str)
            else {}
        )
        return bool(calls) or found == [bare]

    def of_reward_model(self, name: str, entries: list[Rewarded]) -> Iterator[Finding]:
        pairs = [
            (each, each.value, each.alone) for each in entries if each.alone is not None and each.value is not None
        ]
        if pairs:
            entry, value, alone = max(pairs, key=lambda pair: abs(pair[1] - pair[2]))
            is_fp32 = self.header.precision == "fp32" and any(not fits_bf16(each) for _, _, each in pairs)
            bound = PADDING_NOISE["fp32" if is_fp32 else "half"] * max(abs(each) for _, _, each in pairs)
            message = f"The reward model {name!r} gave {value:.5g} to a text that scores {alone:.5g} without padding."
            cause = "It reads the padding. Its config's pad_token_id must be that of its tokenizer."
            shown = {"found": f"{entry.given.get('completions')!r:.400}"}
            yield Finding("rewards", abs(value - alone), bound, message, shown, cause)


def fits_bf16(value: float) -> bool:
    return math.frexp(value)[0] * 2**11 % 1 == 0  # Or fp16, which has 11 bits


def first_reward(draw: Draw) -> list[Rewarded]:
    return next(iter(draw.rewards.values()), [])
