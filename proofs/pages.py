"""Write the pages of the manual that follow from the code: `python -m proofs.pages`. A test keeps them current."""

from dataclasses import fields
from itertools import groupby
from pathlib import Path

from trl import GRPOConfig, RLOOConfig

from conformance.reporting.coverage import coverage_of, items_of
from neuron_impl.config import StaticOptions
from neuron_impl.trl_options import HONOURED, NOTICED, REFUSED, WITHOUT_EFFECT
from scenarios import CATALOGUE
from scenarios.generated.axes import AXES
from scenarios.generated.catalogue import default_scenarios

TABLES = Path(__file__).parent.parent / "docs/tables"
MADE = "`python -m proofs.pages` writes this page."


def scenarios_page() -> str:
    lines = ["# Scenarios", "", f"There are {len(CATALOGUE)}. Those marked * run only with `--full`. {MADE}"]
    lines += [
        "",
        "## Kinds of fault",
        "",
        "`--require TOPIC` needs the basic kinds. Any kind can be required by its id.",
    ]
    lines += ["", "| Id | Basic | Scenarios | [Axes](axes.md) |", "| --- | --- | --- | --- |"]
    for kind in coverage_of(items_of([])):
        names = listed([gap.source.partition("/")[2] for gap in kind.gaps if gap.source in CATALOGUE])
        axes = listed(list(dict.fromkeys(gap.source.partition("=")[0] for gap in kind.gaps if "=" in gap.source)))
        lines.append(f"| `{kind.id}` | {'yes' if kind.is_basic else ''} | {names} | {axes} |")
    for topic, scenarios in groupby(CATALOGUE.values(), lambda scenario: scenario.id.partition("/")[0]):
        lines += ["", f"## {topic}", "", "| Scenario | What must hold |", "| --- | --- |"]
        lines += [f"| `{each.id}`{' *' * each.full_only} | {each.claim} |" for each in scenarios]
    return "\n".join([*lines, ""])


def axes_page() -> str:
    count = len(default_scenarios())
    lines = ["# Axes", "", f"The space of [generated cases](../guide/explore.md). The default run has {count}. {MADE}"]
    lines += ["", "A value marked * is slow, so it is not paired with every other.", ""]
    lines += ["| Axis | Value | Meaning | Only with |", "| --- | --- | --- | --- |"]
    for name, axis in AXES.items():
        for key, value in axis.values.items():
            limits = ", ".join(f"`{other}`: {' '.join(values)}" for other, values in value.only_with.items())
            first = f"`{name}`" if key == axis.default else ""
            lines.append(f"| {first} | `{key}`{' *' * value.is_slow} | {value.text or 'the default'} | {limits} |")
    return "\n".join([*lines, ""])


def options_page() -> str:
    theirs = sorted({option.name for config in (GRPOConfig, RLOOConfig) for option in fields(config)})
    honoured = [name for name in theirs if name in HONOURED]
    if unplaced := set(theirs) - {*honoured, *WITHOUT_EFFECT, *NOTICED, *REFUSED}:
        raise ValueError(f"neuron_impl/trl_options.py does not say what becomes of {', '.join(sorted(unplaced))}.")

    def by_reason(reasons: dict[str, str]) -> list[str]:
        names = {reason: [name for name in theirs if reasons.get(name) == reason] for reason in reasons.values()}
        return [
            "| Options | Why |",
            "| --- | --- |",
            *(f"| {listed(group)} | {why} |" for why, group in names.items() if group),
        ]

    added = [option for option in fields(StaticOptions) if option.name not in theirs]
    lines = ["# Options", "", f"Every field of `NeuronGRPOConfig` and `NeuronRLOOConfig`. {MADE}", ""]
    lines += ["## Added to TRL's", "", "| Option | Default | Meaning |", "| --- | --- | --- |"]
    lines += [f"| `{option.name}` | `{option.default!r}` | {option.metadata['help']} |" for option in added]
    lines += ["", "## Honoured", ""]
    lines += ["These have TRL's meanings, apart from [the departures](../guide/train.md#departures-from-trl)."]
    lines += ["A value that is not supported, such as another `optim`, is refused with a list of those that are.", ""]
    lines += [listed(honoured), "", "## Accepted, and without effect", "", *by_reason(WITHOUT_EFFECT)]
    lines += ["", "## Accepted with a notice", "", "These change no result either.", "", *by_reason(NOTICED)]
    lines += [
        "",
        "## Refused",
        "",
        "These would change the result. Each must keep its default.",
        "",
        *by_reason(REFUSED),
        "",
    ]
    return "\n".join(lines)


def listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


PAGES = {"scenarios.md": scenarios_page, "axes.md": axes_page, "options.md": options_page}

if __name__ == "__main__":
    for file, page in PAGES.items():
        (TABLES / file).write_text(page())
