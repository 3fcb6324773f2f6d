"""The report of a check: its verdict, and its forms as a table, JSON and JUnit XML."""

import json
import platform
import re
import textwrap
from collections import Counter
from dataclasses import asdict, dataclass, field
from importlib.metadata import PackageNotFoundError, version
from xml.etree import ElementTree

from scenarios import CATALOGUE

from .results import Result

SCHEMA = 1
PACKAGES = ("grpo-conformance", "torch", "torch-xla", "transformers", "peft", "trl")
ID_WIDTH = max(map(len, CATALOGUE))
TABLE_HEADING = f"{'scenario':{ID_WIDTH}}  {'status':11}  {'stage':10}  {'error':>7}  {'bound':>7}  {'time':>6}"
JUNIT_TAGS = {"fail": "failure", "error": "error", "known": "skipped", "unsupported": "skipped"}
CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff\ufffe\uffff]")


def installed_versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in PACKAGES:
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            continue
    return found


@dataclass
class Report:
    subject: str
    device: str
    paths: dict[str, str]
    versions: dict[str, str] = field(default_factory=installed_versions)
    results: list[Result] = field(default_factory=list)

    def verdict(self) -> tuple[int, str]:
        """The exit status, and why."""
        counts = Counter(result.status for result in self.results)
        core = [result.status for result in self.results if CATALOGUE[result.scenario].core]
        if counts["fail"]:
            status, verdict = 1, "does not conform"
        elif counts["error"]:
            status, verdict = 2, "could not be fully checked"
        elif not counts["pass"] and not counts["known"]:
            status, verdict = 2, "was not checked, as it supports no scenario that was chosen"
        elif set(core) == {"unsupported"}:
            status, verdict = 2, "was not checked, as it supports no core scenario"
        else:
            status, verdict = 0, "conforms in the scenarios that it supports" if counts["unsupported"] else "conforms"
            verdict += ", but for its known failures" if counts["known"] else ""
        return status, f"{self.subject} {verdict}: {', '.join(f'{n} {kind}' for kind, n in counts.most_common())}."

    def heading(self) -> str:
        versions = ", ".join(f"{name} {number}" for name, number in self.versions.items())
        subject = f"Subject: {self.subject} on {self.device} ({self.paths['subject']})"
        return f"{subject}\nOracle:  {self.paths['oracle']}\n{versions}\n\n{TABLE_HEADING}"

    def json(self) -> str:
        return json.dumps({"schema": SCHEMA, **asdict(self)}, indent=2, allow_nan=False) + "\n"

    def junit(self) -> str:
        tags = Counter(JUNIT_TAGS.get(result.status) for result in self.results)
        totals = {
            "tests": len(self.results),
            "failures": tags["failure"],
            "errors": tags["error"],
            "skipped": tags["skipped"],
        }
        root = ElementTree.Element("testsuites")
        attributes = {name: str(count) for name, count in totals.items()}
        suite = ElementTree.SubElement(root, "testsuite", attributes, name=printable(f"grpo-check {self.subject}"))
        for result in self.results:
            topic, _, name = result.scenario.partition("/")
            case = ElementTree.SubElement(suite, "testcase", classname=topic, name=name, time=str(result.seconds))
            if tag := JUNIT_TAGS.get(result.status):
                outcome = ElementTree.SubElement(
                    case, tag, type=result.stage or result.status, message=printable(result.message)
                )
                outcome.text = printable(table_row(result))
        return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"


def table_row(result: Result) -> str:
    def number(value: float | None) -> str:
        return "" if value is None else str(value) if isinstance(value, int) else f"{value:.1e}"

    status = result.status.upper() if result.status in ("fail", "error") else result.status
    row = f"{result.scenario:{ID_WIDTH}}  {status:11}  {result.stage or '':10}  "
    row += f"{number(result.error):>7}  {number(result.bound):>7}  {result.seconds:5.1f}s"
    notes = [f"Expected: {CATALOGUE[result.scenario].claim}"] if result.status == "fail" else []
    lines = [
        line
        for note in [*notes, printable(result.message)]
        for line in textwrap.wrap(note, 110, break_long_words=False)
    ]
    return "\n    ".join([row, *lines])


def printable(text: str) -> str:
    """A subject's message must neither break the XML nor drive the terminal."""
    return CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)
