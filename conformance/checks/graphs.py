"""Judging a graphs scenario."""

from typing import Any

from scenarios.kinds import Graphs, Run

from ..api.job import Subject, Unsupported
from ..api.results import Crash, Finding, Mismatch, ScenarioError
from ..fixtures.vllm.proxy import served_if_needed
from ..launch.distributed import environments_for
from ..launch.processes import apart
from ..subjects import device_of
from .counting import count

CONTRAST = "reference-xla"
NO_COMPILE_CACHE = dict.fromkeys(("XLA_PERSISTENT_CACHE_PATH", "XLA_PERSISTENT_CACHE_READ_ONLY"))


def judge_graphs(scenario: Graphs, subject: Subject, subject_name: str) -> Finding:
    def count_apart(name: str, run: Run) -> dict[str, Any]:
        """The counts of the rank that compiled the most."""
        environments = [{**own, **NO_COMPILE_CACHE} for own in environments_for(run, subject)]
        return max(apart(count, (name, run), environments), key=lambda counts: sum(counts["compiles"]))

    if not device_of(subject).startswith(("xla", "compile")):
        raise Unsupported("Graphs are counted on XLA devices and under torch.compile only.")
    with served_if_needed(scenario.run) as (run, _):
        counts = count_apart(subject_name, run)
    failure = first_excess(scenario, counts)
    finding = failure or Finding("compiles", sum(counts["compiles"]), scenario.most_graphs, "")
    finding.message, finding.details = f"{finding.message} {describe(counts)}".strip(), counts
    if scenario.contrast and not failure and device_of(subject) == "xla:CPU":
        try:
            contrast = count_apart(CONTRAST, scenario.contrast)
        except (Crash, Mismatch) as error:
            raise ScenarioError(f"The reference could not run on this device: {error}") from error
        if not first_excess(scenario, contrast):
            raise ScenarioError("The eager reference stays within the limits too, so they show nothing.")
        length = scenario.contrast.options["max_completion_length"]
        finding.message += f" The eager reference on this device, with {length} tokens a step: {describe(contrast)}"
        finding.details = counts | {"reference": contrast}
    return finding


def first_excess(scenario: Graphs, counts: dict[str, Any]) -> Finding | None:
    compiles, warm = counts["compiles"], scenario.warm_steps
    reads, most_reads = counts["reads"], scenario.most_reads_per_step
    if not sum(compiles):
        return Finding("compiles", None, None, "Nothing was compiled, so the run was eager or used a compile cache.")
    findings = [
        Finding("compiles", sum(compiles[warm:]), 0, f"Graphs were compiled after step {warm}."),
        Finding("compiles", sum(compiles), scenario.most_graphs, "Too many graphs were compiled."),
        Finding("fallbacks", len(counts["fallbacks"]), 0, "Operators fell back to the host, or broke the graph."),
        Finding("reads", max(reads[warm:], default=0), most_reads, "A step read the device too often."),
        Finding("reads", max(reads), scenario.most_reads_in_warm_up or most_reads, "A step read the device too often."),
        Finding("padding", counts["padding"] or 0, scenario.most_padding, "A step computed too much padding."),
    ]
    return next((finding for finding in findings if finding.excess > 1), None)


def describe(counts: dict[str, Any]) -> str:
    compiles, reads = (" ".join(map(str, counts[name])) for name in ("compiles", "reads"))
    padding = "not reported" if counts["padding"] is None else f"at most {counts['padding']:.0%}"
    fallbacks = ", ".join(counts["fallbacks"]) or "none"
    return f"Compiles by step {compiles}; reads {reads}; fallbacks {fallbacks}; padding {padding}."
