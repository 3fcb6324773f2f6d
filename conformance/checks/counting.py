"""Counting what a run costs an XLA device or torch.compile. In a new process, so nothing is compiled already."""

from itertools import pairwise
from typing import TypedDict

from scenarios.kinds import Run

from ..api.capabilities import Capabilities
from ..fixtures.runs import make_job, train
from ..private.torch import dynamo_graph_breaks, dynamo_graph_count
from ..private.xla import wait_for_device
from ..subjects import load_subject
from ..subjects.declarations import declaration_of
from ..trainium.counters import compile_count, fallback_counts, read_count


class Totals(TypedDict):
    compiles: int
    reads: int
    fallbacks: list[str]


class Counts(TypedDict):
    """As they stand in a result's details."""

    compiles: list[int]  # In each step
    reads: list[int]
    reads_counted: bool  # Or else they are all 0.
    setup_reads: int
    fallbacks: list[str]
    padding: float | None


def dynamo_counters() -> Totals:
    """Reads are not counted: nothing sees them on a CPU."""
    return Totals(compiles=dynamo_graph_count(), reads=0, fallbacks=dynamo_graph_breaks())


def xla_counters() -> Totals:
    wait_for_device()
    return Totals(compiles=compile_count(), reads=read_count(), fallbacks=sorted(fallback_counts()))


def count(subject_name: str, run: Run) -> Counts:
    subject = load_subject(subject_name)
    job, _ = make_job(declaration_of(subject).applied_to(run), inspecting=False)
    job.options = declaration_of(subject).given(job.options)
    counters = xla_counters if Capabilities.of(subject).on_xla else dynamo_counters
    totals = [Totals(compiles=0, reads=0, fallbacks=[])]
    job.after_step = lambda: totals.append(counters())
    job.after_setup = lambda: totals[0].update({"reads": counters()["reads"]})
    train(subject, job)
    totals[-1] = counters()  # Work that was put off until after the last report belongs to the last step.
    return Counts(
        compiles=[after["compiles"] - before["compiles"] for before, after in pairwise(totals)],
        reads=[after["reads"] - before["reads"] for before, after in pairwise(totals)],
        reads_counted=counters is xla_counters,
        setup_reads=totals[0]["reads"],
        fallbacks=totals[-1]["fallbacks"],
        padding=max((step.log["padding_ratio"] for step in job.steps if "padding_ratio" in step.log), default=None),
    )
