"""The graphs of a run, at its real shapes, from a model's config alone. No weight is read, and nothing is compiled."""

from dataclasses import replace
from functools import partial
from typing import Any

from transformers import TrainerState

from .backends.shapes_only import ShapesOnlyBackend
from .decoding import Decoder
from .entropy import EntropyControl
from .learner import Learner
from .names import own_name
from .optimizer import StaticOptimizer
from .planner import RowPlanner
from .policy import Policy
from .rehearsal import Rehearsal
from .sampler import LocalSampler, share_runs
from .sharding import open_placement
from .sharding.estimate import assumed_facts
from .sharding.ranks import Ranks
from .sharding.zero1 import Zero1Optimizer
from .state import RunState
from .topology import Topology, topology_of
from .updates import Updater


class FirstOfMany(Ranks):
    """The first rank, of others that are taken to do as it does."""

    def __init__(self, topology: Topology) -> None:
        super().__init__(Topology())
        self.topology, self.count, self.per_share = topology, topology.processes, topology.tensor_size
        self.shares = topology.data_size

    def from_all(self, value: Any, call: str = "") -> list[Any]:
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
