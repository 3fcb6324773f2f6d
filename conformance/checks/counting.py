"""Counting what a run costs an XLA device or torch.compile. In a new process, so nothing is compiled already."""

import itertools
from typing import Any

from scenarios.kinds import Run

from ..api.declaration import declaration_of
from ..fixtures.runs import make_job, train
from ..subjects import device_of, load_subject
from ..trainium.watching import count_of, fallbacks


def dynamo_counters() -> dict[str, Any]:
    """Reads are not counted: nothing sees them on a CPU."""
    from torch._dynamo.utils import counters

    return {"compiles": counters["stats"]["unique_graphs"], "reads": 0, "fallbacks": sorted(counters["graph_break"])}


def xla_counters() -> dict[str, Any]:
    import torch_xla

    torch_xla._XLAC._xla_wait_device_ops([])
    compiles, reads = count_of("CompileTime"), count_of("TransferFromDeviceTime")
    return {"compiles": compiles, "reads": reads, "fallbacks": sorted(fallbacks())}


def count(subject_name: str, run: Run) -> dict[str, Any]:
    subject = load_subject(subject_name)
    job, _ = make_job(declaration_of(subject).applied_to(run), inspecting=False)
    counters = xla_counters if device_of(subject).startswith("xla") else dynamo_counters
    totals = [{"compiles": 0, "reads": 0}]
    job.after_step = lambda: totals.append(counters())
    train(subject, job)
    totals[-1] = counters()  # Work that was put off until after the last report belongs to the last step.
    per_step = {
        name: [after[name] - before[name] for before, after in itertools.pairwise(totals)]
        for name in ("compiles", "reads")
    }
    padding = [step.log["padding_ratio"] for step in job.steps if "padding_ratio" in step.log]
    return per_step | {"fallbacks": totals[-1]["fallbacks"], "padding": max(padding, default=None)}
