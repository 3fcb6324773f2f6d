import json

import pytest

from conformance.api.known_failures import Known, with_known
from conformance.api.results import NOT_RUN, CannotRun, Result
from conformance.reporting.baseline import changes_since, read_baseline
from conformance.reporting.report import Report

KL = "objective/kl"
PASS = Result(KL, "pass", "update", 1e-6, 1e-5, details={"stages": ["log-probs", "loss", "update"]})


def known(stage="loss", error=0.5, update_error=0.25):
    return Result(KL, "known", stage, error, error and 1e-5, details={"update_error": update_error})


def crashed(**details):
    return Result(KL, "known", "run", details=details)


def moved(tmp_path, before, now):
    core = Result("objective/dapo", "pass")
    path = tmp_path / "before.json"
    path.write_text(Report("a/mine.py:Mine", "cpu", {}, results=[core, *before]).json())
    report = Report("mine.py:Mine", "cpu", {}, results=[core, *now])
    report.changes = list(changes_since(read_baseline(path, report.subject), report.results, {}, report.versions))
    assert report.junit().count('type="baseline"') == sum(change.fails for change in report.changes)
    return report.verdict()[0], [(change.stage, change.text) for change in report.changes]


@pytest.mark.parametrize(
    ("before", "now", "status", "stage", "text"),
    [
        ([], [PASS], 0, "update", "new, and pass"),
        ([Result("objective/gone", "pass")], [], 0, None, "no longer in the catalogue"),
        ([known()], [PASS], 0, "loss", "known -> pass"),
        ([Result(KL, "unsupported")], [PASS], 0, None, "unsupported -> pass"),
        ([PASS], [Result(KL, "fail", "gradient", 0.1, 1e-5)], 1, "gradient", "pass -> fail"),
        ([PASS], [Result(KL, "unsupported")], 1, None, "lost coverage"),
        ([known()], [Result(KL, "unsupported")], 1, None, "lost coverage"),
        ([PASS], [], 1, None, "not run"),
        ([PASS], [Result(KL, "pass", details={"stages": ["loss", "update"]})], 0, None, "compared: log-probs"),
        ([PASS], [Result(KL, "pass", details={"stages": ["log-probs", "update"]})], 1, None, "compared: loss"),
        ([known()], [known(error=0.6)], 1, "loss", "from 0.5 to 0.6"),
        ([known()], [known(error=0.4)], 1, "loss", "from 0.5 to 0.4"),
        ([known()], [known("masks")], 1, "masks", "now begins at masks"),
        ([known("masks", None)], [known("masks", None, 0.3)], 1, "masks", "update's error went from 0.25 to 0.3"),
        ([crashed(ended_by="TypeError")], [crashed(ended_by="KeyError")], 1, "run", "TypeError, and now by KeyError"),
    ],
)
def test_what_moved(before, now, status, stage, text, tmp_path):
    found_status, ((found_stage, found_text),) = moved(tmp_path, before, now)
    assert (found_status, found_stage) == (status, stage)
    assert text in found_text


def test_a_released_pass_that_could_not_have_failed_is_no_lost_coverage(tmp_path):
    vacuous = Result(KL, "unsupported", not_checked={"tuning": "Ignored."})
    in_part = Result(KL, "pass", details=PASS.details, not_checked={"reads": "Unseen."})
    assert [moved(tmp_path, [PASS], [now])[0] for now in (vacuous, in_part)] == [1, 1]
    assert moved(tmp_path, [in_part], [in_part]) == (0, [])

    (path := tmp_path / "released.json").write_text(json.dumps({"schema": 1, "subject": "trl", "results": RESULTS}))
    for now, fails in ((vacuous, [False]), (in_part, []), (Result(KL, "unsupported"), [True])):
        assert [change.fails for change in changes_since(read_baseline(path, "trl"), [now], {}, {})] == fails


def test_rounding_moves_nothing(tmp_path):
    assert moved(tmp_path, [known()], [known(error=0.5001)]) == (0, [])
    assert moved(tmp_path, [PASS], [Result(KL, "pass", "loss", 3e-6, 2e-5, details=PASS.details)]) == (0, [])


def test_a_baseline_that_does_not_say_how_a_crash_ended_accepts_any(tmp_path):
    assert moved(tmp_path, [crashed()], [crashed(ended_by="KeyError")]) == (0, [])


def test_another_compiler_is_noted(tmp_path):
    (path := tmp_path / "a.json").write_text(Report("compile", "compile:eager", {}, {}, [PASS]).json())
    (change,) = changes_since(read_baseline(path, "compile"), [PASS], {}, {}, "compile:inductor")
    assert (change.text, change.fails) == ("compile:eager -> compile:inductor", False)


RESULTS = [{"scenario": KL, "status": "pass"}]


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ([], "holds no results"),
        ({"schema": 2, "subject": "trl", "results": RESULTS}, "schema 2"),
        ({"schema": 1, "subject": "xla", "results": RESULTS}, "of the subject 'xla'"),
        ({"schema": 1, "subject": "trl", "results": RESULTS * 2}, "at index 1"),
        ({"schema": 1, "subject": "trl", "results": RESULTS, "bf16": True}, "made with --bf16"),
        ({"schema": 1, "subject": "trl", "results": [RESULTS[0] | {"error": "big"}]}, "at index 0"),
    ],
)
def test_a_bad_baseline_is_refused(saved, message, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(saved))
    with pytest.raises(CannotRun, match=message):
        read_baseline(tmp_path / "a.json", "trl")


@pytest.mark.parametrize("before", [PASS, known(), Result(KL, "unsupported")])
def test_a_scenario_that_did_not_run_neither_passes_nor_falls_short(before, tmp_path):
    not_run = with_known(Result(KL, "error", message=NOT_RUN), {KL: Known("why")})
    assert not_run.message == NOT_RUN
    assert moved(tmp_path, [before], [not_run]) == (2, [(None, "stopped early, so 1 of 2 scenarios were not compared")])
    with pytest.raises(CannotRun, match="is partial: its check was stopped before 1 of 2 scenarios had run"):
        moved(tmp_path, [not_run], [before])
