"""The catalogue: what is run, and what must hold."""

from . import (
    advantages,
    correction,
    graphs,
    invariance,
    logprobs,
    masks,
    metrics,
    objective,
    offload,
    resume,
    rloo,
    sampling,
    sharding,
    sync,
    trainium,
    truncation,
    updates,
)
from .kinds import Scenario

TOPICS = (
    *("objective", "rewards", "logprobs", "masks", "invariance", "metrics", "resume", "sampling"),
    *("truncation", "offload", "sharding", "sync", "graphs", "trainium"),
)
MODULES = (
    *(objective, updates, advantages, logprobs, masks, invariance, metrics, rloo, resume, sampling),
    *(truncation, offload, sharding, sync, correction, graphs, trainium),
)

ALL: list[Scenario] = [scenario for module in MODULES for scenario in module.SCENARIOS]
CATALOGUE = {each.id: each for each in sorted(ALL, key=lambda each: TOPICS.index(each.id.partition("/")[0]))}
