"""Making a run on several devices: real processes joined by gloo, or one process with several XLA devices."""

import socket
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from scenarios.kinds import Run

from ..api.job import Job, Subject
from ..api.results import Mismatch, ScenarioError
from ..fixtures.models import new_folder
from ..fixtures.runs import Observation, observe
from ..subjects import device_of, load_subject
from ..trainium.narrowing import ThirtyTwoBits
from .processes import Environment, apart

AS_NEURON = {"XLA_DISABLE_FUNCTIONALIZATION": "1"}
COMPILE_SECONDS: list[float] = []  # Of each graph of the scenario that is being judged, for its report


def runs_apart(subject: Subject, run: Run) -> bool:
    """A process keeps a Neuron core until it ends, so a worker never opens one itself."""
    return run.devices > 1 or run.as_neuron or getattr(subject, "holds_cores", False)


def environments_for(run: Run, subject: Subject) -> list[Environment]:
    """What torchrun would set for each process."""
    base = AS_NEURON if run.as_neuron else {}
    if run.devices == 1:
        return [base]
    if getattr(subject, "spmd", False) and run.splits_weights and not run.as_neuron:
        return [{"CPU_NUM_DEVICES": str(run.devices)}]
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = base | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    shared |= {"WORLD_SIZE": str(run.devices), "LOCAL_WORLD_SIZE": str(run.devices), "OMP_NUM_THREADS": "1"}
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return [shared | {"RANK": str(n), "LOCAL_RANK": str(n), "GLOO_SOCKET_IFNAME": loopback} for n in range(run.devices)]


def observe_on_devices(subject: Subject, subject_name: str, run: Run) -> Observation:
    if not runs_apart(subject, run):
        return observe(subject, run)
    if not subject_name:
        raise ScenarioError("Other processes can load a subject only by its name, and none was given.")
    ranks = apart(observe_rank, (subject_name, run, str(new_folder())), environments_for(run, subject))
    first = ranks[0]
    COMPILE_SECONDS.extend(first.compile_seconds)
    for rank, other in enumerate(ranks):
        for index, (own, step) in enumerate(zip(first.steps, other.steps, strict=True)):
            for name, weight in own.weights.items():
                if not torch.equal(weight.nan_to_num(), step.weights[name].nan_to_num()):
                    raise Mismatch(
                        "update",
                        f"Step {index + 1}: rank {rank} has another {name} than rank 0.",
                        "The gradients were not summed over the ranks, or each rank clipped by its own norm.",
                    )
            own.held = {kind: max(share, step.held[kind]) for kind, share in own.held.items()}
    shares = ranks[:: run.options.get("tensor_parallel_size", 1)]
    rewarded = [[each for share in step for each in share] for step in zip(*(s.rewarded for s in shares), strict=True)]
    return replace(first, rewarded=rewarded)


def observe_rank(subject_name: str, run: Run, output_dir: str) -> Observation:
    gathered: list[int] = []

    def prepare(job: Job) -> None:
        job.output_dir = output_dir
        count_gathers(job, gathered.append)

    subject = load_subject(subject_name)
    with ThirtyTwoBits() if run.as_neuron else nullcontext():
        found = replace(observe(subject, run, prepare), gathered_bytes=gathered)
    if device_of(subject).startswith("xla"):
        from torch_xla.debug import metrics

        _, _, samples = metrics.metric_data("CompileTime") or (0, 0, ())
        found.compile_seconds = [round(nanoseconds / 1e9, 2) for _, nanoseconds in samples]
        if run.as_neuron and torch._is_functional_tensor(torch.zeros(1).to("xla")):
            raise ScenarioError("Functionalization could not be turned off.")
    return found


def count_gathers(job: Job, note: Callable[[int], None]) -> None:
    """Note the bytes that FSDP gathers from the end of one step to the rewards of the next, which is its sampling."""
    total, gather, reward = [0], dist.all_gather_into_tensor, job.reward_funcs[0]

    def counted(output_tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        total[0] += output_tensor.nbytes
        return gather(output_tensor, *args, **kwargs)

    def noting(*args: Any, **kwargs: Any) -> Any:
        note(total[0])
        return reward(*args, **kwargs)

    noting.__name__ = reward.__name__
    dist.all_gather_into_tensor, job.reward_funcs[0] = counted, noting
    job.after_step = lambda: total.__setitem__(0, 0)
