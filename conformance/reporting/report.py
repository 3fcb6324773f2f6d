"""The report of a check: its verdict, and its forms as JSON and JUnit XML."""

import json
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any
from xml.etree import ElementTree

from grpo_runtime.terminal import printable
from scenarios.generated.catalogue import OF_A_CASE

from ..api.declaration import FUNCTIONS
from ..api.lookup import scenario_named
from ..api.proposals import proposal
from ..api.results import Change, Result
from ..api.text import storable
from ..api.versions import installed_versions
from .coverage import CHECKED, IN_PART, NOT_CHECKED, Coverage, coverage_of, items_of
from .item import OF_THE_COMMAND
from .required import unchecked
from .terminal import change_row, coverage_summary, not_checked_notes, table_row, unmet_row

SCHEMA = 1
MOST_NAMED = 3  # Of the kinds of fault that the verdict says were not checked
JUNIT_TAGS = {"fail": "failure", "error": "error", "known": "skipped", "unsupported": "skipped"}


@dataclass
class Report:
    subject: str
    device: str
    paths: dict[str, str]
    versions: dict[str, str] = field(default_factory=installed_versions)
    results: list[Result] = field(default_factory=list)
    level: str = "trainer"  # Or "functions", which is a partial check
    declared: dict[str, Any] = field(default_factory=dict)
    changes: list[Change] | None = None  # Since the baseline, if there is one
    stopped_by: str | None = None  # Why the report is partial, if it is
    expression: str | None = None  # Of -k
    full: bool = False
    bf16: bool = False
    required: list[str] = field(default_factory=list)  # Topics, and ids of kinds of fault
    replaced: dict[str, str] = field(default_factory=dict)  # The trainer's parts that did not run, and what did
    caveat: str = ""

    def coverage(self) -> list[Coverage]:
        return coverage_of(items_of(self.results, bool(self.expression), self.full))

    def unmet(self) -> dict[str, list[Coverage]]:
        """Each requirement that is not met, with the kinds that it lacks."""
        coverage = self.coverage()
        return {name: kinds for name in self.required if (kinds := unchecked(name, coverage))}

    def verdict(self) -> tuple[int, str]:
        """The exit status, why, and how far that goes."""
        status, text = self.outcome()
        return status, f"{text} {coverage_sentence(self.coverage())}"

    def outcome(self) -> tuple[int, str]:
        counts = Counter(result.status for result in self.results)
        core = {result.status for result in self.results if scenario_named(result.scenario).core}
        crashed = any(result.status == "error" and result.stage == "run" for result in self.results)
        if counts["fail"] or (crashed and counts["pass"]):
            status, verdict = 1, "does not conform"
        elif any(change.fails for change in self.changes or []):
            status, verdict = 1, "falls short of its baseline"
        elif counts["error"]:
            status, verdict = 2, "could not be fully checked"
        elif unmet := self.unmet():
            status, verdict = 1, f"was not checked for all that is required ({', '.join(unmet)})"
        elif not counts["pass"] and not counts["known"]:
            status, verdict = 2, "was not checked, as it supports no scenario that was chosen"
        elif core == {"unsupported"}:
            status, verdict = 2, "was not checked, as it supports no core scenario"
        else:
            status, verdict = 0, "conforms in the scenarios that it supports" if counts["unsupported"] else "conforms"
            verdict += ", but for its known failures" if counts["known"] else ""
        if functions := [name for name in FUNCTIONS if name in self.declared]:
            verdict += f" (held to its own {' and '.join(functions)})"
        if self.level == "functions":
            verdict += " (a partial check, of its functions and not of a trainer)"
        text = f"{self.subject} {verdict}: {', '.join(f'{n} {kind}' for kind, n in counts.most_common())}."
        if not_run := sum(not result.has_run for result in self.results):
            cause = f" by {self.stopped_by}" if self.stopped_by else ""
            text += f" This report is partial: the check was stopped{cause}, "
            text += f"and the errors include {not_run} of {len(self.results)} scenarios that did not run."
        return status, text

    def advice(self) -> list[str]:
        """What is worth saying once, and not of each scenario."""
        notes = [text] if (text := proposal(self.results)) else []
        failures = [result for result in self.results if result.status in ("fail", "error")]
        if smallest := Counter(each.details["smallest"] for each in failures if "smallest" in each.details):
            lines = "".join(f"\n    {OF_A_CASE}{case} ({count})" for case, count in smallest.most_common())
            notes.append(f"The generated cases that fail come down to these. --known takes each as an id.{lines}")
        if self.results and all(result.status == "unsupported" for result in self.results):
            core = [result for result in self.results if scenario_named(result.scenario).core]
            ((reason, _),) = Counter(result.message for result in core or self.results).most_common(1)
            notes.append(f"Nothing could run. {reason}")
        return notes

    def facts(self) -> dict[str, str]:
        facts = {
            "Subject": f"{self.subject} on {self.device} ({self.paths.get('subject', 'not loaded')})",
            "Oracle": self.paths.get("oracle", ""),
            "Declared": ", ".join(f"{name}={value}" for name, value in self.declared.items()),
            "Versions": ", ".join(f"{name} {number}" for name, number in self.versions.items()),
            "Replaced, and so not checked": "; ".join(f"{part}, by {what}" for part, what in self.replaced.items()),
            "Note": self.caveat,
        }
        return {name: text for name, text in facts.items() if text}

    def json(self) -> str:
        unmet = {name: [each.id for each in kinds] for name, kinds in self.unmet().items()}
        fields = {"schema": SCHEMA, **asdict(self), "unmet": unmet, "coverage": list(map(asdict, self.coverage()))}
        return json.dumps(storable(fields), indent=2, allow_nan=False) + "\n"

    def junit(self) -> str:
        root = ElementTree.Element("testsuites")
        suite = ElementTree.SubElement(root, "testsuite", name=printable(f"grpo-check {self.subject}"))
        for result in self.results:
            topic, _, name = result.scenario.partition("/")
            case = ElementTree.SubElement(suite, "testcase", classname=topic, name=name, time=str(result.seconds))
            if tag := JUNIT_TAGS.get(result.status):
                outcome = ElementTree.SubElement(
                    case, tag, type=result.stage or result.status, message=printable(result.message)
                )
                outcome.text = table_row(result)
            elif notes := not_checked_notes(result):
                ElementTree.SubElement(case, "system-out").text = printable("\n".join(notes))
        unmet = self.unmet()
        for name in self.required:
            case = ElementTree.SubElement(suite, "testcase", classname="require", name=name)
            if name in unmet:
                message = f"Not checked: {', '.join(each.kind for each in unmet[name])}."
                failure = ElementTree.SubElement(case, "failure", type="require", message=message)
                failure.text = unmet_row(name, unmet[name])
        for change in (change for change in self.changes or [] if change.fails):
            case = ElementTree.SubElement(suite, "testcase", classname="baseline", name=printable(change.scenario))
            failure = ElementTree.SubElement(case, "failure", type="baseline", message=printable(change.text))
            failure.text = change_row(change)
        suite.set("tests", str(len(suite)))
        for total, tag in {"failures": "failure", "errors": "error", "skipped": "skipped"}.items():
            suite.set(total, str(len(suite.findall(f"testcase/{tag}"))))
        ElementTree.SubElement(suite, "system-out").text = coverage_summary(self.coverage())
        return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"


def coverage_sentence(coverage: list[Coverage]) -> str:
    counts = Counter(each.status for each in coverage)
    text = f"Kinds of fault: {counts[CHECKED]} checked, {counts[IN_PART]} in part, {counts[NOT_CHECKED]} not checked"
    # A gap in a topic that has passes is the easiest to take for checked, so those come first.
    begun = {each.topic for each in coverage if each.status != NOT_CHECKED}
    gaps = [each for each in coverage if each.status == NOT_CHECKED and each.remedies[0] not in OF_THE_COMMAND]
    gaps.sort(key=lambda each: (not each.is_basic, each.topic not in begun))
    if names := ", ".join(each.kind for each in gaps[:MOST_NAMED]):
        text += f" ({names}{', ...' * (counts[NOT_CHECKED] > len(gaps[:MOST_NAMED]))})"
    return f"{text}."
