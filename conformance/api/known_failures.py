"""Known failures: a YAML or JSON file that maps scenario ids to reasons, or to the fields of `Known`."""

from collections.abc import Mapping
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from scenarios import CATALOGUE
from scenarios.generated.cases import holds, parsed, parsed_condition
from scenarios.generated.catalogue import OF_A_CASE

from .lookup import is_scenario, scenario_named
from .results import STAGES, CannotRun, Result
from .versions import DISTRIBUTIONS, TITLES, installed_version
from .yaml_files import load_yaml

SHIPPED = Path(__file__).parents[1] / "known_failures"


class Known(NamedTuple):
    reason: str
    stage: str | None = None  # If set, a failure at any other is not this one. A crash is known only as "run".
    when: tuple[str, ...] = ()  # The generated cases that have the same fault, each as `axis=value,axis=value`
    metrics: tuple[str, ...] = ()  # The logged values that it spoils in those, if not all
    fault: str = ""  # A name that the entries of one fault share
    error: str = ""  # Words that the result's message must have, such as those of a crash

    def covers(self, result: Result) -> bool:
        if result.status == "pass" or self.error not in result.message:  # A pass has the stage nearest its bound.
            return False
        if self.stage in result.details.get("unseen", ()):  # Its fault then shows first in what follows from it.
            return result.stage in ("loss", "gradient", "update")
        return result.stage == self.stage if self.stage else result.status == "fail"


def shipped_path(trainer: str) -> Path | None:
    """The list for the installed release of a trainer, if there is one."""
    release = ".".join(installed_version(DISTRIBUTIONS[trainer]).split(".")[:2])
    path = SHIPPED / f"{trainer}-{release}.yaml"
    return path if path.exists() else None


def shipped_failures(trainer: str) -> dict[str, Known]:
    return read_known(path) if (path := shipped_path(trainer)) else {}


def known_path(given: str) -> Path:
    if given not in DISTRIBUTIONS or (given != "trl" and Path(given).is_file()):
        return Path(given)
    if path := shipped_path(given):
        return path
    listed = ", ".join(sorted(path.stem for path in SHIPPED.glob(f"{given}-*.yaml")))
    raise CannotRun(
        f"--known {given} has no list for the {TITLES[given]} that is installed, only for {listed}. "
        "Give a file instead."
    )


def read_known(path: Path) -> dict[str, Known]:
    try:
        known = load_yaml(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise CannotRun(f"The known failures in {path} could not be read: {error}") from error
    known = {} if known is None else known
    if not isinstance(known, dict):
        raise CannotRun(f"{path} must map scenario ids to reasons, as in `objective/kl: uses another estimator`.")
    return {scenario: entry_of(scenario, entry, path) for scenario, entry in known.items()}


def entry_of(scenario: Any, entry: Any, path: Path) -> Known:
    own = [scenario.removeprefix(OF_A_CASE)] if str(scenario).startswith(OF_A_CASE) else []
    if not own and not is_scenario(str(scenario)):
        hint = "".join(f" Did you mean {near}?" for near in get_close_matches(str(scenario), CATALOGUE, 1))
        raise CannotRun(f"{path} lists {scenario!r}, which is not a scenario.{hint}")
    entry = entry if isinstance(entry, dict) else {"reason": entry}
    if unknown := [str(key) for key in entry if key not in Known._fields]:
        fields = ", ".join(f"`{name}`" for name in Known._fields)
        raise CannotRun(f"{path} has {', '.join(unknown)} for {scenario}. Give some of {fields}, or quote it.")
    reason, stage = entry.get("reason"), entry.get("stage")
    if not isinstance(reason, str) or not reason.strip():
        raise CannotRun(f"{path} gives no reason for {scenario}. Say in words why it fails.")
    if stage is not None and stage not in STAGES:
        raise CannotRun(f"{path} has the stage {stage!r} for {scenario}. The stages are {', '.join(STAGES)}.")
    conditions, metrics = (*own, *texts_of(entry.get("when"))), texts_of(entry.get("metrics"))
    if metrics and stage != "metrics":
        raise CannotRun(f"{path} has `metrics` for {scenario}, which goes only with `stage: metrics`.")
    for text in conditions:
        try:
            parsed(text)
        except ValueError as error:
            raise CannotRun(f"{path} has the case {text!r}. {error}") from error
    return Known(
        reason.strip(), stage, conditions, metrics, *(str(entry.get(name) or "") for name in ("fault", "error"))
    )


def texts_of(given: Any) -> tuple[str, ...]:
    return tuple(map(str, given if isinstance(given, list) else [given] if given else []))


def known_for_a_case(result: Result, known: Mapping[str, Known]) -> Known | None:
    """A case that the user gave may have a listed fault among its values."""
    if not result.scenario.startswith(OF_A_CASE):
        return None
    case = parsed(result.details.get("smallest", result.scenario.removeprefix(OF_A_CASE)))
    having = (entry for entry in known.values() if any(holds(parsed_condition(text), case) for text in entry.when))
    return next((entry for entry in having if entry.covers(result) and not entry.metrics), None)


def with_known(result: Result, known: Mapping[str, Known]) -> Result:
    entry = known.get(result.scenario) or known_for_a_case(result, known)
    if not entry or result.status == "unsupported" or not result.has_run:
        return result
    # The list was written in fp32. In bf16 a fault may be lost in the rounding, or show first at a later stage.
    if result.details.get("precision") in ("bf16", "tf32") and not scenario_named(result.scenario).run.options["bf16"]:
        if result.status == "pass":
            return result
        entry = entry._replace(stage=None) if result.status == "fail" else entry
    if result.status == "pass":
        return replace(result, status="fail", message="This passes, but is listed as a known failure. Remove it there.")
    if entry.covers(result):
        return replace(result, status="known", message=f"{entry.reason} ({result.message})")
    listed = f"at the stage {entry.stage}" if entry.stage else "without `stage: run`"
    listed += f", with the words {entry.error!r}" * bool(entry.error)
    return replace(result, message=f"{result.message} (It is listed as known, but {listed}.)")
