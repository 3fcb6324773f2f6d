"""Running a subject on several devices: ranks joined by gloo, or one SPMD process with several XLA devices."""

import socket
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from scenarios.kinds import Run

from ..api.capabilities import Capabilities
from ..api.job import Job, Step
from ..api.results import Mismatch, NotChecked, ScenarioError
from ..api.settings import Environment, Settings
from ..fixtures.folders import new_folder
from ..fixtures.observation import Observation
from ..fixtures.runs import observe
from ..private.torch import is_functionalized
from ..subjects import load_subject
from ..subjects.loaded import LoadedSubject
from ..trainium.cores import free_port
from ..trainium.counters import compile_seconds
from ..trainium.narrowing import ThirtyTwoBits
from .fitting import leave_out_options, with_reading
from .processes import run_in_processes

AS_NEURON = {"XLA_DISABLE_FUNCTIONALIZATION": "1"}
NO_COMPILE_CACHE = dict.fromkeys(("XLA_PERSISTENT_CACHE_PATH", "XLA_PERSISTENT_CACHE_READ_ONLY"))

T = TypeVar("T")


@dataclass
class Launcher:
    """Makes the runs of one scenario on a subject, in this process where that will do."""

    subject: LoadedSubject
    compile_seconds: list[float] = field(default_factory=list)  # Of each XLA graph that rank 0 has compiled

    def needs_processes(self, run: Run) -> bool:
        """A process keeps a Neuron core until it ends, so a worker never opens one itself."""
        return run.devices > 1 or run.as_neuron or self.subject.capabilities.holds_cores

    def observe(self, run: Run) -> Observation:
        adapter, declaration = self.subject.adapter, self.subject.declaration
        declaration.require_options(run)
        if self.needs_processes(run):
            found = self.observe_ranks(run)
        else:
            found = observe(adapter, run, partial(leave_out_options, self.subject))
        require_device(found.steps)
        return with_reading(found, declaration, run)

    def observe_ranks(self, run: Run) -> Observation:
        ranks = self.observations_of_ranks(run, str(new_folder()))
        self.compile_seconds += ranks[0].compile_seconds
        check_same_weights(ranks)
        return joined_ranks(ranks, run.options.get("tensor_parallel_size", 1))

    def observations_of_ranks(self, run: Run, output_dir: str) -> list[Observation]:
        return self.on_ranks(observe_rank, run, output_dir)

    def on_ranks(
        self, function: Callable[..., T], run: Run, *arguments: Any, extra: Environment | None = None
    ) -> list[T]:
        """Call `function(subject_name, run, *arguments)` in a new process for each rank, with `extra` variables."""
        if not self.subject.name:
            raise ScenarioError("Other processes can load a subject only by its name, and none was given.")
        environments = [{**each, **(extra or {})} for each in environments_for(run, self.subject.capabilities)]
        return run_in_processes(function, (self.subject.name, run, *arguments), environments)


def require_device(steps: list[Step]) -> None:
    """Or a subject that has stayed on the CPU would be reported as right on an accelerator."""
    wanted, used = Settings.current().device_type, {kind for step in steps for kind in step.devices}
    if wanted != "cpu" and used and wanted not in used:
        message = f"The weights that the subject reported were on {' and '.join(used)}, and not on {wanted}."
        raise NotChecked(message, "train on job.device, and report the weights as they are there")


def environments_for(run: Run, capabilities: Capabilities) -> list[Environment]:
    """What torchrun would set for each process."""
    base = AS_NEURON if run.as_neuron else {}
    if run.devices == 1:
        return [base]
    if run.splits_weights and not run.as_neuron and capabilities.spmd:
        return [{"CPU_NUM_DEVICES": str(run.devices)}]
    shared = base | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "OMP_NUM_THREADS": "1"}
    shared |= {"WORLD_SIZE": str(run.devices), "LOCAL_WORLD_SIZE": str(run.devices)}
    shared |= {"CUDA_VISIBLE_DEVICES": gpus} if (gpus := Settings.current().gpus) else {}
    shared["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(run.devices)]


def check_same_weights(ranks: list[Observation]) -> None:
    for rank, other in enumerate(ranks[1:], 1):
        for index, (first, step) in enumerate(zip(ranks[0].steps, other.steps, strict=True)):
            for name, weight in first.weights.items():
                if not torch.equal(weight.nan_to_num(), step.weights[name].nan_to_num()):
                    raise Mismatch(
                        "update",
                        f"Step {index + 1}: rank {rank} has another {name} than rank 0.",
                        "The gradients were not all-reduced, or each rank clipped by its local norm.",
                    )


def joined_ranks(ranks: list[Observation], tensor_parallel_size: int) -> Observation:
    """Rank 0's, with the completions of every data-parallel rank, and the largest shard of any rank."""
    steps = [
        replace(
            first,
            shard_fractions={
                kind: max(step.shard_fractions[kind] for step in (first, *others)) for kind in first.shard_fractions
            },
        )
        for first, *others in zip(*(rank.steps for rank in ranks), strict=True)
    ]
    by_step = zip(*(rank.rewarded for rank in ranks[::tensor_parallel_size]), strict=True)
    rewarded = [[each for local in step for each in local] for step in by_step]
    inputs = [each for rank in ranks[::tensor_parallel_size] for each in rank.reward_inputs]
    return replace(ranks[0], steps=steps, rewarded=rewarded, reward_inputs=sorted(inputs, key=lambda each: each.step))


def observe_rank(subject_name: str, run: Run, output_dir: str) -> Observation:
    gathered: list[int] = []

    def prepare(job: Job) -> None:
        job.output_dir = output_dir
        leave_out_options(LoadedSubject.of(subject), job)
        count_all_gathers(job, gathered.append)

    subject = load_subject(subject_name)
    on_xla = Capabilities.of(subject).on_xla
    with ThirtyTwoBits() if run.as_neuron and on_xla else nullcontext():
        found = replace(observe(subject, run, prepare), gathered_bytes=gathered)
    if on_xla:
        found.compile_seconds = compile_seconds()
        if run.as_neuron and is_functionalized(torch.zeros(1).to("xla")):
            raise ScenarioError("Functionalization could not be turned off.")
    return found


def count_all_gathers(job: Job, record: Callable[[int], None]) -> None:
    """Record the bytes that FSDP all-gathers from the end of one step to the rewards of the next: its sampling."""
    total = 0

    def counted(all_gather: Callable[..., Any], output_tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        nonlocal total
        total += output_tensor.nbytes
        return all_gather(output_tensor, *args, **kwargs)

    def reset() -> None:
        nonlocal total
        total = 0

    for name in {"all_gather_into_tensor", "all_gather_single"} & set(dir(dist)):  # By the release of torch
        setattr(dist, name, partial(counted, getattr(dist, name)))
    job.before_rewards, job.after_step = lambda: record(total), reset
