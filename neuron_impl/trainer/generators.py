"""Making the rollout generator for a dataset. Training and each evaluation set have one, on the same parts."""

from dataclasses import dataclass
from typing import Any

from grpo_runtime.data import known_prompts
from grpo_runtime.rewards.functions import RewardFunctions

from ..model.policy import Policy
from ..options import NeuronOptions
from ..rollout.generate import RolloutFunc, RolloutGenerator
from ..rollout.prompts import PromptEncoder, find_stop_ids
from ..rollout.vllm import OverlappingSampler
from ..sampling.decode import Decoder
from ..sampling.scheduler import LocalSampler, cache_bytes_in, prompt_runs
from ..types import ModelFacts, Sampler


def stop_ids_for(dataset: Any, model: Any, encoder: PromptEncoder) -> frozenset[int]:
    return find_stop_ids(model, encoder.tokenizer, chat=encoder.template.applies_to(known_prompts(dataset)))


@dataclass
class GeneratorFactory:
    config: NeuronOptions
    policy: Policy
    facts: ModelFacts
    encoder: PromptEncoder
    rewards: RewardFunctions
    # At most one of these is given. With none, the policy is sampled on its device.
    sampler: Sampler | None
    rollout_func: RolloutFunc | None
    server: OverlappingSampler | None

    def __post_init__(self) -> None:
        self.placement = self.policy.placement
        self.decoder = Decoder(self.policy)  # One for all, so that they share its graphs
        # The least of any rank's, since those of a tensor-parallel group must sample the same waves
        self.cache_bytes = min(self.placement.ranks.all_gather(cache_bytes_in(self.free_while_sampling())))

    def free_while_sampling(self) -> int | None:
        placement, topology = self.placement, self.placement.topology
        if (free := placement.backend.free_bytes()) is None:
            return None
        # Not yet allocated: the gradient, Adam's two moments, and what FSDP all-gathers
        held = sum(placement.to_local(weight).nbytes for weight in self.policy.model.parameters())
        gathered = held * topology.data_size if topology.fsdp else 0
        return free - 3 * sum(shard.nbytes for shard in placement.shards()) - gathered

    def __call__(self, dataset: Any, prompts: int, group_size: int) -> RolloutGenerator:
        stop_ids, ranks = stop_ids_for(dataset, self.policy.model, self.encoder), self.placement.ranks
        runs = prompt_runs(prompts * group_size, group_size, ranks.dp_size)
        sampler = self.sampler or LocalSampler(
            self.decoder, ranks, self.facts, self.config, stop_ids, *runs, self.cache_bytes
        )
        return RolloutGenerator(
            self.config,
            self.encoder,
            self.rewards,
            self.placement,
            stop_ids,
            group_size,
            sampler,
            self.rollout_func,
            self.server,
        )
