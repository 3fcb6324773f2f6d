"""Making the rollout generator for a dataset. Training and each evaluation set have one, on the same parts."""

from dataclasses import dataclass
from typing import Any

from grpo_runtime.rewards.functions import RewardFunctions

from ..model.policy import Policy
from ..options import NeuronOptions
from ..rollout.generate import RolloutFunc, RolloutGenerator
from ..rollout.prompts import PromptEncoder, find_stop_ids
from ..rollout.vllm import OverlappingSampler
from ..sampling.cache_sizes import cache_bytes_in, copy_bytes_in, prompt_runs
from ..sampling.decode import Decoder
from ..sampling.scheduler import LocalSampler
from ..sampling.slots import SlotPrograms
from ..sampling.turns import EpisodeSampler, TurnPrograms
from ..types import ModelFacts, Sampler
from .survey import Survey


def stop_ids_for(data: Survey, model: Any, encoder: PromptEncoder) -> frozenset[int]:
    asked = (encoder.config.generation_kwargs or {}).get("stop_token_ids") or ()
    return find_stop_ids(model, encoder.tokenizer, chat=data.has_chats) | set(asked)


@dataclass
class GeneratorFactory:
    config: NeuronOptions
    policy: Policy
    facts: ModelFacts
    encoder: PromptEncoder
    rewards: RewardFunctions
    # With none of these, the policy is sampled on its device.
    sampler: Sampler | None
    rollout_func: RolloutFunc | None
    server: OverlappingSampler | None

    def __post_init__(self) -> None:
        self.placement = self.policy.placement
        free = self.free_while_sampling()
        # One for all, so that they share its graphs
        self.decoder = Decoder(
            self.policy, self.config.capture_graphs, copy_bytes_in(free, self.config.max_cache_bytes)
        )
        self.slot_programs, self.turn_programs = SlotPrograms(self.decoder), TurnPrograms(self.decoder)
        if self.encoder.environments and self.placement.ranks.tp_size > 1 and not self.server:
            raise ValueError(
                "Under tensor parallelism, each rank of a group would run every tool and environment. Sample from "
                "vLLM, or shard with fsdp alone."
            )
        # The least of any rank's, since those of a tensor-parallel group must sample the same waves
        self.cache_bytes = min(self.placement.ranks.all_gather(cache_bytes_in(free)))

    def free_while_sampling(self) -> int | None:
        placement, topology = self.placement, self.placement.topology
        if (free := placement.backend.free_bytes()) is None:
            return None
        # Not yet allocated: the gradient, Adam's two moments, and what FSDP all-gathers
        held = sum(placement.to_local(weight).nbytes for weight in self.policy.model.parameters())
        gathered = held * topology.data_size if topology.fsdp else 0
        return free - 3 * sum(shard.nbytes for shard in placement.shards()) - gathered

    def __call__(self, data: Survey, prompts: int, group_size: int) -> RolloutGenerator:
        stop_ids, ranks = stop_ids_for(data, self.policy.model, self.encoder), self.placement.ranks
        runs = prompt_runs(prompts * group_size, group_size, ranks.dp_size)
        strings = self.encoder.stop_strings
        local = LocalSampler(
            self.slot_programs, ranks, self.facts, self.config, stop_ids, *runs, self.cache_bytes, strings
        )
        # The device tells the end of a turn by its stop token alone.
        keeps_cache = (
            self.encoder.has_tools and self.facts.packed and not (self.sampler or self.server or strings.strings)
        )
        return RolloutGenerator(
            self.config,
            self.encoder,
            self.rewards,
            self.placement,
            stop_ids,
            group_size,
            self.sampler or local,
            self.rollout_func,
            self.server,
            EpisodeSampler(local, self.turn_programs) if keeps_cache else None,
        )
