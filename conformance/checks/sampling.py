"""Checking sampled tokens against the policy that should have sampled them.

Each token is turned into its quantile in the distribution at its position, likeliest token first. If the sampler
is right these are independent and uniform, whatever the contexts were, and the Dvoretzky-Kiefer-Wolfowitz inequality
bounds their distance from uniform.
"""

import math
from collections import Counter
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from scenarios.kinds import Distribution, Run

from ..api.results import Finding, Mismatch, ScenarioError
from ..fixtures.observation import Observation, Sequences
from ..fixtures.runs import make_job, pristine_model
from ..launch.distributed import Launcher
from ..oracle import load as oracle

FALSE_ALARM_RATE = 1e-6
# A token this near a cut-off may fall on either side of it in fp32.
CUT_OFF_MARGIN = 1e-4
FILTERS = ("temperature", "top_k", "top_p", "min_p")
STALE = "The sampler's weights are stale: it is not synced after an update."


def check_distribution(scenario: Distribution, launcher: Launcher) -> Finding:
    run = launcher.subject.declaration.applied_to(scenario.run)
    found = launcher.observe(run)
    gathers = gathers_per_rollout(scenario, found, launcher.subject.capabilities.gathers_in_graphs)
    model, findings = exact_policy(run), []
    drawn: Counter[Sequences] = Counter()
    # A control that differs in a filter which the subject has fixed may be the subject's own setting.
    has_fixed_filter = launcher.subject.declaration.fixed.keys() & set(FILTERS)
    for index, sequences in enumerate(found.rewarded):
        check_count(sequences, run)
        check_endings(sequences, run)
        logits_NV, tokens_N = logits_at_tokens(model, found.weights_before(index), sequences)
        finding = fit(logits_NV, tokens_N, run.options)
        moved = index and run.options["learning_rate"]
        stale = fit(logits_at_tokens(model, found.start, sequences)[0], tokens_N, run.options) if moved else None
        if finding.fails:
            is_stale = stale and not stale.fails
            finding.message = f"Step {index + 1}: {finding.message}"
            finding.message += " They fit the weights that the run began with." if is_stale else ""
            finding.cause = STALE if is_stale else inherited_settings(run)
            return finding
        drawn.update(sequences)
        check_independent(sequences, drawn, logits_NV, tokens_N, run.options)
        if stale and not stale.fails:
            raise ScenarioError("The update was too small to tell fresh weights from stale ones.")
        for name, wrong in scenario.controls.items():
            if not has_fixed_filter and fit(logits_NV, tokens_N, {**run.options, **wrong}).excess <= 1:
                raise Mismatch("sampling", f"Step {index + 1}: the tokens fit {name} ({dict(wrong)}) just as well.")
        findings.append(Finding("sampling", finding.error, finding.bound, gathers.message, {"tokens": len(tokens_N)}))
    if gathers.fails:
        return gathers
    return replace(max(findings, key=lambda finding: finding.excess), not_checked=gathers.not_checked)


def check_sampled(run: Run, found: Observation) -> Finding:
    """Of a run that is not about sampling, and has few tokens. Those of all its steps are taken together."""
    model, parts = exact_policy(run), []
    for index, sequences in enumerate(found.rewarded):
        check_endings(sequences, run)
        parts += [logits_at_tokens(model, found.weights_before(index), sequences)] if sequences else []
    if not parts:
        raise Mismatch("masks", "No completion was rewarded.")
    logits_NV, tokens_N = map(torch.cat, zip(*parts, strict=True))
    finding = fit(logits_NV, tokens_N, run.options)
    if finding.fails:
        everything = [each for sequences in found.rewarded for each in sequences]
        stale_NV = logits_at_tokens(model, found.start, everything)[0]
        finding.cause = inherited_settings(run) or likeliest_cause(logits_NV, stale_NV, tokens_N, run.options)
    return finding


def likeliest_cause(logits_NV: Tensor, stale_NV: Tensor, tokens_N: Tensor, options: Mapping[str, Any]) -> str:
    """Few tokens fit many samplers. Of those that they fit, the one that makes them likeliest."""
    samplers = {STALE: stale_NV} | {
        f"The tokens fit a temperature near {options['temperature'] * factor:.2g}.": logits_NV / factor
        for factor in (0.25, 0.4, 0.6, 0.8, 1.25, 1.7, 2.5)
    }

    def log_likelihood(cause: str) -> float:
        filters = (options["temperature"], options["top_k"], options["top_p"], options.get("min_p"))
        probs_NV = oracle.module("sampling").next_token_probs(samplers[cause], *filters)
        return probs_NV.gather(1, tokens_N[:, None]).log().sum().item()

    fitting = [cause for cause, each_NV in samplers.items() if not fit(each_NV, tokens_N, options).fails]
    return max(fitting, key=log_likelihood, default="")


def exact_policy(run: Run) -> Any:
    return deepcopy(pristine_model(make_job(run)[0])).double()


def inherited_settings(run: Run) -> str:
    names = ", ".join(name for name, _ in run.model.generation if name != "do_sample")
    return names and f"The checkpoint's generation config sets {names}, and the run does not ask for that."


def gathers_per_rollout(scenario: Distribution, found: Observation, in_graphs: bool) -> Finding:
    if scenario.most_gathers is None:
        return Finding("gathers", 0, 0, "")
    if in_graphs:
        return Finding("gathers", 0, 0, "", not_checked={"gathers": "Those inside a compiled graph cannot be counted."})
    most, weights = max(found.gathered_bytes, default=0), 4 * sum(each.numel() for each in found.start.values())
    text = f"Sampling all-gathered {most:,} bytes in a rollout, for weights of {weights:,}."
    return Finding("gathers", most / weights if most else None, scenario.most_gathers, text)


def check_count(sequences: list[Sequences], run: Run) -> None:
    options = run.plainly().options
    expected = options["per_device_train_batch_size"] * options["gradient_accumulation_steps"]
    if len(sequences) != expected:
        raise Mismatch("sampling", f"{len(sequences)} completions were rewarded in a step, not {expected}.")


def check_endings(sequences: list[Sequences], run: Run) -> None:
    length, stop_ids = run.options["max_completion_length"], run.stop_ids
    for _, tokens in sequences:
        ends_well = len(tokens) == length or (0 < len(tokens) < length and tokens[-1] in stop_ids)
        if not ends_well or stop_ids & set(tokens[:-1]):
            raise Mismatch("masks", f"{list(tokens)} ends neither at its first stop token nor after {length} tokens.")


def check_independent(
    sequences: list[Sequences],
    drawn: Counter[Sequences],
    logits_NV: Tensor,
    tokens_N: Tensor,
    options: Mapping[str, Any],
) -> None:
    """Among n independent completions, one with a probability under p comes twice with a chance under n * n * p."""
    filters = (options["temperature"], options["top_k"], options["top_p"], options.get("min_p"))
    probs_N = oracle.module("sampling").next_token_probs(logits_NV, *filters).gather(1, tokens_N[:, None])[:, 0]
    probs_N = probs_N.masked_fill(probs_N == 0, 1)  # On a cut-off, where it was let through
    for sequence, probs in zip(sequences, probs_N.split([len(tokens) for _, tokens in sequences]), strict=True):
        if drawn[sequence] > 1 and probs.prod() * drawn.total() ** 2 < FALSE_ALARM_RATE:
            raise Mismatch(
                "sampling",
                f"A completion with a probability of {probs.prod():.0e} was drawn {drawn[sequence]} times, "
                "so random numbers are shared within a group or between steps.",
            )


@torch.no_grad()
def logits_at_tokens(model: Any, weights: dict[str, Tensor], sequences: list[Sequences]) -> tuple[Tensor, Tensor]:
    for name, weight in model.named_parameters():
        weight.copy_(weights[name])
    ids = [torch.tensor(prompt + tokens) for prompt, tokens in sequences]
    with oracle.module("logprobs").Float64():
        logits_BLV = model(input_ids=torch.nn.utils.rnn.pad_sequence(ids, batch_first=True), use_cache=False).logits
    completions = [
        logits_LV[len(prompt) - 1 :][: len(tokens)]
        for logits_LV, (prompt, tokens) in zip(logits_BLV, sequences, strict=True)
    ]
    return torch.cat(completions), torch.tensor([token for _, tokens in sequences for token in tokens])


def fit(logits_NV: Tensor, tokens_N: Tensor, options: Mapping[str, Any]) -> Finding:
    next_token_probs = oracle.module("sampling").next_token_probs
    temperature, top_k, top_p, min_p = options["temperature"], options["top_k"], options["top_p"], options.get("min_p")
    sampled_N1 = logits_NV.gather(1, tokens_N[:, None])

    wider_NV = next_token_probs(logits_NV, temperature, top_k, top_p + CUT_OFF_MARGIN, min_p)
    lowest_N1 = logits_NV.masked_fill(wider_NV == 0, math.inf).amin(1, keepdim=True)
    floor_N1 = logits_NV.amax(1, keepdim=True) + temperature * math.log(min_p or 1e-300)
    near_min_p_N1 = (sampled_N1 - floor_N1).abs() < CUT_OFF_MARGIN
    if outside := int(((sampled_N1 < lowest_N1 - CUT_OFF_MARGIN) & ~near_min_p_N1).sum()):
        return Finding(
            "sampling", None, None, f"{outside} of {len(tokens_N)} tokens lie outside what the filters keep."
        )

    probs_NV = next_token_probs(logits_NV, temperature, top_k, top_p, min_p)
    jitter_N = torch.rand(len(tokens_N), generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    quantiles_N = (probs_NV * (logits_NV > sampled_N1)).sum(1) + jitter_N * probs_NV.gather(1, tokens_N[:, None])[:, 0]
    count = len(quantiles_N)
    distance = (quantiles_N.sort().values - (torch.arange(count) + 0.5) / count).abs().max().item() + 0.5 / count
    bound = math.sqrt(math.log(2 / FALSE_ALARM_RATE) / (2 * count))
    lean = "likelier" if quantiles_N.mean() < 0.5 else "rarer"
    return Finding(
        "sampling", distance, bound, f"{count} tokens do not follow the policy, and lean to its {lean} ones."
    )
