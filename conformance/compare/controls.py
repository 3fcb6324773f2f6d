"""Checking the scenario itself: a pass counts only if a wrong update would have failed."""

from dataclasses import replace

from torch import Tensor

from scenarios import CATALOGUE
from scenarios.kinds import Parity, Run

from ..api.declaration import Declaration
from ..api.job import Unsupported
from ..api.results import ScenarioError, TooCoarse
from ..api.settings import Settings
from ..fixtures.observation import Observation
from ..oracle.run import by_oracle
from .stages import Comparison

# The widest bound on an update, as a fraction of it, that still checks anything.
WIDEST_BOUNDS = {"fp32": 1e-3, "tf32": 0.1, "bf16": 0.5}
# How many times over its bound a control must be.
CONTROL_MARGINS = {"fp32": 100, "tf32": 2, "bf16": 2}
THRESHOLD_MARGIN = 1e-4
WITH_THRESHOLDS = ("top_entropy_quantile", "use_adaptive_entropy", "steps_per_generation")


def check_sound(scenario: Parity, declaration: Declaration, comparison: Comparison, found: Observation) -> str:
    """Gives a note on what the pass does not show."""
    exact, precision = comparison.exact, comparison.precision
    run = scenario.same_as or scenario.run
    # A variant may ignore what a scenario varies, which is the fault of neither.
    refusal: type[Exception] = ScenarioError if declaration.is_plain else Unsupported
    preface = "" if declaration.is_plain else "Agrees, but as declared it shows nothing. "
    # Nor is it a fault if bf16 is too coarse for a scenario that was not written for it.
    if is_adapted := precision == "tf32" or (precision == "bf16" and CATALOGUE.get(scenario.id) is not scenario):
        refusal, preface = TooCoarse, f"Agrees, but in {precision} it shows nothing. "
    updates = [finding for finding in comparison.findings(exact) if finding.stage == "update" and not finding.details]
    widest = max((finding.bound or 0 for finding in updates), default=None)
    if widest is None:
        raise refusal(f"{preface}The run moves no weight, so it would accept no update at all.")
    if not widest <= WIDEST_BOUNDS[precision]:
        raise refusal(f"{preface}A bound is {widest:.2g} of its update, which is too wide for {precision}.")

    is_proved = is_proved_by_the_tests(scenario, declaration) and not (
        is_adapted or Settings.current().proves_soundness
    )
    # What another model does is up to the installed transformers, so such a control is run every time.
    controls = {name: each for name, each in scenario.controls.items() if not is_proved or each.model != run.model}
    made = ((name, by_control(control, run, declaration, found)) for name, control in controls.items())
    margin = CONTROL_MARGINS[precision]
    unreached = [repr(name) for name, each in made if comparison.excess(each.update, len(each.steps)) < margin]
    if unreached and (declaration.is_plain or is_adapted or len(unreached) == len(scenario.controls)):
        raise refusal(
            f"{preface}The update is much the same with {' or '.join(unreached)}, so the case was not reached."
        )

    has_thresholds = run.options["num_iterations"] > 1 or any(map(run.options.get, WITH_THRESHOLDS))
    # In bf16 the bounds allow for such values.
    needs_nudge = declaration.is_plain and precision == "fp32" and has_thresholds and not is_proved
    if needs_nudge and is_near_threshold(run, declaration, comparison, found):
        raise ScenarioError("A value lies so near a threshold that rounding could put it on either side.")
    return f"With what the subject declares, {' or '.join(unreached)} would pass too." if unreached else ""


def is_proved_by_the_tests(scenario: Parity, declaration: Declaration) -> bool:
    """tests/catalogue/test_judging.py runs the controls and the nudges of each scenario of the catalogue.

    That holds for any subject that has agreed with the same oracle run. A declaration changes that run, and so do a
    subject's shuffle, its rounding in bf16, and the completions that a server gave it.
    """
    options = scenario.run.options
    follows_subject = options["shuffle_dataset"] or options["bf16"] or scenario.run.live
    return CATALOGUE.get(scenario.id) is scenario and declaration.is_plain and not follows_subject


def is_near_threshold(run: Run, declaration: Declaration, comparison: Comparison, found: Observation) -> bool:
    return jump_within(THRESHOLD_MARGIN, run, declaration, comparison, found) > 1


def jump_within(margin: float, run: Run, declaration: Declaration, comparison: Comparison, found: Observation) -> float:
    """Over the update's bound. Where that is smooth, the mean of two opposite nudges is the update itself."""
    up, down = (by_oracle(run, declaration, found, nudge=sign * margin) for sign in (1, -1))

    def mean(index: int) -> dict[str, Tensor]:
        lower = down.update(index)
        return {name: (value + lower[name]) / 2 for name, value in up.update(index).items()}

    return comparison.excess(mean, len(up.steps))


def by_control(control: Run, run: Run, declaration: Declaration, found: Observation) -> Observation:
    # Or the subject's fixed value would take the place of the control's, for the very option that the run is about.
    control = replace(control, pinned=control.pinned | run.pinned)
    # Another model has other weights, so it cannot follow. Its first step is enough.
    if control.model != run.model:
        return replace(by_oracle(control.but(max_steps=1), declaration, None), reading=found.reading)
    return by_oracle(control, declaration, found)
