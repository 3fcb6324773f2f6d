"""Episodes with tools: the model ends a turn, its calls are answered, and it goes on. This sits beside the core.

An episode's tokens are only ever appended to. Nothing that was sampled is decoded and tokenised again.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedTokenizerBase

from .logprobs import Tokens
from .rollout import Trajectory
from .sampling import cut_at_stop

Message = dict[str, Any]


@dataclass
class Episode(Trajectory):
    messages: list[Message] = field(default_factory=list)  # The model's and the tools'. The rewards get these.


@dataclass
class EpisodeLoop:
    """Each function takes the indices of the episodes that it is called for."""

    sample: Callable[[list[int], Tokens, int], Tokens]  # From their tokens so far and the turn's number, to raw tokens
    parse: Callable[[int, list[int], list[int]], Message]  # From the tokens before a turn and its own, to its message
    call_tools: Callable[[dict[int, list[Message]]], dict[int, list[Message]]]  # From calls to the tools' messages
    tokenizer: PreTrainedTokenizerBase
    template_options: dict[str, Any]
    stop_ids: Collection[int]
    max_length: int  # Of a completion, with the tools' tokens
    max_positions: int | None  # Of the model
    max_iterations: int | None  # Of calling tools

    def run(self, episodes: list[Episode]) -> None:
        going, turn = list(range(len(episodes))), 0
        while going:
            histories = [episodes[index].prompt_ids + episodes[index].completion_ids for index in going]
            calls = {}
            for index, history, raw in zip(going, histories, self.sample(going, histories, turn), strict=True):
                episode = episodes[index]
                tokens = cut_at_stop(list(raw[: self.max_length - len(episode.completion_ids)]), self.stop_ids)
                episode.completion_ids += tokens
                episode.mask += [1] * len(tokens)
                episode.sampler_log_probs += getattr(raw, "log_probs", [])[: len(tokens)]
                episode.messages.append(message := self.parse(index, history, tokens))
                if message.get("tool_calls") and turn != self.max_iterations:
                    calls[index] = message["tool_calls"]
            answers = self.call_tools(calls)
            going, turn = [index for index in calls if self.read(episodes[index], answers[index])], turn + 1

    def read(self, episode: Episode, answers: list[Message]) -> bool:
        """Whether the model has room to go on. Answers that do not fit are left out, and end the episode."""
        tokens = self.tokens_of(answers)
        length = len(episode.completion_ids) + len(tokens)
        if length > self.max_length or (self.max_positions and len(episode.prompt_ids) + length >= self.max_positions):
            return False
        episode.completion_ids += tokens
        episode.mask += [0] * len(tokens)
        episode.sampler_log_probs += [0.0] * len(tokens) * bool(episode.sampler_log_probs)
        episode.messages += answers
        return length < self.max_length

    def tokens_of(self, answers: list[Message]) -> list[int]:
        """What the template writes from the end of a turn that calls a tool, up to the start of the next reply."""
        call = {"type": "function", "function": {"name": answers[0]["name"], "arguments": {}}}
        chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
        options = self.template_options | {"return_dict": False, "continue_final_message": False}
        before = self.tokenizer.apply_chat_template(chat, **options | {"add_generation_prompt": False})
        after = self.tokenizer.apply_chat_template(chat + answers, **options | {"add_generation_prompt": True})
        while not self.tokenizer.decode(before[-1:]).strip():  # The model has stopped short of this whitespace.
            before.pop()
        if after[: len(before)] != before:
            raise ValueError("The chat template rewrites a turn once a tool has answered. It must only append.")
        tokens = after[len(before) :]
        return tokens[1:] if tokens[0] in self.stop_ids else tokens  # Some begin with the token that it stopped on.
