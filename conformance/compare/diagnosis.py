"""Finding what would explain a failure, by having the oracle make the run in other ways."""

from collections.abc import Iterator

from scenarios.kinds import Parity

from ..api.declaration import Declaration
from ..api.job import Unsupported
from ..api.results import Finding, ScenarioError
from ..fixtures.observation import Observation
from ..oracle.run import by_oracle
from .controls import by_control
from .conventions import MATCH, Search
from .stages import Comparison, flattened, update_error

WRONG_STEP = (
    "The gradient is right, but the weights did not move as AdamW's formula says for the reported moments. "
    "Look at the learning rate and its schedule, the bias correction, beta2, epsilon and the weight decay."
)
UNTIED = (
    "The head is no longer tied to the embeddings. `model.to` does that on a device that is not built into PyTorch, "
    "such as xla or neuron: call `model.tie_weights()` after it."
)


def diagnose(
    failure: Finding,
    scenario: Parity,
    declaration: Declaration,
    comparison: Comparison,
    found: Observation,
    is_known: bool = False,
) -> None:
    """A failure that `is_known` is no convention, and the search for one is slow."""
    if comparison.precision != "fp32":  # bf16 is too coarse to tell causes apart.
        return
    causes = [failure.cause]
    if found.steps and any(name.endswith("lm_head.weight") for name in found.steps[0].weights.keys() - found.start):
        causes = [UNTIED]
    elif not is_known and (proposal := Search(failure, scenario, declaration, comparison, found).proposal()):
        failure.details |= {"convention": proposal.entries, "effects": proposal.effects}
        causes.append(f"If that is on purpose, declare it: this passes with conformance = {proposal.entries!r}.")
    elif failure.stage == "update" and is_only_the_step_wrong(found, comparison.exact):
        causes.append(WRONG_STEP)
    elif update_error(found, comparison.exact) > MATCH:
        causes += list(matching_faults(failure, scenario, declaration, found))[:1]
    failure.cause = " ".join(filter(None, causes))


def matching_faults(failure: Finding, scenario: Parity, declaration: Declaration, found: Observation) -> Iterator[str]:
    run = scenario.same_as or scenario.run
    suspects = {
        f"The update is that of the run with {name}.": lambda each=control: by_control(each, run, declaration, found)
        for name, control in scenario.controls.items()
    }
    if failure.stage == "log-probs" or not found.steps[0].samples:
        for shift, position in {1: "its position", -1: "two positions before it"}.items():
            cause = f"A shift by one token: each is scored by the logits at {position}, and not at the one before it."
            suspects[cause] = lambda each=shift: by_oracle(run, declaration, found, logit_shift=each)
    for cause, make_run in suspects.items():
        try:
            if update_error(found, make_run()) < MATCH:
                yield cause
        except (ScenarioError, Unsupported):
            continue
    if (after := scenario.run.interrupted_after) and failure.message.startswith(f"Step {after + 1}:"):
        yield "The steps before the save are right, so the checkpoint leaves out some of the run's state."


def is_only_the_step_wrong(found: Observation, exact: Observation) -> bool:
    """Whether the gradients that are read from Adam's moments are right."""
    if not found.by_adam:
        return False
    given, right = (
        flattened(step.by_sgd for steps in each.by_adam.values() for step in steps) for each in (found, exact)
    )
    return given.shape == right.shape and bool((given - right).norm() < MATCH / 100 * right.norm())
