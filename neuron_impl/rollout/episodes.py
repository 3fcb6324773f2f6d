"""The host's side of episodes with tools: parsing each turn, calling its tools, and keeping the tokens and the mask."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from grpo_runtime.episodes.environments import Task
from grpo_runtime.episodes.tools import Message, ToolRunner, Turn
from grpo_runtime.rewards.completions import CompletionDecoder
from grpo_runtime.rewards.turns import AssistantTurn

from ..sampling.scheduler import completion_seed
from ..types import Trajectory
from .prompts import PromptEncoder

# From each episode's tokens so far, a seed, and the room that it has left, to its next turn
SampleTurns = Callable[[list[list[int]], list[int], list[int]], list[Trajectory]]

PATIENCE = 0.1  # Seconds for which the episodes whose tools have returned wait for the others


@dataclass
class Episode:
    task: Task
    trajectory: Trajectory
    messages: list[Message] = field(default_factory=list)
    latest_turn: AssistantTurn = AssistantTurn("", "", "")  # noqa: RUF009
    iterations: int = 0
    calls: int = 0
    failures: int = 0

    def append(self, tokens: list[int], is_sampled: bool, log_probs: list[float] | None) -> None:
        trajectory = self.trajectory
        trajectory.completion_ids += tokens
        trajectory.counted += [is_sampled] * len(tokens)
        if log_probs or trajectory.sampler_log_probs:
            trajectory.sampler_log_probs = (trajectory.sampler_log_probs or []) + (log_probs or [0.0] * len(tokens))


@dataclass
class Episodes:
    """One rank's, in one rollout."""

    tasks: list[Task]
    prompts: list[list[int]]
    seeds: list[int]
    encoder: PromptEncoder
    decode_completion: CompletionDecoder
    runner: ToolRunner
    stop_ids: Collection[int]

    def __post_init__(self) -> None:
        self.config = self.encoder.config
        self.all = [Episode(task, Trajectory(ids, [], [])) for task, ids in zip(self.tasks, self.prompts, strict=True)]

    @property
    def is_waiting(self) -> bool:
        return not self.runner.is_idle

    def history(self, episode: int) -> list[int]:
        return self.prompts[episode] + self.all[episode].trajectory.completion_ids

    def room(self, episode: int) -> int:
        return self.config.max_completion_length - len(self.all[episode].trajectory.completion_ids)

    def end_turn(self, episode: int, tokens: list[int], log_probs: list[float] | None = None) -> None:
        each, (text,) = self.all[episode], self.encoder.decode([tokens])
        chat = each.task.row["prompt"] + each.messages
        (message,), each.latest_turn = self.decode_completion(
            chat, self.history(episode), tokens, text, each.task.schemas
        )
        each.append(tokens, True, log_probs)
        each.messages.append(message)
        if (calls := message.get("tool_calls")) and each.iterations != self.config.max_tool_calling_iterations:
            each.iterations, each.calls = each.iterations + 1, each.calls + len(calls)
            self.runner.submit(Turn(episode, each.task.tools, calls))

    def answered(self, patience: float) -> dict[int, list[int]]:
        """As in TRL, answers that do not fit are left out, and the episode ends on the turn that asked for them."""
        going_on, positions = dict[int, list[int]](), self.encoder.facts.trained_positions
        for turn in self.runner.take_finished(patience):
            each, tokens = self.all[turn.episode], self.answer_tokens(turn.messages)
            each.failures += turn.failures
            is_past_the_model = positions and len(self.history(turn.episode)) + len(tokens) >= positions
            if len(tokens) <= self.room(turn.episode) and not is_past_the_model:
                each.append(tokens, False, None)
                each.messages += turn.messages
                going_on |= {turn.episode: tokens} if self.room(turn.episode) else {}
        return going_on

    def answer_tokens(self, messages: list[Message]) -> list[int]:
        """The template is asked about a made-up call, so that it never sees what was sampled."""
        tokenizer, options = self.encoder.tokenizer, self.encoder.template.options or {}
        calls = [{"type": "function", "function": {"name": messages[0]["name"], "arguments": {}}}]
        calling: list[Any] = [
            {"role": "user", "content": "?"},
            {"role": "assistant", "content": "", "tool_calls": calls},
        ]

        def ids_of(chat: list[Any], opens_reply: bool) -> list[int]:
            ending = {"add_generation_prompt": opens_reply, "continue_final_message": False}
            return tokenizer.apply_chat_template(chat, return_dict=False, **options | ending)

        call_ids, all_ids = ids_of(calling, False), ids_of(calling + messages, True)
        # A turn ends on its stop token, before any whitespace that the template writes after that.
        end = next(n for n in range(len(call_ids), 0, -1) if tokenizer.decode(call_ids[n - 1]).strip())
        if all_ids[:end] != call_ids[:end]:
            raise ValueError("The chat template rewrites a turn once a tool has answered. It must only append.")
        tokens = all_ids[end + (all_ids[end] in self.stop_ids) :]  # GLM's opens the answer with a stop token.
        self.encoder.check_vocabulary(tokens, f"The answer of the tool {messages[0]['name']!r}")
        return tokens

    def run(self, sample: SampleTurns, on_idle: Callable[[], object] = lambda: None) -> None:
        """A turn at a time, for a sampler that is given each episode's history again."""
        ready = list(range(len(self.all)))
        while ready or self.is_waiting:
            if ready:
                turns = sample(
                    list(map(self.history, ready)), list(map(self.seed_of, ready)), list(map(self.room, ready))
                )
                for episode, turn in zip(ready, turns, strict=True):
                    self.end_turn(episode, turn.completion_ids, turn.sampler_log_probs)
            else:
                on_idle()
            ready = list(self.answered(PATIENCE))

    def seed_of(self, episode: int) -> int:
        turn = self.all[episode].iterations
        return completion_seed(self.seeds[episode], turn, 0, 0) if turn else self.seeds[episode]

    def for_rewards(self) -> list[tuple[list[Message], AssistantTurn]]:
        return [(each.messages, each.latest_turn) for each in self.all]
