"""Checking the trainium/ scenarios, which need no Trainium."""

import os
import re
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TypeVar

from grpo_runtime.devices import COMPILE_ONLY
from scenarios.kinds import AheadOfTime, Compilable, Run

from ..api.capabilities import Capabilities
from ..api.job import Job, Subject
from ..api.results import Finding, Mismatch, NotChecked
from ..api.settings import STAND_IN, Settings
from ..fixtures.observation import RewardInput
from ..fixtures.runs import make_job, train
from ..fixtures.vllm.proxy import served_if_needed
from ..launch.distributed import NO_COMPILE_CACHE, Launcher
from ..private.xla import read_only_zeros
from ..stand_in import COUNTS
from ..subjects import load_subject
from ..subjects.declarations import declaration_of
from ..trainium.compiler import has_compiler
from ..trainium.hlo import Graph
from ..trainium.sizes import described, size_of
from ..trainium.watching import Watch, dumps_in, enable, watch_xla
from .counting import count

T = TypeVar("T")


def check_compilable(scenario: Compilable, launcher: Launcher) -> Finding:
    if launcher.subject.capabilities.on_torch_neuron:
        return check_operators(scenario, launcher)
    with served_if_needed(scenario.run) as (run, _):
        watch = in_new_process(watched, run, launcher)
    if not watch.graphs:
        return Finding("compiles", None, None, "Nothing was compiled, so the run was not on XLA.")
    if watch.fallbacks:
        return Finding("fallbacks", len(watch.fallbacks), 0, f"These ran on the host: {', '.join(watch.fallbacks)}.")
    details = {
        "graphs": [asdict(size_of(graph)) for graph in watch.graphs],
        "violations": list(map(asdict, watch.violations)),
    }
    largest = max(watch.graphs, key=lambda graph: size_of(graph).total_bytes)
    how = "compiled by neuronx-cc" if has_compiler() else "checked against the rules"
    summary = f"{watch.compiles} graphs {how}. The largest is {described(largest, watch.target)}."
    message = "\n".join(map(str, watch.violations[:5])) or summary
    not_checked = {} if has_compiler() else {"compiler": "No neuronx-cc is installed to compile the graphs."}
    return Finding("rules", len(watch.violations), 0, message, details, not_checked=not_checked)


def check_operators(scenario: Compilable, launcher: Launcher) -> Finding:
    """TorchNeuron has no rules to break. It runs on the CPU what it cannot compile."""
    with served_if_needed(scenario.run) as (run, _):
        found = sorted({name for counts in launcher.on_ranks(count, run) for name in counts["fallbacks"]})
    is_stand_in = launcher.subject.capabilities.on_stand_in
    source = "By AWS's table" if is_stand_in else "By TorchNeuron's own count"
    not_checked = {"compiler": "The stand-in device compiles nothing."} if is_stand_in else {}
    message = f"{source}, the operators that run on the CPU are: {', '.join(found) or 'none'}."
    return Finding("fallbacks" if found else "rules", len(found), 0, message, not_checked=not_checked)


def check_ahead_of_time(scenario: AheadOfTime, launcher: Launcher) -> Finding:
    with served_if_needed(scenario.run) as (run, _):
        real = in_new_process(graphs_of_real_run, run, launcher)
    offline = run.but(vllm_server_timeout=0) if "vllm" in run.needs else run  # The server has stopped.
    precompiled = in_new_process(graphs_precompiled, offline, launcher)
    missed, spare = len(real - precompiled), len(precompiled - real)
    text = f"Of the real run's {len(real)} graphs {missed} were missed, and {spare} others were compiled."
    return Finding("compiles", missed + spare if real else None, 0, text)


def in_new_process(function: Callable[[str, Run], T], run: Run, launcher: Launcher) -> T:
    capabilities = launcher.subject.capabilities
    if not (capabilities.on_xla_cpu or (capabilities.on_stand_in and capabilities.is_compiled)):
        raise NotChecked("Graphs are read from XLA's CPU device, or from torch.compile on the stand-in.", "run on XLA")
    return launcher.on_ranks(function, run, extra=NO_COMPILE_CACHE)[0]


def job_for(subject_name: str, run: Run) -> tuple[Subject, Job, list[RewardInput]]:
    subject = load_subject(subject_name)
    job, rewarded = make_job(declaration_of(subject).applied_to(run), inspecting=False)
    job.options = declaration_of(subject).given(job.options)
    return subject, job, rewarded


def watched(subject_name: str, run: Run) -> Watch:
    enable()
    subject, job, _ = job_for(subject_name, run)
    if run.splits_weights and Capabilities.of(subject).spmd:
        import torch_xla

        torch_xla.runtime.use_spmd()  # The watch opens the device, and the mode must be chosen before that.
    with watch_xla() as watch:
        train(subject, job)
    return Watch(
        watch.target, [Graph(g.text, g.name) for g in watch.graphs], watch.fallbacks, watch.reads, watch.violations
    )


def graph_reader() -> Callable[[], set[str]]:
    """What gives the text of each graph that is compiled from now on."""
    if Settings.current().device == STAND_IN:
        return lambda: set(COUNTS.graphs)
    folder = enable()
    # Without the numbers that a process gives to modules
    return lambda: {re.sub(r"SyncTensorsGraph\.\d+", "", path.read_text()) for path in dumps_in(folder)}


def graphs_of_real_run(subject_name: str, run: Run) -> set[str]:
    graphs = graph_reader()
    train(*job_for(subject_name, run)[:2])
    return graphs()


def graphs_precompiled(subject_name: str, run: Run) -> set[str]:
    """As under neuron_parallel_compile, or in TorchNeuron's compile-only mode, no graph gives a real result."""
    graphs = graph_reader()
    if Settings.current().device == STAND_IN:
        os.environ[COMPILE_ONLY] = "1"
    else:
        os.environ["NEURON_EXTRACT_GRAPHS_ONLY"] = "1"
        read_only_zeros()
    subject, job, rewarded = job_for(subject_name, run)
    subject.train(job)
    if rewarded:
        raise Mismatch("ahead of time", "A reward function was called on tokens that are all zeros.")
    if saved := next((path for path in Path(job.output_dir).rglob("*") if path.is_file()), None):
        raise Mismatch("ahead of time", f"{saved.name} was saved, from graphs that give zeros.")
    return graphs()
