"""Time a step of TRL, of the reference and of each back end. The sides take turns, each in a process of its own."""

import argparse
import json
import os
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from conformance.versions import installed_versions

from .processes import Round, SideProcess
from .summary import chart, check_same_work, figures, spread, table
from .works import MODEL, WORKS, Work

SIDES = ("trl", "reference", "eager", "compile", "xla")


def measure(work: Work, options: argparse.Namespace) -> dict[str, list[Round]]:
    rounds: dict[str, list[Round]] = {side: [] for side in options.sides}
    with ExitStack() as stack:
        arguments = work, options.model, options.rounds + 1, options.bf16, {"compiler": options.compiler}
        processes = [stack.enter_context(closing(SideProcess(side, *arguments))) for side in options.sides]
        for process in processes:
            process.wait_for_imports()
        for _ in range(options.rounds + 1):
            for process in processes:
                rounds[process.side].append(found := process.next_round())
                print(f"{work.title}: {process.side} took {found.seconds:.1f} s", flush=True)
    return rounds


def main() -> None:
    os.environ["USE_TORCH_XLA"] = "0"
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--works", nargs="*", choices=WORKS, default=list(WORKS))
    parser.add_argument("--sides", nargs="*", choices=SIDES, help="default: all, but for xla where there is a GPU")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=3, metavar="N", help="after the warm-up")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--compiler", default="inductor")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--vllm", metavar="PYTHON", help="of an environment that has vLLM, to time its sampling too")
    parser.add_argument("--json", type=Path, default=Path("reports/bench.json"), help="the chart is written beside it")
    parser.add_argument("--add", action="store_true", help="keep the other works of the report that is there")
    options = parser.parse_args()

    import torch

    from . import machine, served

    if options.sides is None:
        options.sides = [side for side in SIDES if side != "xla" or not torch.cuda.is_available()]
    report: dict[str, Any] = json.loads(options.json.read_text()) if options.add else {"works": {}}
    report |= {"machine": machine.description(), "threads": torch.get_num_threads()}
    report |= {"model": options.model, "bf16": options.bf16, "versions": installed_versions()}
    works = {name: WORKS[name] for name in options.works}
    options.json.parent.mkdir(parents=True, exist_ok=True)
    for name, work in works.items() if options.sides else ():
        rate = machine.matmul_rate(options.bf16)  # For each work, as a shared machine's speed drifts
        rounds = measure(work, options)
        check_same_work(name, work, rounds)
        report["works"][name] = {
            "title": work.title,
            "matmul_rate": rate,
            "sides": figures(rounds, machine.least_operations(work, options.model) / rate),
            "rounds": {side: list(map(asdict, own)) for side, own in rounds.items()},
        }
        options.json.write_text(json.dumps(report, indent=1))
    if options.vllm:
        plain = {name: work for name, work in works.items() if not work.options and name in report["works"]}
        for name, seconds in served.sampling_seconds(
            options.vllm, options.model, plain, options.rounds, options.bf16
        ).items():
            report["works"][name]["vllm_sampling"] = spread(seconds)
        options.json.write_text(json.dumps(report, indent=1))
    chart(report, options.json.with_suffix(".png"))
    print(f"\n{report['machine']}\n{table(report)}")


if __name__ == "__main__":
    main()
