"""grpo-check: run the conformance suite on a trainer."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from conformance import oracle, runner
from conformance.known import read_known, with_known
from conformance.report import ID_WIDTH, Report, table_row
from conformance.results import CannotRun, Result
from conformance.subjects import BUILT_IN
from scenarios import CATALOGUE


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="grpo-check",
        description="Check a GRPO trainer against the reference.",
        epilog="Exit status: 0 the subject conforms, 1 it does not, 2 the check could not run.",
        allow_abbrev=False,
    )
    parser.add_argument("subject", nargs="?", help=f"{', '.join(BUILT_IN)}, file.py:Name or package.module:Name")
    parser.add_argument("-k", metavar="EXPR", help="run the scenarios whose ids match, as in pytest")
    parser.add_argument("-n", metavar="WORKERS", type=workers, default=1, help="a number, 'auto', or 0 to debug")
    parser.add_argument("--full", action="store_true", help="add the slow and exhaustive scenarios")
    parser.add_argument("--known", metavar="FILE", type=Path, help="YAML that maps scenarios known to fail to reasons")
    parser.add_argument("--json", metavar="FILE", type=Path, help="write the report as JSON")
    parser.add_argument("--junit", metavar="FILE", type=Path, help="write the report as JUnit XML")
    parser.add_argument("--list", action="store_true", help="list the scenarios, and run none")
    return parser


def workers(text: str) -> int:
    if text != "auto" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of processes or 'auto'")
    return min(os.cpu_count() or 1, 8) if text == "auto" else int(text)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    if not arguments.list and not arguments.subject:
        parser().error("give a subject, or --list")
    try:
        return list_scenarios(arguments.k) if arguments.list else check(arguments)
    except CannotRun as error:
        print(f"grpo-check: {error}", file=sys.stderr)
        return 2


def list_scenarios(expression: str | None) -> int:
    for scenario in map(CATALOGUE.__getitem__, runner.select(expression, full=True)):
        print(f"{scenario.id:{ID_WIDTH}}  {scenario.claim}{' (--full)' if scenario.full_only else ''}")
    return 0


def check(arguments: argparse.Namespace) -> int:
    known = read_known(arguments.known) if arguments.known else {}
    selected = runner.select(arguments.k, arguments.full)
    outputs = {form: path.resolve() for form in ("json", "junit") if (path := getattr(arguments, form))}
    if len({*outputs.values(), arguments.known and arguments.known.resolve()}) <= len(outputs):
        raise CannotRun("--json, --junit and --known must name different files.")
    for path in outputs.values():
        check_writable(path)

    report = Report(arguments.subject, "unknown", {"oracle": str(oracle.FOLDER)})
    results: dict[str, Result] = {}
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as terminal:  # pytest captures the original.

        def on_subject(device: str, path: str) -> None:
            if "subject" not in report.paths:
                report.device, report.paths["subject"] = device, path
                print(report.heading(), file=terminal, flush=True)

        def print_ready() -> None:
            while len(report.results) < len(selected) and (ready := results.get(selected[len(report.results)])):
                report.results.append(ready)
                print(table_row(ready), file=terminal, flush=True)

        def on_result(result: Result) -> None:
            results[result.scenario] = with_known(result, known)
            print_ready()

        runner.run(arguments.subject, arguments.k, arguments.full, arguments.n, runner.Collector(on_result, on_subject))
        for scenario in selected:
            results.setdefault(scenario, Result(scenario, "error", message="The check stopped before this ran."))
        print_ready()

    for form, path in outputs.items():
        path.write_text(getattr(report, form)(), encoding="utf-8")
    status, verdict = report.verdict()
    print(f"\n{verdict}")
    return status


def check_writable(path: Path) -> None:
    """Now, and not after the run."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CannotRun(f"The report cannot be written to {path}: {error}") from error
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise CannotRun(f"The report cannot be written to {path}. Give a file that you may write.")


if __name__ == "__main__":
    sys.exit(main())
