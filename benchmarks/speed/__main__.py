"""Time a step of TRL, of the reference and of each back end. The sides take turns, each in a process of its own."""

import argparse
import json
import os
import sys
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from conformance.api.versions import installed_versions
from proofs.gpu import has_gpu

from .processes import Round, SideProcess
from .summary import PEERS, chart, check_same_work, figures, spread, table
from .works import MODEL, WORKS, Episodes, Work, with_its_data

SIDES = (*PEERS, "reference", "auto", "eager", "compile", "xla")
DEFAULT_SIDES = ("trl", "trl-compact", "trl-static", "trl-batching", "auto", "xla")
CPU_ONLY = ("trl-compact", "xla")
WITHOUT_TOOLS = ("trl-batching", "unsloth", "reference")  # Whose turns cannot be planned


def measure(work: Work, options: argparse.Namespace) -> dict[str, list[Round]]:
    sides = [side for side in options.sides if not (isinstance(work, Episodes) and side in WITHOUT_TOOLS)]
    rounds: dict[str, list[Round]] = {side: [] for side in sides}
    with ExitStack() as stack:
        arguments = work, options.model, options.rounds + 1, options.bf16, {"compiler": options.compiler}
        pythons = dict.fromkeys(sides, sys.executable) | {"unsloth": options.unsloth}
        processes = []
        for side in sides:
            warms_up = not (options.cold_peers and side in PEERS)
            processes.append(stack.enter_context(closing(SideProcess(side, *arguments, pythons[side], warms_up))))
        for process in processes:
            process.wait_for_imports()
        for index in range(options.rounds + 1):
            for process in (each for each in processes if index or each.warms_up):
                rounds[process.side].append(found := process.next_round())
                print(f"{work.title}: {process.side} took {found.seconds:.1f} s", flush=True)
    return rounds


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument(
        "--sides", nargs="+", choices=(*SIDES, "vllm"), help=f"default: those that suit of {', '.join(DEFAULT_SIDES)}"
    )
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="after the warm-up")
    parser.add_argument(
        "--cold-peers", action="store_true", help="no warm-up for peers, which compile nothing on a CPU"
    )
    parser.add_argument("--model", default=MODEL, help="a name or a folder; default: %(default)s")
    parser.add_argument("--compiler", default="inductor", help="for the side compile; default: %(default)s")
    parser.add_argument("--bf16", action="store_true", help="every side computes in bf16")
    parser.add_argument("--vllm", metavar="PYTHON", help="of an environment that has vLLM, for the side vllm")
    parser.add_argument("--unsloth", metavar="PYTHON", help="of an environment that has it, for the side unsloth")
    parser.add_argument("--gsm8k", metavar="FILE", help="JSON lines with a `question`, for rlvr; default: the Hub's")
    parser.add_argument("--json", type=Path, default=Path("reports/bench.json"), help="the chart is written beside it")
    parser.add_argument("--add", action="store_true", help="keep the other works of the report that is there")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1.")
    if options.json.suffix != ".json":
        parser.error("--json must end in .json, as the chart takes its name with .png.")
    for side in ("vllm", "unsloth"):
        if side in (options.sides or ()) and not getattr(options, side):
            parser.error(f"The side {side} needs --{side}.")
    return options


def open_report(options: argparse.Namespace, setting: dict[str, Any]) -> dict[str, Any]:
    if not (options.add and options.json.exists()):
        return setting | {"works": {}}
    report = json.loads(options.json.read_text())
    if changed := [name for name, value in setting.items() if report.get(name) != value]:
        raise SystemExit(f"{options.json} differs in {', '.join(changed)}. Give another --json, or leave out --add.")
    return report


def check_nothing_is_lost(report: dict[str, Any], works: list[str], asked: list[str]) -> None:
    """A work is replaced whole, since only sides that took turns can be compared."""
    for name in works if set(asked) != {"vllm"} else ():
        kept = report["works"].get(name, {})
        sides = [*kept.get("sides", ()), *["vllm"] * ("vllm_sampling" in kept)]
        if lost := [side for side in sides if side not in asked]:
            raise SystemExit(f"--add would drop {', '.join(lost)} from {name}. Time them too, or give another --json.")


def check_names(options: argparse.Namespace) -> None:
    """Now, and not after the other sides' minutes of warm-up."""
    from transformers import AutoConfig

    from neuron_impl.backends.compiled import check_compiler

    try:
        AutoConfig.from_pretrained(options.model)
        check_compiler(options.compiler, on_cpu="compile" in (options.sides or DEFAULT_SIDES) and not has_gpu())
    except (OSError, ValueError) as error:
        raise SystemExit(f"--model or --compiler is wrong: {error}") from None


def main() -> None:
    os.environ["USE_TORCH_XLA"] = "0"
    options = parse_options()

    import torch
    from transformers import AutoTokenizer

    from . import machine, served

    suited = [side for side in SIDES if side not in CPU_ONLY or not torch.cuda.is_available()]
    asked = options.sides or [*(side for side in suited if side in DEFAULT_SIDES), *["vllm"] * bool(options.vllm)]
    options.sides = [side for side in asked if side != "vllm"]
    if set(options.sides) - set(suited):
        raise SystemExit(
            f"{' and '.join(CPU_ONLY)} are for a CPU. Hide the GPU with CUDA_VISIBLE_DEVICES= to time them."
        )
    setting = {"machine": machine.description(), "threads": torch.get_num_threads(), "versions": installed_versions()}
    report = open_report(options, setting | {name: getattr(options, name) for name in ("model", "bf16", "compiler")})
    check_nothing_is_lost(report, options.works, asked)
    check_names(options)
    works = {name: with_its_data(WORKS[name], options.gsm8k) for name in options.works}
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    options.json.parent.mkdir(parents=True, exist_ok=True)
    for name, work in works.items() if options.sides else ():
        rate = machine.matmul_rate(options.bf16)  # For each work, as a shared machine's speed drifts
        plan = work.plan(tokenizer, options.rounds + 1)
        least_seconds = machine.least_operations(work, plan, options.model) / rate
        rounds = measure(work, options)
        check_same_work(name, plan, rounds)
        report["works"][name] = {
            "title": work.title,
            "matmul_rate": rate,
            "sides": figures(rounds, least_seconds, options.rounds),
            "rounds": {side: list(map(asdict, taken)) for side, taken in rounds.items()},
        }
        options.json.write_text(json.dumps(report, indent=1))
    if not report["works"]:
        raise SystemExit("vLLM's sampling is set beside a trainer's. Name another side too, or --add to a report.")
    plain = {name: work for name, work in works.items() if not (work.options or isinstance(work, Episodes))}
    plain = {name: work for name, work in plain.items() if name in report["works"]}
    if "vllm" in asked and plain:
        found = served.sampling_seconds(options.vllm, options.model, plain, options.rounds, options.bf16)
        for name, seconds in found.items():
            report["works"][name]["vllm_sampling"] = spread(seconds)
        options.json.write_text(json.dumps(report, indent=1))
    chart(report, options.json.with_suffix(".png"))
    print(f"\n{report['machine']}; compile by {report['compiler']}\n{table(report)}")


if __name__ == "__main__":
    main()
