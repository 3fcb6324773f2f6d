"""The graphs of a run, at its real shapes, from a model's config alone. No weight is read, and nothing is compiled."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from transformers import TrainerState

from ..backends.shapes_only import ShapesOnlyBackend
from ..options import NeuronOptions
from ..parallel import open_placement
from ..parallel.process_group import Ranks
from ..param_names import unwrapped_name
from ..sampling.cache_sizes import prompt_runs
from ..sampling.decode import Decoder
from ..sampling.scheduler import LocalSampler
from ..sampling.slots import SlotPrograms
from ..topology import Topology, topology_of
from ..trainer.build import build_run, build_updater, place_policy
from ..trainer.warmup import Warmup
from .memory import assumed_facts

STEPS_OF_A_LONG_RUN = 1000  # For a run that goes by epochs. A short one has fewer graphs.


class SimulatedRanks(Ranks):
    """Rank 0, and others that are taken to do as it does."""

    def __init__(self, topology: Topology) -> None:
        super().__init__(Topology())
        self.topology, self.world_size, self.tp_size = topology, topology.processes, topology.tensor_size
        self.dp_size = topology.data_size

    def all_gather(self, value: Any, call: str = "") -> list[Any]:
        return [value] * self.world_size


def graphs_of(model: Any, config: NeuronOptions, prompt_length: int, bf16: bool) -> list[tuple[str, str, bytes]]:
    """`model` is on the meta device. Gives each program's name and HLO, for one device in the replica style."""
    topology, backend = topology_of(config), ShapesOnlyBackend()
    ranks = SimulatedRanks(replace(topology, processes=topology.processes * topology.spmd_devices, spmd_devices=1))
    facts, placement = assumed_facts(model, bf16), open_placement(ranks, backend, partial(unwrapped_name, model))
    policy, reference_weights = place_policy(
        model.eval(), {}, facts, torch.bfloat16 if bf16 else None, placement, config
    )
    updater = build_updater(policy, facts, config, on_cpu=False)
    steps = config.max_steps if config.max_steps > 0 else STEPS_OF_A_LONG_RUN
    run = build_run(TrainerState(max_steps=steps), policy, reference_weights, config)
    runs = prompt_runs(config.generation_batch_size, config.num_generations, ranks.dp_size)
    sampler = LocalSampler(SlotPrograms(Decoder(policy)), ranks, facts, config, (), *runs)
    Warmup(updater, run, sampler, config.num_generations).compile_training([prompt_length])
    return backend.graphs
