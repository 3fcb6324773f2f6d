"""The speed benchmark's bookkeeping. Nothing here is timed."""

import json
from argparse import Namespace

import pytest
from transformers import LlamaConfig

from benchmarks.speed.__main__ import check_names, check_nothing_is_lost, open_report, parse_options
from benchmarks.speed.processes import Round
from benchmarks.speed.summary import check_same_work, figures
from benchmarks.speed.works import Plan

PLAN = Plan([], [[256], [256]], [[[None] * 32]] * 8, [32] * 8)


def round_of(seconds=1.0, lengths=(32,) * 8, tokens=8 * (256 + 32), peak=1):
    return Round(seconds, seconds / 4, list(lengths), tokens, peak, compiles=0)


@pytest.mark.parametrize("other", [round_of(lengths=[32] * 7 + [31]), round_of(tokens=256 + 8 * 32)])
def test_a_side_that_does_other_work_stops_the_benchmark(other):
    check_same_work("long-prompts", PLAN, {"trl": [round_of()]})
    with pytest.raises(SystemExit, match="xla sampled"):
        check_same_work("long-prompts", PLAN, {"trl": [round_of()], "xla": [round_of(), other]})


def test_the_warm_up_counts_only_towards_the_step_from_which_a_side_is_ahead():
    trl, xla = ([round_of(each, peak=peak) for each in steps] for steps, peak in (((12, 10, 10), 8), ((32, 2, 2), 2)))
    found = figures({"trl": trl, "xla": xla}, least_seconds=1, timed=2)["xla"]
    # After three steps it is 32 s against 36, and after four 42 against 38.
    assert (found["speedup"], found["memory_share"], found["ahead_from_step"]) == (5, 0.25, 4)


def test_results_are_added_only_to_a_report_of_the_same_setting(tmp_path):
    options = Namespace(add=True, json=tmp_path / "bench.json")
    options.json.write_text(json.dumps(open_report(options, {"bf16": False}) | {"works": {"uneven": {}}}))
    assert list(open_report(options, {"bf16": False})["works"]) == ["uneven"]
    with pytest.raises(SystemExit, match="differs in bf16"):
        open_report(options, {"bf16": True})


def test_adding_drops_no_side_that_was_measured():
    report = {"works": {"uneven": {"sides": {"trl": {}, "xla": {}}, "vllm_sampling": {}}}}
    for work, asked in (("long-prompts", ["xla"]), ("uneven", ["vllm"]), ("uneven", ["trl", "xla", "eager", "vllm"])):
        check_nothing_is_lost(report, [work], asked)
    with pytest.raises(SystemExit, match="drop trl, vllm from uneven"):
        check_nothing_is_lost(report, ["uneven"], ["xla"])


def test_the_chart_cannot_take_the_reports_name(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["bench", "--json", "a.png"])
    with pytest.raises(SystemExit):
        parse_options()
    assert "must end in .json" in capsys.readouterr().err


@pytest.mark.parametrize(("folder", "compiler", "named"), [("", "egaer", "egaer"), ("missing", "eager", "missing")])
def test_a_wrong_name_stops_it_before_any_side_starts(folder, compiler, named, tmp_path):
    LlamaConfig().save_pretrained(tmp_path)
    with pytest.raises(SystemExit, match=named):
        check_names(Namespace(model=str(tmp_path / folder), compiler=compiler, sides=None))
