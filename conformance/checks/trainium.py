"""Judging the trainium/ scenarios, which need no Trainium."""

import os
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from scenarios.kinds import AheadOfTime, Compilable, Run

from ..api.declaration import declaration_of
from ..api.job import Subject, Unsupported
from ..api.results import Finding, Mismatch
from ..fixtures.runs import make_job, train
from ..fixtures.vllm.proxy import served_if_needed
from ..launch.distributed import environments_for
from ..launch.processes import apart
from ..subjects import device_of, load_subject
from ..trainium.compiler import has_compiler
from ..trainium.hlo import Graph
from ..trainium.sizes import described, size_of
from ..trainium.watching import Watch, dumps_in, enable, watch_xla
from .graphs import NO_COMPILE_CACHE


def judge_compilable(scenario: Compilable, subject: Subject, subject_name: str) -> Finding:
    with served_if_needed(scenario.run) as (run, _):
        watch: Watch = in_new_process(watched, run, subject, subject_name)
    if not watch.graphs:
        return Finding("compiles", None, None, "Nothing was compiled, so the run was not on XLA.")
    if watch.fallbacks:
        return Finding("fallbacks", len(watch.fallbacks), 0, f"These ran on the host: {', '.join(watch.fallbacks)}.")
    details = {
        "graphs": [asdict(size_of(graph)) for graph in watch.graphs],
        "violations": list(map(asdict, watch.violations)),
    }
    largest = max(watch.graphs, key=lambda graph: size_of(graph).total_bytes)
    how = "compiled by neuronx-cc" if has_compiler() else "checked against the rules, with no neuronx-cc installed"
    summary = f"{watch.compiles} graphs {how}. The largest is {described(largest, watch.target)}."
    return Finding("rules", len(watch.violations), 0, "\n".join(map(str, watch.violations[:5])) or summary, details)


def judge_ahead_of_time(scenario: AheadOfTime, subject: Subject, subject_name: str) -> Finding:
    with served_if_needed(scenario.run) as (run, _):
        real = in_new_process(graphs_met, run, subject, subject_name)
    offline = run.but(vllm_server_timeout=0) if "vllm" in run.needs else run  # The server has stopped.
    walked = in_new_process(graphs_walked, offline, subject, subject_name)
    missed, spare = len(real - walked), len(walked - real)
    text = f"Of the real run's {len(real)} graphs {missed} were missed, and {spare} others were met."
    return Finding("compiles", missed + spare if real else None, 0, text)


def in_new_process(function: Any, run: Run, subject: Subject, subject_name: str) -> Any:
    if device_of(subject) != "xla:CPU":
        raise Unsupported("Graphs are read from XLA's CPU device only.")
    environments = [{**own, **NO_COMPILE_CACHE} for own in environments_for(run, subject)]
    return apart(function, (subject_name, run), environments)[0]


def job_for(subject_name: str, run: Run) -> tuple[Any, Any, Any]:
    subject = load_subject(subject_name)
    return subject, *make_job(declaration_of(subject).applied_to(run), inspecting=False)


def watched(subject_name: str, run: Run) -> Watch:
    enable()
    subject, job, _ = job_for(subject_name, run)
    if run.splits_weights and getattr(subject, "spmd", False):
        import torch_xla

        torch_xla.runtime.use_spmd()  # The watch opens the device, and the mode must be chosen before that.
    with watch_xla() as watch:
        train(subject, job)
    return Watch(
        watch.target, [Graph(g.text, g.name) for g in watch.graphs], watch.fallbacks, watch.reads, watch.violations
    )


def texts_in(folder: Path) -> set[str]:
    """Without the numbers that a process gives to modules."""
    return {re.sub(r"SyncTensorsGraph\.\d+", "", path.read_text()) for path in dumps_in(folder)}


def graphs_met(subject_name: str, run: Run) -> set[str]:
    folder = enable()
    train(*job_for(subject_name, run)[:2])
    return texts_in(folder)


def graphs_walked(subject_name: str, run: Run) -> set[str]:
    """As under neuron_parallel_compile, every graph gives zeros."""
    import torch
    from torch_xla import _XLAC

    folder, os.environ["NEURON_EXTRACT_GRAPHS_ONLY"] = enable(), "1"
    read = _XLAC._xla_get_cpu_tensors
    _XLAC._xla_get_cpu_tensors = lambda tensors: list(map(torch.zeros_like, read(tensors)))
    subject, job, rewarded = job_for(subject_name, run)
    subject.train(job)
    if rewarded:
        raise Mismatch("ahead of time", "A reward function was called on tokens that are all zeros.")
    if saved := next((path for path in Path(job.output_dir).rglob("*") if path.is_file()), None):
        raise Mismatch("ahead of time", f"{saved.name} was saved, from graphs that give zeros.")
    return texts_in(folder)
