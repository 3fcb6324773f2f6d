"""Judging the evaluations of a run. That they leave its training alone shows in the updates."""

import math
from collections import Counter
from collections.abc import Iterator
from statistics import fmean

from scenarios.kinds import Run
from scenarios.rewards import REWARDS
from scenarios.vocabulary import plain_text

from ..api.results import Finding
from ..fixtures.dataset import rows_of
from ..fixtures.observation import Observation, RewardInput
from .stages import FLOORS


def evaluation_findings(run: Run, found: Observation) -> Iterator[Finding]:
    """Only those that fail."""
    options, keys = run.options, [row["key"] for row in rows_of(run)[-run.recording.held_out :]]
    due = [0] * options.get("eval_on_start", False)
    due += [step for step in range(1, run.steps + 1) if step >= options.get("eval_delay", 0)]
    if (made := [step for step, _ in found.evaluations]) != due:
        yield Finding("evaluation", None, None, f"The run was evaluated after the steps {made}, and not {due}.")
        return
    size = options.get("num_generations_eval") or options["num_generations"]
    for step, log in found.evaluations:
        given = [each for each in found.reward_inputs if each.step == step and each.key in keys]
        counts, where = Counter(each.key for each in given), f"The evaluation after step {step}"
        if counts != dict.fromkeys(keys, size):
            message = f"{where} rewarded {[counts[key] for key in keys]} completions of its rows, not {size} of each."
            yield Finding("evaluation", None, None, message)
            return
        for name, right in metrics_of(run, given).items():
            if name not in log and name != "eval_reward":
                continue
            error, bound = abs(log.get(name, math.nan) - right), FLOORS["fp32"] * max(abs(right), 1)
            if not error <= bound:
                batch = options["per_device_eval_batch_size"]
                by_batch = [metrics_of(run, given[start : start + batch]) for start in range(0, len(given), batch)]
                mean_of_means = fmean(each[name] for each in by_batch if name in each)
                is_by_batch = abs(log.get(name, math.nan) - mean_of_means) <= bound
                cause = "It is the mean of each batch's mean, though the batches differ in size." * is_by_batch
                message = f"{where}: {name} is {log.get(name, math.nan):.7g}, and should be {right:.7g}."
                yield Finding("evaluation", error, bound, message, cause=cause)


def metrics_of(run: Run, given: list[RewardInput]) -> dict[str, float]:
    """The means over these completions. One that no function scores is in none."""
    metrics = {} if run.recording.tools else {"eval_completions/mean_length": fmean(len(each.ids) for each in given)}
    names = run.rewards
    scores = [[REWARDS[name](plain_text(each.ids), each.key) for name in names] for each in given]
    for name, column in zip(names, zip(*scores, strict=True), strict=True):
        if not run.one_reward_name and (scored := [score for score in column if score is not None]):
            metrics[f"eval_rewards/{name}/mean"] = fmean(scored)
    weights = run.options.get("reward_weights") or [1] * len(names)
    totals = [
        sum(weight * (score or 0) for weight, score in zip(weights, row, strict=False))
        for row in scores
        if any(score is not None for score in row)
    ]
    if totals:
        metrics = {"eval_reward": fmean(totals)} | metrics
    metrics["eval_pass@1"] = sum(total >= run.options.get("eval_pass_threshold", 1) for total in totals) / len(given)
    return metrics
