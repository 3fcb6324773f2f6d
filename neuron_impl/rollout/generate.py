"""From prompts to scored completions, on the host."""

from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any
from zlib import crc32

from torch import Tensor

from grpo_runtime.rewards.functions import RewardFunctions, concat_rewards

from ..algorithm.advantages import Rewards, advantages_of
from ..algorithm.metrics import length_metrics, reward_metrics
from ..parallel.layout import Placement
from ..sampling.scheduler import Sampler, completion_seed
from .prompts import PromptEncoder

ROLLOUT_KEYS = ("prompt_ids", "completion_ids", "logprobs")


@dataclass
class Sample:
    prompt_ids: list[int]
    completion_ids: list[int]
    counted: list[bool]  # Which tokens of the completion are trained on
    advantage: float = 0.0
    token_weight: float = 0.0
    chosen: list[bool] | None = None  # Which tokens have a high enough entropy, if any are left out
    bonus_weight: float = 0.0
    temperature: float = 1.0  # That it was sampled at, and so is scored at, whatever a callback sets later
    sampler_log_probs: list[float] | None = None

    @property
    def in_bonus(self) -> list[bool]:
        return [all(flags) for flags in zip(self.counted, self.chosen or self.counted, strict=True)]


@dataclass
class Rollout:
    samples: list[Sample]
    rewards: Rewards
    tokens: int  # Of the prompts, and of the completions but for a tool's
    metrics: dict[str, float]
    trained_metrics: dict[str, float] = field(default_factory=dict)  # Those that are known once it is packed

    def set_advantages(self, config: Any, kl_B: Tensor | None) -> None:
        for sample, advantage in zip(self.samples, advantages_of(self.rewards, config, kl_B).tolist(), strict=True):
            sample.advantage = advantage
        if kl_B is not None:
            self.trained_metrics["kl"] = kl_B.sum().item() / max(sum(sum(sample.counted) for sample in self.samples), 1)


@dataclass
class RolloutMaker:
    config: Any
    encoder: PromptEncoder
    rewards: RewardFunctions
    stop_ids: Collection[int]
    group_size: int
    sampler: Sampler
    rollout_func: Callable[[list[Any]], Any] | None
    placement: Placement
    server: Any = None  # A vLLM server, which takes the place of the sampler
    upcoming: Callable[[int], list[dict[str, Any]] | None] = lambda number: None  # The rows to sample ahead for

    def __call__(self, prompt_rows: list[dict[str, Any]], number: int, trainer_state: Any) -> Rollout:
        """Each rank samples and rewards its share, and then all know the whole rollout."""
        config, ranks = self.config, self.placement.ranks
        if len(set(ranks.all_gather(crc32(ascii([row["prompt"] for row in prompt_rows]).encode())))) > 1:
            raise ValueError("The ranks have different prompts. Build the same dataset on each, and seed any shuffle.")
        rows = ranks.own([row for row in prompt_rows for _ in range(self.group_size)])
        encoded, cut = (
            ([], 0) if self.rollout_func else self.encoder([row["prompt"] for row in prompt_rows], "a rollout")
        )
        served = self.served(encoded, number, trainer_state.global_step) if self.server else None

        def own_share() -> tuple[list[Sample], list[dict[str, Any]]]:
            if rows and self.rollout_func:
                return self.delegated(self.rollout_func([deepcopy(row["prompt"]) for row in rows]), rows)
            return self.sampled(encoded, number, served) if rows else [], rows

        def work() -> tuple[list[Sample], Any]:
            gathered = nullcontext() if self.server else self.placement.gathered()
            with gathered, ranks.seeded(completion_seed(config.seed, number, ranks.share, 1 << 32)):
                own, own_rows = own_share()
            if not own or not ranks.leads_share:
                return own, None
            ids = [sample.completion_ids for sample in own]
            texts = self.encoder.tokenizer.batch_decode(ids, skip_special_tokens=True)
            return own, self.rewards(own_rows, texts, ids, trainer_state)

        results = ranks.each(work)
        if any(own != results[rank - rank % ranks.per_share][0] for rank, (own, _) in enumerate(results)):
            raise ValueError(
                "The ranks of a tensor-parallel group sampled different tokens. Seed the sampler alike on each."
            )
        shares = [result for result in results if result[1]]
        samples = [sample for own, _ in shares for sample in own]
        rewards_BF, logged = concat_rewards([scores for _, scores in shares])
        logged |= self.server.metrics if self.server else {}
        if config.max_prompt_length:
            logged |= {"prompts/truncated": cut, "prompts/truncated_ratio": cut / len(prompt_rows)}
        finished = [sample.completion_ids[-1] in self.stop_ids for sample in samples]
        rewards = Rewards(rewards_BF.unflatten(0, (-1, self.group_size)), self.rewards.weights_F)
        lengths = [sum(sample.counted) for sample in samples]
        metrics = length_metrics(lengths, finished) | reward_metrics(self.rewards.names, rewards) | logged

        for sample, done in zip(samples, finished, strict=True):
            sample.temperature = config.temperature
            if config.mask_truncated_completions and not done:
                sample.counted = [False] * len(sample.counted)
        return Rollout(samples, rewards, sum(lengths) + sum(len(sample.prompt_ids) for sample in samples), metrics)

    def request(self, encoded: list[list[int]], number: int) -> tuple[list[list[int]], list[int]]:
        """The prompt and the seed of each completion."""
        keys = [(prompt, sample) for prompt in range(len(encoded)) for sample in range(self.group_size)]
        seeds = [completion_seed(self.config.seed, number, *key) for key in keys]
        return [encoded[prompt] for prompt, _ in keys], seeds

    def served(self, encoded: list[list[int]], number: int, step: int) -> list[list[int]]:
        self.server.sync(step)
        self.server.stop_ids = self.stop_ids  # An evaluation set may be of chats, and the training set not.
        completions = self.server(*self.request(encoded, number))
        if rows := self.upcoming(number + 1):
            following, _ = self.encoder([row["prompt"] for row in rows], "a rollout")
            self.server.sample_ahead(*self.request(following, number + 1), step)
        return self.placement.ranks.own(completions)

    def sampled(self, encoded: list[list[int]], number: int, served: list[list[int]] | None) -> list[Sample]:
        prompts, seeds = (self.placement.ranks.own(each) for each in self.request(encoded, number))
        raw = served or self.sampler(list(map(list, prompts)), seeds)
        samples = []
        for prompt, tokens in zip(prompts, self.token_lists(raw, len(prompts), "The sampler's result"), strict=True):
            stops = [place + 1 for place, token in enumerate(tokens) if token in self.stop_ids]
            kept = tokens[: min([*stops, self.config.max_completion_length])]
            self.encoder.check_vocabulary(kept, "A completion from the sampler")
            samples.append(Sample(prompt, kept, [True] * len(kept)))
        if any(hasattr(tokens, "log_probs") for tokens in raw):
            for sample, tokens in zip(samples, raw, strict=True):
                if len(log_probs := getattr(tokens, "log_probs", ())) != len(tokens):
                    raise ValueError("A sampler that gives log-probs must give one for each token of each completion.")
                sample.sampler_log_probs = list(map(float, log_probs[: len(sample.counted)]))
        return samples

    def delegated(self, result: Any, rows: list[dict[str, Any]]) -> tuple[list[Sample], list[dict[str, Any]]]:
        """Take the tokens of a `rollout_func` as they are. Its other fields reach the rewards as columns."""
        missing = [key for key in ROLLOUT_KEYS if not isinstance(result, Mapping) or key not in result]
        if missing:
            raise ValueError(f"rollout_func must return a dict that has {', '.join(missing)}.")
        prompts, completions = (
            self.token_lists(result[key], len(rows), f"rollout_func's {key}") for key in ROLLOUT_KEYS[:2]
        )
        masks = result.get("env_mask")
        masks = [[1] * len(tokens) for tokens in completions] if masks is None else masks
        if list(map(len, masks)) != list(map(len, completions)):
            raise ValueError("rollout_func's env_mask must have one entry for each completion token.")
        samples = []
        for prompt, tokens, mask in zip(prompts, completions, masks, strict=True):
            self.encoder.check_fits(prompt, len(tokens), "A prompt from rollout_func")
            self.encoder.check_vocabulary(tokens, "A completion from rollout_func")
            samples.append(Sample(prompt, tokens, list(map(bool, mask))))

        for name, values in result.items():
            if name not in (*ROLLOUT_KEYS, "env_mask"):
                values = values if isinstance(values, list) else [values] * len(rows)
                if len(values) != len(rows):
                    raise ValueError(f"rollout_func's {name} has {len(values)} entries for {len(rows)} completions.")
                rows = [row | {name: value} for row, value in zip(rows, values, strict=True)]
        return samples, rows

    def token_lists(self, found: Any, count: int, what: str) -> list[list[int]]:
        expected = f"{what} must be {count} non-empty lists of token ids, one for each prompt given"
        try:
            lists = [[int(token) for token in tokens] for tokens in found]
        except (TypeError, ValueError) as error:
            raise ValueError(f"{expected}, but is {found!r:.80}.") from error
        if len(lists) != count or not all(lists):
            raise ValueError(f"{expected}, but has {len(lists)}, of which {lists.count([])} are empty.")
        return lists
