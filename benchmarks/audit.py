"""Compare the time and the peak memory of judging a step with those of TRL's own step, at two sizes of batch.

python -m benchmarks.audit [ARGS of examples/gsm8k.py]

Each runs in a process of its own. A time is the mean of the steps after the first, which loads and warms up.
"""

import os

os.environ.setdefault("USE_TORCH_XLA", "0")  # Or TRL would move to XLA, wherever torch-xla is installed.

import argparse
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from conformance.launch.processes import run_in_processes

EXAMPLES = Path(__file__).parents[1] / "examples"


def figures(times: list[float]) -> tuple[float, float]:
    """Of the ends of the steps: seconds for one, and the peak in GiB."""
    peak_kib = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return (times[-1] - times[0]) / (len(times) - 1), peak_kib / 2**20


def train(argv: list[str], folder: Path | None) -> tuple[float, float]:
    from transformers import TrainerCallback

    import conformance

    sys.path.insert(0, str(EXAMPLES))
    from gsm8k import build_trainer

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

    times, trainer = list[float](), build_trainer(argv)
    if folder:
        conformance.record(trainer, folder, range(1, trainer.args.max_steps + 1))
    trainer.add_callback(Clock())
    trainer.train()
    return figures(times)


def judge(folder: Path) -> tuple[float, float]:
    from conformance.audit.judge import Judge, Sources
    from conformance.audit.report import Audit
    from conformance.trace.folder import Trace

    starts, judge = list[float](), Judge(Trace.open(folder), Sources())
    judge.run(lambda _: starts.append(time.perf_counter()))
    found = figures([*starts[1:], time.perf_counter()])
    if (audit := Audit.of(judge)).status:  # A stage that was skipped would flatter the time.
        raise SystemExit(audit.verdict)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batches", type=int, nargs="+", default=[8, 24], help="completions in a step")
    parser.add_argument("--steps", type=int, default=2)
    options, passed_on = parser.parse_known_args()
    print("| Completions | TRL, s | Recorded, s | Judge, s | TRL, GiB | Judge, GiB | Trace, MiB a step |")
    for batch in options.batches:
        with TemporaryDirectory() as name:
            folder, sizes = Path(name, "trace"), [f"--gradient_accumulation_steps={batch // 8}"]
            argv = [*passed_on, *sizes, f"--max_steps={options.steps}", f"--output_dir={name}/run"]
            calls: list[Any] = [(train, (argv, None)), (train, (argv, folder)), (judge, (folder,))]
            plain, recorded, judged = (run_in_processes(call, given, [{}])[0] for call, given in calls)
            size = sum(path.stat().st_size for path in folder.glob("step-2.*")) / 2**20
        cells = plain[0], recorded[0], judged[0], plain[1], judged[1], size
        print(f"| {batch} |", *(f"{cell:.1f} |" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
