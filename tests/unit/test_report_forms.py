"""The terminal's lines and the HTML page."""

import shlex
from html.parser import HTMLParser

import pytest

from conformance.api.results import Change, Crash, Result
from conformance.harness import runner
from conformance.reporting.html import html
from conformance.reporting.report import Report
from conformance.reporting.terminal import rerun_command, table_row
from scenarios import CATALOGUE

NASTY = '</pre></title>"><script>alert(1)</script><img src=x onerror=alert(1)>{{ 7 * 7 }}\x1b[2J\ud800'


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def styles(self, kind):
        return [attributes["style"] for _, attributes in self.tags if attributes.get("class") == kind]


def test_a_subjects_text_stays_text_in_the_page():
    crash = Result("objective/kl", "error", "run", None, None, NASTY, 0, {"traceback": NASTY}, NASTY, NASTY)
    results = [crash, Result("objective/dapo", "unsupported", message=NASTY)]
    changes = [Change(NASTY, NASTY, NASTY)]
    source = html(Report(NASTY, NASTY, {"subject": NASTY}, {NASTY: NASTY}, results, "trainer", {NASTY: NASTY}, changes))
    source.encode()
    page = Page(source)
    assert not {"script", "img", "link", "iframe"} & {tag for tag, _ in page.tags}
    assert all(attributes["href"].startswith("#") for _, attributes in page.tags if "href" in attributes)
    assert page.text.count("<script>alert(1)</script><img src=x onerror=alert(1)>{{ 7 * 7 }}\\x1b") > 12


def test_the_page_draws_errors_against_bounds_and_compiles_by_step():
    counts = {"compiles": [4, 2, 0], "reads": [3, 3, 3], "fallbacks": [], "padding": None}
    results = [
        Result("objective/dapo", "pass", "update", 1e-6, 1e-5),
        Result("objective/kl", "fail", "loss", 1e-3, 1e-5),
        Result("graphs/one-bucket", "fail", "compiles", 2, 0, details=counts),
    ]
    page = Page(html(Report("xla", "cpu", {}, results=results)))
    assert set(page.styles("limit")) == {"left: 30.0%"}
    assert page.styles("dot") == ["left: 20.0%", "left: 50.0%", "left: 100.0%"]
    assert page.styles("bar") == ["height: 5.5rem", "height: 2.75rem", "height: 0.0rem"]


def test_a_failure_says_what_should_hold_and_how_to_rerun_it():
    row = table_row(Result("objective/kl", "fail", "loss", 0.25, 1e-5, "Off.\x1b", cause="A sign.", rerun="grpo-check"))
    assert row.split()[:5] == ["objective/kl", "FAIL", "loss", "2.5e-01", "1.0e-05"]
    notes = [line.strip() for line in row.splitlines()[1:]]
    assert notes == [
        f"Expected: {CATALOGUE['objective/kl'].claim}",
        "Off.\\x1b",
        "Likely cause: A sign.",
        "Rerun: grpo-check",
    ]


@pytest.mark.parametrize("scenario", ["objective/kl", "objective/rloo", "metrics/vespo", "masks/tool-tokens"])
def test_the_rerun_command_selects_that_scenario_alone(scenario):
    _, subject, _, expression, *full = shlex.split(rerun_command("my $(file) it's.py:X", scenario))
    assert subject == "my $(file) it's.py:X"
    assert runner.select(expression, bool(full)) == [scenario]


def test_any_long_text_of_a_result_keeps_its_ends_and_says_what_is_left_out():
    text = f"first{'x' * 10_000_000}last"
    result = Result("objective/kl", "fail", "loss", message=text, details={"traceback": text}, cause=text)
    assert (result.message[:6], result.message[-5:]) == ("firstx", "xlast")
    assert f"[{len(text) - result.message.count('x') - 9:,} characters left out]" in result.message
    long, short = (Report("s", "cpu", {}, results=[each]) for each in (result, Result("objective/kl", "fail")))
    assert max(len(form(long)) - len(form(short)) for form in (html, Report.json, Report.junit)) < 40_000


def test_an_exception_that_cannot_be_printed_is_still_the_subjects_crash():
    class Mute(Exception):
        def __str__(self):
            raise TypeError

    assert str(Crash.of(Mute())).startswith("Mute: ")
