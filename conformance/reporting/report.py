"""The report of a check: its verdict, and its forms as JSON and JUnit XML."""

import json
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any
from xml.etree import ElementTree

from grpo_runtime.terminal import printable
from scenarios import CATALOGUE

from ..api.declaration import FUNCTIONS
from ..api.results import Change, Result
from ..api.text import storable
from ..api.versions import installed_versions
from .terminal import change_row, table_row

SCHEMA = 1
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

    def verdict(self) -> tuple[int, str]:
        """The exit status, and why."""
        counts = Counter(result.status for result in self.results)
        core = {result.status for result in self.results if CATALOGUE[result.scenario].core}
        crashed = any(result.status == "error" and result.stage == "run" for result in self.results)
        if counts["fail"] or (crashed and counts["pass"]):
            status, verdict = 1, "does not conform"
        elif any(change.fails for change in self.changes or []):
            status, verdict = 1, "falls short of its baseline"
        elif counts["error"]:
            status, verdict = 2, "could not be fully checked"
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

    def facts(self) -> dict[str, str]:
        facts = {
            "Subject": f"{self.subject} on {self.device} ({self.paths.get('subject', 'not loaded')})",
            "Oracle": self.paths.get("oracle", ""),
            "Declared": ", ".join(f"{name}={value}" for name, value in self.declared.items()),
            "Versions": ", ".join(f"{name} {number}" for name, number in self.versions.items()),
        }
        return {name: text for name, text in facts.items() if text}

    def json(self) -> str:
        return json.dumps(storable({"schema": SCHEMA, **asdict(self)}), indent=2, allow_nan=False) + "\n"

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
        for change in (change for change in self.changes or [] if change.fails):
            case = ElementTree.SubElement(suite, "testcase", classname="baseline", name=printable(change.scenario))
            failure = ElementTree.SubElement(case, "failure", type="baseline", message=printable(change.text))
            failure.text = change_row(change)
        suite.set("tests", str(len(suite)))
        for total, tag in {"failures": "failure", "errors": "error", "skipped": "skipped"}.items():
            suite.set(total, str(len(suite.findall(f"testcase/{tag}"))))
        return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"
