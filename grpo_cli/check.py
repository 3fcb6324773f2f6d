"""grpo-check: run the conformance suite on a trainer."""

import argparse
import io
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from conformance.api.known_failures import Known, known_path, read_known, with_known
from conformance.api.lookup import scenario_named
from conformance.api.results import NOT_RUN, CannotRun, Result
from conformance.api.settings import STAND_IN, KnownCase, Settings
from conformance.fixtures.vllm.remote import checked_url, version_at
from conformance.harness import runner
from conformance.harness.signals import signals_caught
from conformance.oracle import load as oracle
from conformance.reporting.baseline import changes_since, read_baseline
from conformance.reporting.html import html
from conformance.reporting.report import Report
from conformance.reporting.required import required_names
from conformance.reporting.terminal import (
    ID_WIDTH,
    change_row,
    coverage_summary,
    heading,
    rerun_command,
    table_row,
    unmet_row,
)
from conformance.subjects import BUILT_IN
from grpo_runtime.terminal import printable
from scenarios import TOPICS
from scenarios.generated.cases import parsed, written
from scenarios.generated.catalogue import OF_A_CASE

from .hardware import on_this_machine
from .new_adapter import new_adapter
from .report_files import check_writable, write_report

FORMS = {"json": Report.json, "html": html, "junit": Report.junit}
MOST_WORKERS, BYTES_PER_WORKER = 8, 2 << 30
TIME_LIMIT, TIME_LIMITS = 300, {"trainium": 7200, "compile": 1800, "trl-xla": 1800}


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="grpo-check",
        description="Check a GRPO trainer against the reference.",
        epilog="Exit status: 0 the subject conforms, 1 it does not or --require is not met, 2 the check could not run.",
        allow_abbrev=False,
    )
    parser.add_argument("subject", nargs="?", help=f"{', '.join(BUILT_IN)}, file.py:Name or package.module:Name")
    parser.add_argument("-k", metavar="EXPR", help="run the scenarios whose ids match, as in pytest")
    parser.add_argument("-n", metavar="WORKERS", type=workers, default="auto", help="'auto', a number, or 0 to debug")
    parser.add_argument("--vllm", metavar="URL", help="a real server for sync/, in place of the fake one")
    parser.add_argument("--compiler", metavar="NAME", help="for the subject compile; default: inductor")
    parser.add_argument(
        "--device",
        default="cpu",
        help=f"train on this accelerator, such as cuda or neuron, or on {STAND_IN}: neuron, computed on the CPU",
    )
    parser.add_argument("--lazy", action="store_true", help="for xla and trainium: plain lazy tensors, with no replay")
    parser.add_argument("--full", action="store_true", help="add the slow and exhaustive scenarios")
    parser.add_argument("--explore", metavar="N", type=count, default=0, help="add N generated cases, drawn at random")
    parser.add_argument("--seed", metavar="S", type=count, help="for --explore; default: 0")
    parser.add_argument(
        "--case",
        metavar="AXIS=VALUE,...",
        action="append",
        default=[],
        help="run this generated case, and nothing else; may be repeated",
    )
    parser.add_argument("--bf16", action="store_true", help="train in bf16 in every scenario")
    parser.add_argument(
        "--known",
        metavar="FILE",
        action="append",
        default=[],
        help="YAML that maps scenarios known to fail to reasons, or a trainer's name for its own list; may be repeated",
    )
    parser.add_argument(
        "--require",
        metavar="TOPIC",
        nargs="+",
        action="extend",
        default=[],
        help=f"fail if one of these is left unchecked: {', '.join(TOPICS)}, or a kind of fault as TOPIC/KIND",
    )
    parser.add_argument("--baseline", metavar="FILE", type=Path, help="an earlier --json report to compare with")
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=seconds,
        help="for each scenario; 0 for none. Default: 300, and more where compiling is slow",
    )
    parser.add_argument("--html", metavar="FILE", type=Path, help="write the report as one page")
    parser.add_argument("--json", metavar="FILE", type=Path, help="write the report as JSON")
    parser.add_argument("--junit", metavar="FILE", type=Path, help="write the report as JUnit XML")
    parser.add_argument("--list", action="store_true", help="list the scenarios, and run none")
    parser.add_argument("--new-adapter", metavar="FILE", type=Path, help="write an adapter to start from, and run none")
    return parser


def workers(text: str) -> int:
    if text != "auto" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of processes or 'auto'")
    if text != "auto":
        return int(text)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(min(cores, MOST_WORKERS, psutil.virtual_memory().available // BYTES_PER_WORKER), 1)


def count(text: str) -> int:
    if not (text.isascii() and text.isdecimal()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def seconds(text: str) -> float:
    if not 0 <= float(text) <= 1e6:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds from 0 to 1000000")
    return float(text)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    arguments.subject = arguments.subject or take_subject(arguments.require)
    if not (arguments.subject or arguments.list or arguments.new_adapter):
        parser().error("give a subject, --list or --new-adapter")
    if isinstance(sys.stdout, io.TextIOWrapper):  # A subject's message may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments.require = required_names(arguments.require)
        if arguments.new_adapter:
            return new_adapter(arguments.new_adapter)
        return list_scenarios(arguments) if arguments.list else check(arguments)
    except CannotRun as error:
        print(printable(f"grpo-check: {error}"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("grpo-check: interrupted before any scenario ran.", file=sys.stderr)
        return 2


def take_subject(required: list[str]) -> str | None:
    """argparse gives --require a subject that is written after the topics. `trainium` can be either."""
    subjects = [word for word in required if word in BUILT_IN or ":" in word]
    if not subjects or len(required) == 1:
        return None
    subject = next((word for word in subjects if word not in TOPICS), subjects[-1])
    required.remove(subject)
    return subject


def list_scenarios(arguments: argparse.Namespace) -> int:
    for scenario in map(scenario_named, runner.select(arguments.k, True, with_cases(Settings(), arguments, {}))):
        print(f"{scenario.id:{ID_WIDTH}}  {scenario.claim}{' (--full)' if scenario.full_only else ''}")
    return 0


def settings_for(arguments: argparse.Namespace) -> Settings:
    if arguments.compiler and arguments.subject != "compile":
        raise CannotRun("--compiler is for the subject compile.")
    return Settings(
        subject=arguments.subject,
        time_limit=TIME_LIMITS.get(arguments.subject, TIME_LIMIT) if arguments.timeout is None else arguments.timeout,
        compiler=arguments.compiler or Settings.compiler,
        vllm_url=checked_url(arguments.vllm) if arguments.vllm else None,
        bf16=arguments.bf16,
        proves_soundness=bool(arguments.k),  # A scenario that is being written is run this way, before any test.
        device=arguments.device,
        lazy=arguments.lazy,
    )


def with_cases(settings: Settings, arguments: argparse.Namespace, known: dict[str, Known]) -> Settings:
    if arguments.seed is not None and not arguments.explore:
        raise CannotRun("--seed is for --explore. The other scenarios have fixed seeds.")
    if arguments.case and arguments.explore:
        raise CannotRun("--case runs nothing else, so it does not go with --explore.")
    try:
        cases = [OF_A_CASE + written(parsed(text.removeprefix(OF_A_CASE))) for text in arguments.case]
    except ValueError as error:
        raise CannotRun(f"--case: {error}") from error
    return replace(
        settings,
        cases=list(dict.fromkeys(cases)),
        more_cases=[name for name in known if name.startswith(OF_A_CASE)],
        known_cases=[KnownCase(case, entry.stage, entry.metrics) for entry in known.values() for case in entry.when],
        explore=arguments.explore,
        seed=arguments.seed or 0,
    )


def check(arguments: argparse.Namespace) -> int:
    settings, hardware = on_this_machine(settings_for(arguments))
    if settings.neuron_cores and arguments.timeout is None:
        settings = replace(settings, time_limit=TIME_LIMITS["trainium"])
    known_paths = list(map(known_path, arguments.known))
    known = {scenario: reason for path in known_paths for scenario, reason in read_known(path).items()}
    baseline = read_baseline(arguments.baseline, arguments.subject, arguments.bf16) if arguments.baseline else None
    settings = with_cases(settings, arguments, known)
    selected = runner.select(arguments.k, arguments.full, settings)
    outputs = {form: path.resolve() for form in FORMS if (path := getattr(arguments, form))}
    paths = [*outputs.values(), *(path.resolve() for path in (*known_paths, arguments.baseline) if path)]
    if len(set(paths)) < len(paths):
        raise CannotRun("--json, --html, --junit, --known and --baseline must name different files.")
    for path in outputs.values():
        check_writable(path)

    collector = runner.Collector()
    with signals_caught(collector.on_signal), printing() as show:  # Until the reports are written
        report = run_and_print(arguments, settings, selected, known, hardware, collector)
        if baseline:
            changes = changes_since(baseline, report.results, report.declared, report.versions, report.device)
            report.changes = list(changes)
            show("\nSince the baseline:")
            show("\n".join(map(change_row, report.changes)) or "Nothing has moved.")
        show(f"\n{coverage_summary(report.coverage())}")
        for name, kinds in report.unmet().items():
            show(f"\n{unmet_row(name, kinds)}")
        for note in report.advice():
            show(printable(f"\n{note}"))
        status, verdict = report.verdict()
        show(printable(f"\n{verdict}"))
        for form, path in outputs.items():
            write_report(path, FORMS[form](report))
    return status


def run_and_print(
    arguments: argparse.Namespace,
    settings: Settings,
    selected: list[str],
    known: dict[str, Known],
    hardware: str,
    collector: runner.Collector,
) -> Report:
    """Each result is printed once those before it in the catalogue are."""
    report = Report(arguments.subject, "unknown", {"oracle": str(oracle.FOLDER)})
    report.expression, report.full, report.bf16 = (
        arguments.k or " or ".join(settings.cases) or None,
        arguments.full,
        arguments.bf16,
    )
    report.required = arguments.require
    if settings.vllm_url:
        report.versions["vllm"] = version_at(settings.vllm_url)
    flags = [f"--{name}={value}" for name in ("compiler", "vllm") if (value := getattr(arguments, name))]
    flags += ["--bf16"] * arguments.bf16 + ["--lazy"] * arguments.lazy
    flags += [f"--device={arguments.device}"] * (arguments.device != "cpu")
    results: dict[str, Result] = {}
    with printing() as show:

        def on_subject(device: str, path: str, **described: Any) -> None:
            report.device, report.paths["subject"] = device + hardware, path
            vars(report).update(described)

        def on_result(result: Result) -> None:
            result = results[result.scenario] = with_known(result, known)
            if result.status not in ("pass", "unsupported"):
                result.rerun = rerun_command(arguments.subject, result.scenario, flags, result.details.get("smallest"))
            print_ready()

        def print_ready() -> None:
            while len(report.results) < len(selected) and (ready := results.get(selected[len(report.results)])):
                if not report.results:
                    show(heading(report.facts()))
                row = table_row(ready, report.results)
                report.results.append(ready)
                show(row)

        collector.on_result, collector.on_subject = on_result, on_subject
        # A server holds one policy at a time, and a worker needs a Neuron core.
        processes = min(arguments.n, 1 if settings.vllm_url else len(selected), settings.neuron_cores or arguments.n)
        runner.run(settings, arguments.k, arguments.full, processes, collector)
        for scenario in selected:
            if scenario not in results:
                report.stopped_by = collector.stopped_by or "the subject"
                on_result(Result(scenario, "error", message=NOT_RUN))
        print_ready()  # A signal may have cut it short.
    return report


@contextmanager
def printing() -> Iterator[Callable[[str], None]]:
    """To a copy of stdout, as pytest captures the original."""

    def show(text: str) -> None:
        # The reports are still wanted when the terminal has hung up, or Ctrl-C has ended a `| tee` first.
        with suppress(OSError), open(copy, "w", errors="backslashreplace", closefd=False) as terminal:
            print(text, file=terminal)

    copy = os.dup(sys.stdout.fileno())
    try:
        yield show
    finally:
        os.close(copy)


if __name__ == "__main__":
    sys.exit(main())
