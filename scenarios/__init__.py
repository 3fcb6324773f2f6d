"""The catalogue: what is run, and what must hold."""

from . import advantages, graphs, invariance, logprobs, masks, metrics, objective, sampling
from .kinds import Scenario

CATALOGUE: dict[str, Scenario] = {
    scenario.id: scenario
    for scenario in (
        *objective.SCENARIOS,
        *advantages.SCENARIOS,
        *logprobs.SCENARIOS,
        *masks.SCENARIOS,
        *invariance.SCENARIOS,
        *metrics.SCENARIOS,
        *sampling.SCENARIOS,
        *graphs.SCENARIOS,
    )
}
