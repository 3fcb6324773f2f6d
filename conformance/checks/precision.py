"""A scenario in the precision that the check asks for."""

from dataclasses import replace

from scenarios.kinds import Distribution, Graphs, Parity, Refusal, Scenario, Sync

from ..api.declaration import Declaration
from ..api.results import TooCoarse
from ..api.settings import Settings

ONLY_IN_FP32 = {
    Distribution: "Sampling is not checked in bf16, where rounding moves the edge of top-k, top-p and min-p.",
    Sync: "Weight sync is not checked in bf16, where a server's log-probs cannot be held to the policy's.",
    Refusal: "A faulty server is not checked in bf16, where a trainer may take stale weights for rounding.",
}


def in_precision(scenario: Scenario, declaration: Declaration) -> Scenario:
    if scenario.run.options["bf16"] or not (Settings.current().bf16 or declaration.precision == "bf16"):
        return scenario
    for kind, reason in ONLY_IN_FP32.items():
        if isinstance(scenario, kind):
            raise TooCoarse(reason)
    # A control needs no change, as the oracle runs it in fp64.
    if isinstance(scenario, Parity) and scenario.same_as:
        scenario = replace(scenario, same_as=scenario.same_as.but(bf16=True))
    if isinstance(scenario, Graphs) and scenario.contrast:
        scenario = replace(scenario, contrast=scenario.contrast.but(bf16=True))
    return replace(scenario, run=scenario.run.but(bf16=True))
