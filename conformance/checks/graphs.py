"""Checking a run's compiles, CPU fallbacks, device reads and padding against a scenario's limits."""

from dataclasses import replace
from functools import partial

from scenarios.kinds import Graphs, Run

from ..api.results import Crash, Finding, Mismatch, ScenarioError
from ..fixtures.vllm.proxy import served_if_needed
from ..launch.distributed import NO_COMPILE_CACHE, Launcher
from .counting import Counts, count

CONTRAST = "reference-xla"
MOST_SETUP_READS = 1  # For a trainer to check its model on the device


def check_graphs(scenario: Graphs, launcher: Launcher) -> Finding:
    if scenario.contrast and launcher.subject.capabilities.compiles_each_token:
        scenario = replace(scenario, run=scenario.contrast)
    capabilities = launcher.subject.capabilities
    with served_if_needed(scenario.run) as (run, _):
        counts = counts_of_busiest_rank(launcher, run)
    failure = first_excess(scenario, counts)
    compiles = Finding("compiles", sum(counts["compiles"]), scenario.most_graphs, "")
    finding = failure or (compiles if counts["compiles_counted"] else Finding("fallbacks", 0, 0, ""))
    finding.message, finding.details = (
        f"{finding.message} {describe(counts, scenario.warm_steps)}".strip(),
        dict(counts),
    )
    finding.not_checked = not_counted(counts, scenario.warm_steps)
    if scenario.contrast and not failure and capabilities.on_xla_cpu:
        try:
            contrast = counts_of_busiest_rank(Launcher(replace(launcher.subject, name=CONTRAST)), scenario.contrast)
        except (Crash, Mismatch) as error:
            raise ScenarioError(f"The reference could not run on this device: {error}") from error
        if not first_excess(scenario, contrast):
            raise ScenarioError("The eager reference stays within the limits too, so they show nothing.")
        length = scenario.contrast.options["max_completion_length"]
        described = describe(contrast, scenario.warm_steps)
        finding.message += f" The eager reference on this device, with {length} tokens a step: {described}"
        finding.details["reference"] = contrast
    return finding


def counts_of_busiest_rank(launcher: Launcher, run: Run) -> Counts:
    by_rank = launcher.on_ranks(partial(count, with_padding=True), run, extra=NO_COMPILE_CACHE)
    return max(by_rank, key=lambda counts: sum(counts["compiles"]))


def first_excess(scenario: Graphs, counts: Counts) -> Finding | None:
    compiles, warm = counts["compiles"], scenario.warm_steps
    reads, most_reads = counts["reads"], scenario.most_reads_per_step
    if counts["compiles_counted"] and not sum(compiles):
        return Finding("compiles", None, None, "Nothing was compiled, so the run was eager or used a compile cache.")
    findings = [
        Finding("compiles", sum(compiles[warm:]), 0, f"Graphs were compiled after step {warm}."),
        Finding("compiles", sum(compiles), scenario.most_graphs, "Too many graphs were compiled."),
        Finding("fallbacks", len(counts["fallbacks"]), 0, "Operators fell back to the host, or broke the graph."),
        Finding("reads", max(reads[warm:], default=0), most_reads, "A step read the device too often."),
        Finding("reads", max(reads), scenario.most_reads_in_warm_up or most_reads, "A step read the device too often."),
        Finding("reads", counts["setup_reads"], MOST_SETUP_READS, "Building the trainer read the device too often."),
        Finding("padding", most_padding(counts, warm) or 0, scenario.most_padding, "A step computed too much padding."),
    ]
    return next((finding for finding in findings if finding.fails), None)


def largest_known(shares: list[float | None]) -> float | None:
    return max((each for each in shares if each is not None), default=None)


def measured_padding(counts: Counts, warm_steps: int) -> float | None:
    """A warm-up may run on made-up tokens, so its steps are left out."""
    return largest_known(counts["padding_by_step"][warm_steps:])


def most_padding(counts: Counts, warm_steps: int) -> float | None:
    return largest_known([counts["padding"], measured_padding(counts, warm_steps)])


def not_counted(counts: Counts, warm_steps: int) -> dict[str, str]:
    logged = "the subject logs no padding_ratio" if counts["padding"] is None else "the figure is the subject's own"
    unseen = {"padding": f"No ids were seen at the embedding layer of job.load_model(), and {logged}."}
    padding = unseen if measured_padding(counts, warm_steps) is None else {}
    reads = (
        {}
        if counts["reads_counted"]
        else {"reads": "Reads are counted on XLA, and on the stand-in device if no activation is copied to the host."}
    )
    compiles = {} if counts["compiles_counted"] else {"compiles": "In eager mode, no compiles are counted."}
    return compiles | reads | padding


def describe(counts: Counts, warm_steps: int) -> str:
    compiles, reads = (" ".join(map(str, each)) for each in (counts["compiles"], counts["reads"]))
    compiles = compiles if counts["compiles_counted"] else "not counted"
    reads = reads if counts["reads_counted"] else "not counted"
    padding = "not reported" if (share := most_padding(counts, warm_steps)) is None else f"at most {share:.0%}"
    fallbacks = ", ".join(counts["fallbacks"]) or "none"
    return f"Compiles by step {compiles}; reads {reads}; fallbacks {fallbacks}; padding {padding}."
