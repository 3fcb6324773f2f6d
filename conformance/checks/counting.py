"""Counting what a run costs XLA, torch.compile or TorchNeuron. In a new process, so nothing is compiled already."""

from itertools import pairwise
from typing import TypedDict

from scenarios.kinds import Run

from ..api.capabilities import Capabilities
from ..api.job import Job
from ..api.settings import Settings
from ..fixtures.runs import by_step, make_job, pristine_model, train
from ..launch.distributed import require_device
from ..private.torch import dynamo_graph_breaks, dynamo_graph_count
from ..private.xla import wait_for_device
from ..stand_in import COUNTS
from ..subjects import load_subject
from ..subjects.declarations import declaration_of
from ..trainium.counters import compile_count, fallback_counts, read_count
from ..trainium.torch_neuron import fallback_operators
from .padding import IdsCountedOnTheDevice, IdsKeptOnXla, padding_by_step, watch_embedding


class Totals(TypedDict):
    compiles: int
    reads: int
    fallbacks: list[str]


class Counts(TypedDict):
    """As they stand in a result's details."""

    compiles: list[int]  # In each step
    compiles_counted: bool  # Not in eager mode, where TorchNeuron compiles each operator by itself
    reads: list[int]
    reads_counted: bool  # Or else they are all 0.
    setup_reads: int
    fallbacks: list[str]
    padding: float | None  # The most that the subject has logged
    padding_by_step: list[float | None]  # From outside


def dynamo_counters() -> Totals:
    """Only the stand-in device sees reads."""
    fallbacks = fallback_operators() if Settings.current().device_type == "neuron" else []
    return Totals(compiles=dynamo_graph_count(), reads=COUNTS.reads, fallbacks=[*dynamo_graph_breaks(), *fallbacks])


def xla_counters() -> Totals:
    wait_for_device()
    return Totals(compiles=compile_count(), reads=read_count(), fallbacks=sorted(fallback_counts()))


def vocabulary_of(job: Job) -> int:
    return len(pristine_model(job).get_input_embeddings().weight)


def count(subject_name: str, run: Run, with_padding: bool = False) -> Counts:
    subject = load_subject(subject_name)
    job, given = make_job(declaration_of(subject).applied_to(run), inspecting=False)
    job.options = declaration_of(subject).given(job.options)
    capabilities = Capabilities.of(subject)
    counters = xla_counters if capabilities.on_xla else dynamo_counters
    totals = [Totals(compiles=0, reads=0, fallbacks=[])]
    ids = IdsKeptOnXla() if capabilities.on_xla else IdsCountedOnTheDevice(vocabulary_of(job), job.device)

    def after_step() -> None:
        totals.append(counters())
        ids.end_step()

    job.after_step = after_step
    if with_padding:
        job.after_load = lambda model: watch_embedding(model, ids)
    job.after_setup = lambda: totals[0].update({"reads": counters()["reads"]})
    with ids.watching():
        train(subject, job)
    require_device(job.steps)
    totals[-1] = counters()  # Work that was put off until after the last report belongs to the last step.
    # In eager mode, each activation that is offloaded is a read.
    sees_reads = capabilities.on_stand_in and (capabilities.is_compiled or not run.options.get("activation_offloading"))
    reads_counted = capabilities.on_xla or sees_reads
    return Counts(
        compiles=[after["compiles"] - before["compiles"] for before, after in pairwise(totals)],
        compiles_counted=capabilities.is_compiled,
        reads=[(after["reads"] - before["reads"]) * reads_counted for before, after in pairwise(totals)],
        reads_counted=reads_counted,
        setup_reads=totals[0]["reads"],
        fallbacks=totals[-1]["fallbacks"],
        padding=max((step.log["padding_ratio"] for step in job.steps if "padding_ratio" in step.log), default=None),
        padding_by_step=padding_by_step(ids.by_step(), by_step(run, given, len(job.steps))),
    )
