"""Which kinds of fault a report says were checked, and --require."""

import json
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from conformance.api.results import NOT_RUN, CannotRun, Result
from conformance.reporting.coverage import Item, coverage_of, items_of
from conformance.reporting.html import html
from conformance.reporting.report import Report
from conformance.reporting.required import required_names
from conformance.reporting.terminal import coverage_summary, table_row
from grpo_cli import check
from scenarios import CATALOGUE, TOPICS
from scenarios.fault_kinds import FAULT_KINDS, kinds_of
from scenarios.generated.cases import written
from scenarios.generated.catalogue import default_scenarios

FRESH, STALE = "sampling/fresh-weights", "sampling/stale-sampler-weights"


def report_with(*changed, without="\0", **fields):
    """Of a default run in which the other scenarios pass."""
    results = {name: Result(name, "pass") for name, each in CATALOGUE.items() if not each.full_only}
    results |= {
        name: Result(name, "pass", details={"case": written(each.case)}) for name, each in default_scenarios().items()
    }
    results |= {result.scenario: result for result in changed}
    # The two scenarios of stale weights go together.
    results[f"{FRESH}-unfiltered"] = replace(results[FRESH], scenario=f"{FRESH}-unfiltered")
    return Report("s", "cpu", {}, results=[each for name, each in results.items() if without not in name], **fields)


def lacking(scenario):
    return Result(scenario, "unsupported", message="There is no option top_k.")


def kind(report, name):
    return next(each for each in report.coverage() if each.id == name)


def test_every_scenario_is_of_a_named_kind_and_every_kind_has_a_scenario():
    assert tuple(FAULT_KINDS) == TOPICS
    found = {(name.partition("/")[0], each) for name in CATALOGUE for each in kinds_of(name)}
    assert found == {(topic, each) for topic, kinds in FAULT_KINDS.items() for each in kinds}


def test_a_default_run_can_meet_every_requirement_of_a_topic():
    assert report_with(required=list(TOPICS)).verdict()[0] == 0


def test_every_form_says_that_stale_weights_were_not_checked():
    report = report_with(lacking(FRESH))
    status, verdict = report.verdict()
    assert status == 0
    assert "not checked (stale sampler weights" in verdict
    summary = " ".join(coverage_summary(report.coverage()).split())
    assert "not checked sampling: stale sampler weights -> lift the limit (There is no opt" in summary
    assert "○ stale sampler weights" in html(report)
    saved = {each["id"]: each for each in json.loads(report.json())["coverage"]}
    assert (saved[STALE]["status"], saved[STALE]["gaps"][0]["source"]) == ("not checked", FRESH)
    assert saved["sampling/sampling-temperature"]["status"] == "checked"


@pytest.mark.parametrize(
    ("report", "name", "status", "remedy"),
    [
        (report_with(), "sampling/sampling-filters", "in part", "add --full"),
        (report_with(), "sharding/sharded-checkpoints", "not checked", "add --full"),
        (report_with(expression="x"), "sharding/sharded-checkpoints", "not checked", "drop -k and add --full"),
        (report_with(without="fresh", expression="x"), STALE, "not checked", "drop -k"),
        (report_with(Result(FRESH, "unsupported", remedy="run on XLA")), STALE, "not checked", "run on XLA"),
        (report_with(Result(FRESH, "known")), STALE, "not checked", "fix the known failures"),
        (report_with(Result(FRESH, "error", "run")), STALE, "not checked", "fix the errors"),
        (report_with(Result(FRESH, "error", message=NOT_RUN)), STALE, "not checked", "let the check finish"),
        (report_with(Result(FRESH, "pass", not_checked={"new": "Why."}, remedy="do so")), STALE, "in part", "do so"),
        (
            report_with(Result("sharding/sampling", "fail", "masks")),
            "sharding/repeated-all-gathers",
            "not checked",
            "fix the failures",
        ),
    ],
)
def test_each_gap_has_its_remedy(report, name, status, remedy):
    assert (kind(report, name).status, kind(report, name).remedies) == (status, [remedy])


def test_a_failure_is_a_check():
    assert kind(report_with(Result(FRESH, "fail", "sampling")), STALE).status == "checked"


def test_a_stage_that_could_not_have_failed_is_said_everywhere():
    result = Result("sharding/sampling", "pass", "sampling", not_checked={"gathers": "They are compiled."})
    report = report_with(result)
    assert kind(report, "sharding/sampling-across-devices").status == "checked"
    assert kind(report, "sharding/repeated-all-gathers").status == "not checked"
    for text in (table_row(result), html(report), report.junit()):
        assert "Not checked (gathers): They are compiled." in text


def test_a_second_source_adds_to_a_kind_or_brings_its_own():
    more = [
        Item("sampling", "stale sampler weights", True, source="case 3"),
        Item("new", "templates", False, "list it"),
    ]
    coverage = {each.id: each for each in coverage_of([*items_of([lacking(FRESH)]), *more])}
    assert (coverage[STALE].status, coverage[STALE].checked_by) == ("in part", ["case 3"])
    assert coverage["new/templates"].remedies == ["list it"]


@pytest.mark.parametrize(
    ("required", "changed", "status"),
    [
        ("sampling", lacking(FRESH), 1),
        ("sampling", Result(FRESH, "known"), 1),
        ("sampling", Result(FRESH, "error"), 2),
        ("objective", lacking(FRESH), 0),
        ("sampling", lacking("sampling/small-waves"), 0),  # A trainer without waves has no fault in them.
        ("sampling/sampling-in-waves", lacking("sampling/small-waves"), 1),
        ("objective", lacking("objective/bnpo"), 0),
    ],
)
def test_require(required, changed, status):
    report = report_with(changed, required=[required])
    assert report.verdict()[0] == status
    case = ElementTree.fromstring(report.junit()).find(f".//testcase[@classname='require'][@name='{required}']")
    assert (case.find("failure") is not None) == bool(json.loads(report.json())["unmet"]) == bool(status)
    assert ("is not met" in html(report)) == bool(status)


def test_k_does_not_narrow_what_is_required():
    assert report_with(without="fresh", expression="not fresh", required=["sampling"]).verdict()[0] == 1


def test_a_required_topic_that_is_all_unsupported_is_a_failure_and_not_a_check_that_could_not_run():
    assert Report("s", "cpu", {}, results=[lacking(FRESH)], required=["sampling"]).verdict()[0] == 1


def test_names_may_be_written_as_they_are_shown():
    assert required_names(["masks/,sync", "sampling/stale sampler weights", "sync"]) == ["masks", "sync", STALE]
    with pytest.raises(CannotRun, match="Did you mean sampling\\? Choose from objective, rewards"):
        required_names(["samplng"])
    with pytest.raises(CannotRun, match=f"Choose from .*{STALE}"):
        required_names([FRESH])


@pytest.mark.parametrize(
    ("line", "subject", "required"),
    [
        ("trl --require sampling sync", "trl", "sampling sync"),
        ("--require sampling sync trl", "trl", "sampling sync"),
        ("--require sampling a.py:B --require sync", "a.py:B", "sampling sync"),
        ("--require trainium xla", "xla", "trainium"),
        ("--require graphs trainium", "trainium", "graphs"),
        ("--require trainium trainium", "trainium", "trainium"),
    ],
)
def test_the_subject_may_follow_the_topics(line, subject, required, monkeypatch):
    monkeypatch.setattr(check, "check", lambda arguments: (arguments.subject, arguments.require))
    assert check.main(line.split()) == (subject, required.split())


def test_an_unknown_topic_is_refused_before_the_subject_is_loaded(capsys):
    assert check.main(["missing.py:X", "--require", "samplng"]) == 2
    assert "neither a topic nor a kind of fault" in capsys.readouterr().err


def test_when_nothing_runs_the_reason_of_the_core_scenarios_is_given():
    others = [Result(name, "unsupported", message="No vLLM.") for name in ("sync/full", "sync/tied")]
    report = Report("s", "cpu", {}, results=[lacking("objective/dapo"), *others])
    assert report.advice() == ["Nothing could run. There is no option top_k."]
    assert not report_with(*others).advice()
