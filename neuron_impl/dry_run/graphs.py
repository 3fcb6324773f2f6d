"""The graphs of a run, at its real shapes, from a model's config alone. No weight is read, and nothing is compiled."""

from dataclasses import replace
from functools import partial
from typing import Any

from transformers import TrainerState

from ..algorithm.entropy import EntropyControl
from ..backends.shapes_only import ShapesOnlyBackend
from ..model.policy import Policy
from ..packing.planner import RowPlanner
from ..parallel import open_placement
from ..parallel.process_group import Ranks
from ..param_names import own_name
from ..sampling.decode import Decoder
from ..sampling.scheduler import LocalSampler, share_runs
from ..topology import Topology, topology_of
from ..trainer.warmup import Rehearsal
from ..training.optimizer import StaticOptimizer
from ..training.programs import Learner
from ..training.state import RunState
from ..training.step import Updater
from ..training.zero1 import Zero1Optimizer
from .memory import assumed_facts


class FirstOfMany(Ranks):
    """The first rank, of others that are taken to do as it does."""

    def __init__(self, topology: Topology) -> None:
        super().__init__(Topology())
        self.topology, self.count, self.per_share = topology, topology.processes, topology.tensor_size
        self.shares = topology.data_size

    def all_gather(self, value: Any, call: str = "") -> list[Any]:
        return [value] * self.count


def graphs_of(model: Any, config: Any, prompt_length: int, bf16: bool) -> list[tuple[str, str, bytes]]:
    """`model` is on the meta device. Gives each program's name and HLO, for one device in the replica style."""
    topology, backend = topology_of(config), ShapesOnlyBackend()
    ranks = FirstOfMany(replace(topology, processes=topology.processes * topology.spmd_devices, spmd_devices=1))
    facts, placement = assumed_facts(model, bf16), open_placement(ranks, backend, partial(own_name, model))
    policy = Policy(model.eval(), backend, True, bf16, config.logit_chunk_tokens, placement)
    reference_weights = placement.place(model, {}, keep_copy=config.beta > 0)
    updater = Updater(config, Learner(policy, config), RowPlanner.for_run(config, facts))
    optimizer = (Zero1Optimizer if topology.zero1 else StaticOptimizer)(placement, config)
    run = RunState(TrainerState(), optimizer, None, reference_weights, EntropyControl(config.entropy_coef))
    runs = share_runs(config.generation_batch_size, config.num_generations, ranks.shares)
    sampler = LocalSampler(Decoder(policy), facts, config, (), *runs)
    Rehearsal(updater, run, sampler, config.num_generations).walk_training([prompt_length])
    return backend.graphs
