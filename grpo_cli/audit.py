"""grpo-audit: judge some steps of a real run."""

import argparse
import io
import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from conformance.api.declaration import Declaration
from conformance.api.results import CannotRun
from grpo_runtime.terminal import printable

from .report_files import check_writable, write_report

FOLDER, STEPS = "grpo-trace", 4


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="grpo-audit",
        usage="%(prog)s [options] FOLDER\n       %(prog)s [options] [FOLDER] --run SCRIPT [ARGS ...]",
        description="Judge some steps of a real run, and say why it may not be learning.",
        epilog="Exit status: 0 the run is right, 1 it is wrong, 2 it could not be judged.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "folder", nargs="?", type=Path, metavar="FOLDER", help=f"a trace; with --run, default: {FOLDER}"
    )
    parser.add_argument("--json", metavar="FILE", type=Path, help="write the report as JSON")
    parser.add_argument("--html", metavar="FILE", type=Path, help="write the report as one page")
    parser.add_argument("--base", metavar="MODEL", help="where the base model is, if not where the run had it")
    parser.add_argument(
        "--checkpoint", metavar="FOLDER", help="a step's weights, if the trace has only a sample of them"
    )
    parser.add_argument("--trainer", metavar="FILE.py:NAME", help="the class, if its `conformance` declares functions")
    parser.add_argument("--device", help="for the oracle; default: cuda if there is one, or else cpu")
    recording = parser.add_argument_group("recording a script")
    recording.add_argument("--steps", metavar="N", type=positive, help=f"how many to record; default: {STEPS}")
    recording.add_argument("--copy-base", action="store_true", help="keep the frozen weights in the trace")
    recording.add_argument("--no-try-answers", action="store_true", help="call no reward on the dataset's own answers")
    recording.add_argument(
        "--run",
        nargs=argparse.REMAINDER,
        help="SCRIPT [ARGS ...]: run it, record its first steps, stop it and judge them. The rest is the script's.",
    )
    return parser


def positive(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    end = words.index("--run") if "--run" in words else len(words)  # argparse would take a `--` of the script's.
    arguments = parser().parse_args(words[: end + 1])
    script = [*(arguments.run or ()), *words[end + 1 :]]
    if not (script if arguments.run is not None else arguments.folder):
        parser().error("give the folder of a trace, or --run and a script")
    if not script and (arguments.steps or arguments.copy_base or arguments.no_try_answers):
        parser().error("--steps, --copy-base and --no-try-answers are for --run")
    if isinstance(sys.stdout, io.TextIOWrapper):  # A completion may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        check_outputs(arguments, script)
        check_folders(arguments)
        if script:
            arguments.folder = record_script(script, arguments)
        return judge(arguments) if int(os.environ.get("RANK", 0)) == 0 or not script else 0
    except CannotRun as error:
        print(printable(f"grpo-audit: {error}"), file=sys.stderr)
    except KeyboardInterrupt:
        print("grpo-audit: interrupted.", file=sys.stderr)
    return 2


def check_outputs(arguments: argparse.Namespace, script: list[str]) -> None:
    paths = [path.resolve() for path in (arguments.json, arguments.html) if path]
    if len({*paths, *(Path(each).resolve() for each in script[:1])}) < len(paths) + len(script[:1]):
        raise CannotRun("--json, --html and the script must be different files.")
    for path in paths:
        is_in_trace = arguments.folder and path.is_relative_to(arguments.folder.resolve())
        if is_in_trace and (script or path.name.startswith(("trace.", "step-", "start.", "tokenizer"))):
            raise CannotRun(f"{path} would be among the files of the trace. Write the report elsewhere.")
        check_writable(path)


def check_folders(arguments: argparse.Namespace) -> None:
    base_folder = arguments.base if str(arguments.base).startswith(("/", ".")) else None  # Or a name on the Hub
    for flag, name in {"--base": base_folder, "--checkpoint": arguments.checkpoint}.items():
        if name and not Path(name).is_dir():
            raise CannotRun(f"There is no folder {name}, for {flag}.")


def record_script(script: list[str], arguments: argparse.Namespace) -> Path:
    from conformance.launch.reaper import reaping

    if not Path(script[0]).is_file():
        raise CannotRun(f"There is no script {script[0]}. Give its file, and then its arguments.")
    if not arguments.folder and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise CannotRun("Under a launcher, name the trace's folder before --run, so that every process has the same.")
    names = (Path(f"{FOLDER}-{number}" if number > 1 else FOLDER) for number in count(1))
    folder = arguments.folder or next(name for name in names if not name.exists())
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise CannotRun(f"{folder} exists. Give --run a new folder for its trace.")
    settings = {"folder": str(folder.resolve()), "steps": arguments.steps or STEPS}
    settings |= {"copy_base": arguments.copy_base, "try_answers": not arguments.no_try_answers}
    command = [sys.executable, "-P", "-m", "conformance.recording.script", json.dumps(settings), *script]
    with TemporaryDirectory(prefix="grpo-audit-") as scratch, reaping(Path(scratch)) as mark:
        status = subprocess.run(command, env=os.environ | mark).returncode
    is_recorded = any(folder.glob("step-*.json")) or (not status and int(os.environ.get("RANK", 0)))
    ending = f"was ended by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
    if status:
        kept = f" Its finished steps are in {folder}, for `grpo-audit {folder}`." if is_recorded else ""
        raise CannotRun(f"{script[0]} {ending} before the steps were recorded.{kept}")
    if not is_recorded:
        raise CannotRun(
            f"{script[0]} ended, and no step was recorded. It must call `train` on a GRPO or RLOO trainer of TRL, "
            "ms-swift, Unsloth or this project, in its own process."
        )
    return folder


def declaration_from(name: str | None) -> Declaration | None:
    if not name:
        return None
    from conformance.subjects import load_subject
    from conformance.subjects.declarations import declaration_of

    return declaration_of(load_subject(name))


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Its settings are put back, since a trainer in the same process takes its progress bar from them."""
    from transformers.utils import logging

    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


def judge(arguments: argparse.Namespace) -> int:
    declaration = declaration_from(arguments.trainer)
    try:
        from conformance.audit import forms
        from conformance.audit.judge import Judge, Sources
        from conformance.audit.report import Audit
        from conformance.trace.folder import Trace
    except ImportError as error:  # Unsloth mends clashes between packages, but only in a process that imports it.
        raise CannotRun(
            f"The judge cannot be imported here ({error}). Run `grpo-audit {arguments.folder}` in another environment."
        ) from error

    with quiet_transformers():
        trace = Trace.open(arguments.folder)
        judge = Judge(trace, Sources(arguments.base, arguments.checkpoint, arguments.device, declaration))
        judge.run(lambda step: print(f"Judging step {step}...", file=sys.stderr, flush=True))
    audit = Audit.of(judge)
    with suppress(BrokenPipeError):  # The reports are still wanted.
        print(forms.text(audit), flush=True)
    for path, form in ((arguments.json, Audit.json), (arguments.html, forms.html)):
        if path:
            write_report(path, form(audit))
    return audit.status


if __name__ == "__main__":
    sys.exit(main())
