"""Episodes in `GRPOTrainer`: the plain loop of `reference.episodes`, given real tools, environments and a sampler."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from grpo_runtime.episodes.environments import Environments
from grpo_runtime.episodes.tools import Turn
from grpo_runtime.rewards.turns import AssistantTurn

from ..episodes import Episode, EpisodeLoop, Message
from ..logprobs import Tokens
from ..prompts import Row, encode_prompt, truncated
from ..sampling import sample_seed

SampleTurns = Callable[[Tokens, list[int], list[int]], Tokens]  # From tokens, seeds, and the most tokens to add to each
POLL_SECONDS = 0.1


@dataclass
class ToolEpisode(Episode):
    latest_turn: AssistantTurn | None = None
    calls: int = 0
    failures: int = 0


@dataclass
class EpisodeRun:
    """One rank's, in one rollout. All its episodes take each turn together, and their tools run side by side."""

    trainer: Any  # A GRPOTrainer
    environments: Environments
    sample_turns: SampleTurns
    seeds: list[int]
    episodes: list[ToolEpisode] = field(default_factory=list)

    def __call__(self, rows: list[Row]) -> list[ToolEpisode]:
        trainer, args = self.trainer, self.trainer.args
        self.tasks, self.runner = self.environments.begin(rows), self.environments.runner(trainer.rewards.loop)
        for index, task in enumerate(self.tasks):
            trainer.template.warn_of(task.row["prompt"], "A row of train_dataset")
            options = (trainer.template.options or {}) | ({"tools": task.schemas} if task.schemas else {})
            ids = encode_prompt(trainer.processing_class, task.row["prompt"], options)
            ids = truncated(ids, args.max_prompt_length or len(ids), set(args.protected_tokens or []), index)
            self.episodes.append(ToolEpisode(task.row, ids, [], []))
        EpisodeLoop(
            *(self.sample, self.parse, self.call_tools),
            *(trainer.processing_class, trainer.template.options or {}, trainer.stop_ids),
            max_length=args.max_completion_length,
            max_positions=getattr(trainer.model.config.get_text_config(), "max_position_embeddings", None),
            max_iterations=args.max_tool_calling_iterations if self.environments.has_tools else 0,
        ).run(list(self.episodes))
        return self.episodes

    def sample(self, indices: list[int], histories: Tokens, turn: int) -> Tokens:
        seeds = [sample_seed(self.seeds[index], turn, 0, 0) if turn else self.seeds[index] for index in indices]
        most = self.trainer.args.max_completion_length
        return self.sample_turns(histories, seeds, [most - len(self.episodes[n].completion_ids) for n in indices])

    def parse(self, index: int, history: list[int], tokens: list[int]) -> Message:
        episode, prompt = self.episodes[index], self.episodes[index].row["prompt"]
        text = self.trainer.processing_class.decode(tokens, skip_special_tokens=True)
        so_far = prompt + episode.messages if episode.messages else prompt
        completion: Any
        completion, episode.latest_turn = self.trainer.decode_completion(
            so_far, history, tokens, text, self.tasks[index].schemas
        )
        return {"role": "assistant", "content": text} if isinstance(completion, str) else completion[0]

    def call_tools(self, calls: dict[int, list[Message]]) -> dict[int, list[Message]]:
        for index, of_episode in calls.items():
            self.runner.submit(Turn(index, self.tasks[index].tools, of_episode))
        answers = {}
        while not self.runner.is_idle:
            for turn in self.runner.take_finished(POLL_SECONDS):
                episode, answers[turn.episode] = self.episodes[turn.episode], turn.messages
                episode.calls, episode.failures = episode.calls + len(turn.calls), episode.failures + turn.failures
        return answers
