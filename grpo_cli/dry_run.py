"""grpo-train --dry_run: print the memory that each device would need, or the graphs that it would compile."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from neuron_impl.options import NeuronOptions
    from neuron_impl.topology import Topology

ASSUMED_PROMPT_LENGTH = 512
TRN1_SIZES = (1, 2, 8, 32)
TARGETS = ("trn1", "trn2")


@dataclass
class PlannedRun:
    model: Any  # On the meta device
    config: "NeuronOptions"
    layout: "Topology"
    prompt_length: int
    bf16: bool

    def heading(self) -> list[str]:
        assumed = "" if self.config.max_prompt_length else " (assumed: set --max_prompt_length)"
        return [
            f"Layout: {self.layout}, computing in {'bf16' if self.bf16 else 'fp32'}",
            f"Prompts of {self.prompt_length} tokens{assumed}, and completions of {self.config.max_completion_length}",
        ]


@contextmanager
def planned_run(model: str, peft_config: Any, options: dict[str, Any], devices: int | None) -> Iterator[PlannedRun]:
    """Inside this, the config takes the process for one of `devices`."""
    from accelerate.utils import patch_environment

    from neuron_impl.config import NeuronGRPOConfig, as_options
    from neuron_impl.dry_run.memory import empty_model
    from neuron_impl.topology import topology_of

    with patch_environment(WORLD_SIZE=devices) if devices else nullcontext():
        config = as_options(NeuronGRPOConfig(**options))
        prompt_length, bf16 = config.max_prompt_length or ASSUMED_PROMPT_LENGTH, config.bf16 in (None, True)
        yield PlannedRun(empty_model(model, peft_config, config), config, topology_of(config), prompt_length, bf16)


def dry_run(model: str, peft_config: Any, options: dict[str, Any], devices: int | None) -> str:
    from neuron_impl.dry_run.memory import estimate

    with planned_run(model, peft_config, options, devices) as run:
        found = estimate(run.model, run.config, run.prompt_length, run.bf16)

    def rows(sizes: dict[str, int]) -> list[str]:
        return [f"  {name:24}{in_units(size)}" for name, size in sizes.items() if size]

    lines = [*run.heading(), "On each device at all times:", *rows(found.resident)]
    for phase, sizes in found.phases.items():
        lines += [f"And during {phase}:", *rows(sizes)]
    if not run.config.max_cache_bytes:
        lines.append("The KV cache is counted at 2 GiB at most. On a GPU or TorchNeuron it grows into free memory.")
    return "\n".join([*lines, f"{'Peak, about':26}{in_units(found.peak)}, and what the libraries and the runtime take"])


def graph_report(
    model: str, peft_config: Any, options: dict[str, Any], devices: int | None, target: str
) -> tuple[str, bool]:
    """The report, and whether every graph keeps to the compiler's rules and seems to fit a core."""
    os.environ |= {"PJRT_DEVICE": "CPU", "XLA_DISABLE_FUNCTIONALIZATION": "1"}  # The second as on Neuron
    from conformance.trainium.compiler import compiler_violations, has_compiler
    from conformance.trainium.hlo import Graph
    from conformance.trainium.rules import violations
    from conformance.trainium.sizes import CORE_BYTES, described, size_of
    from conformance.trainium.watching import lines_recorded
    from neuron_impl.dry_run.graphs import graphs_of
    from neuron_impl.trainer.callbacks import PROGRAMS

    with planned_run(model, peft_config, options, devices) as run, lines_recorded():
        traced, layout = graphs_of(run.model, run.config, run.prompt_length, run.bf16), run.layout
    graphs = [Graph(text, PROGRAMS.get(name, name).capitalize(), proto) for name, text, proto in traced]
    found = [each for graph in graphs for each in violations(graph)]
    found += [each for graph in graphs if has_compiler() for each in compiler_violations(graph, target)]
    too_large = [graph.name for graph in graphs if size_of(graph).total_bytes > CORE_BYTES[target]]
    lines = [
        *run.heading(),
        *(described(graph, target) for graph in graphs),
        *(map(str, dict.fromkeys(found)) if found else ["No graph breaks a published rule of the compiler."]),
        *(f"{name} may not fit a core. Raise tensor_parallel_size, or lower max_row_tokens." for name in too_large),
    ]
    if target == "trn1" and (layout.processes not in TRN1_SIZES or layout.tensor_size not in TRN1_SIZES):
        lines.append("AWS documents groups of 1, 2, 8 and 32 cores on a trn1 host, and this layout has another.")
    return "\n".join(lines), not found and not too_large


def in_units(size: int) -> str:
    return f"{size / 2**30:7.2f} GiB" if size >= 2**30 else f"{size / 2**20:7.1f} MiB"
