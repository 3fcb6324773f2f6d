"""The catalogue: what is run, and what must hold."""

from importlib import import_module

from .kinds import Scenario

TOPICS = (
    *("objective", "rewards", "logprobs", "masks", "invariance", "metrics", "resume", "sampling"),
    *("text", "episodes", "models", "data", "evaluation", "defaults"),
    *("truncation", "offload", "sharding", "sync", "graphs", "trainium"),
)

ALL: list[Scenario] = [each for topic in TOPICS for each in import_module(f".topics.{topic}", __name__).SCENARIOS]
CATALOGUE = {each.id: each for each in ALL}
