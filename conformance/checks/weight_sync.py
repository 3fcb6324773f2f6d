"""Checking a run that samples from a server, by what the server gave and was sent."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from scenarios.kinds import Refusal, Run, Sync

from ..api.job import Subject
from ..api.results import Crash, Finding, Mismatch, ScenarioError
from ..fixtures.folders import new_folder
from ..fixtures.observation import Observation
from ..fixtures.runs import make_job, pristine_model, train
from ..fixtures.vllm.fake_server import FakeVllm, processed_log_probs
from ..fixtures.vllm.faults import FaultInjector
from ..fixtures.vllm.proxy import served
from ..fixtures.vllm.traffic import Traffic
from ..launch.distributed import Launcher, require_device
from ..subjects import load_subject
from ..subjects.declarations import declaration_of
from .parity import check_observation
from .sampling import check_endings, logits_at_tokens

BOUND = 1e-4  # On each token's log-prob, between the engine in fp32 and the policy in fp64
LEAST_MOVE = 0.1  # Of some log-prob between two rollouts, or stale weights might pass
GAP = "sampling/sampling_logp_difference/max"
MOST_KEPT = 2  # Versions: the one in use, and the next


def check_sync(scenario: Sync, launcher: Launcher) -> Finding:
    declaration, is_ours = launcher.subject.declaration, launcher.subject.capabilities.has_our_client
    with served(declaration.applied_to(scenario.run), scenario.trouble) as (run, injector):
        try:
            found = launcher.observe(run)
        except Crash as crash:
            check_names(injector)
            if injector.was_triggered:
                raise Mismatch("recovery", f"The run did not survive a transient fault. {crash}") from crash
            raise
    check_names(injector)
    check_frozen(run, found)
    agreement = max(agreements(run, found, injector.traffic, is_ours), key=lambda finding: finding.excess)
    if agreement.fails:
        return agreement
    check_traffic(scenario, injector, is_ours)

    def replayed(live: Run) -> Run:
        answers = tuple((*each, injector.traffic.log_probs[each]) for step in found.rewarded for each in step)
        return live.but(live=False, recording=replace(live.recording, answers=answers))

    controls = {name: replayed(control) for name, control in scenario.controls.items()}
    scenario = replace(scenario, same_as=replayed(scenario.run), controls=controls)
    finding = check_observation(scenario, declaration, found, [agreement])
    finding.details["sync_error"] = agreement.error
    finding.details["reloads"] = injector.traffic.reloads
    finding.details["adapters"] = len(injector.traffic.adapters)
    return finding


def check_names(injector: FaultInjector) -> None:
    if isinstance(injector.engine, FakeVllm) and (wrong := injector.engine.wrong_names):
        raise Mismatch(
            "sync",
            f"The engine was sent the wrong weights: {wrong[0]}.",
            "vLLM may load these without an error. Send each unsharded, under the name that the bare model gives it.",
        )


def check_frozen(run: Run, found: Observation) -> None:
    weights = dict(pristine_model(make_job(run)[0]).named_parameters())
    for index, step in enumerate(found.steps):
        for name in (name for name in found.start if name in weights and not weights[name].requires_grad):
            if name in step.weights and not torch.equal(step.weights[name], found.start[name]):
                cause = "Merging an adapter into the live model and unmerging it rounds twice. Merge a copy."
                raise Mismatch("sync", f"Step {index + 1}: the frozen {name} has changed.", cause)


def agreements(run: Run, found: Observation, traffic: Traffic, logs_gap: bool) -> Iterator[Finding]:
    """For each rollout, how far the engine's log-probs are from those of the weights that it should have held."""
    model = make_job(replace(run, model=replace(run.model, wrappers=())))[0].load_model().double().eval()
    rollouts = [index for index, sequences in enumerate(found.rewarded) if sequences]
    lag, least_move = int(run.options.get("vllm_overlap", False)), torch.inf
    if len(rollouts) < 2 + lag:
        raise Mismatch("masks", f"Only {len(rollouts)} rollouts were rewarded.")
    for number, index in enumerate(rollouts):
        sequences = found.rewarded[index]
        check_endings(sequences, run)
        if not all(each in traffic.log_probs for each in sequences):
            raise Mismatch("sync", f"Step {index + 1}: a completion was rewarded that the server never gave.")
        given_N = torch.tensor([value for each in sequences for value in traffic.log_probs[each]], dtype=torch.float64)

        def gap_N(step: int, options: Any = run.options, sequences: Any = sequences, given_N: Any = given_N) -> Tensor:
            logits_NV, tokens_N = logits_at_tokens(model, found.weights_before(step), sequences)
            return (processed_log_probs(logits_NV, options).gather(1, tokens_N[:, None])[:, 0] - given_N).abs()

        due = rollouts[max(number - lag, 0)]
        gaps = {step: gap_N(step).max().item() for step in rollouts[: number + 1]}
        if not (error := gaps.pop(due)) <= BOUND:
            causes = [f"They are those of the weights before step {step + 1}." for step in gaps if gaps[step] <= BOUND]
            if gap_N(due, {}).max() <= BOUND:
                causes.append("They are those from before the temperature and the filters.")
            message = f"Step {index + 1}: the server's log-probs are not those of the weights before step {due + 1}."
            yield Finding("sync", error if error < torch.inf else None, BOUND, message, cause=" ".join(causes[:1]))
            return
        least_move = min([least_move, *gaps.values()])
        logged = found.steps[index].log.get(GAP)
        if logs_gap if logged is None else due == index and not logged <= 2 * BOUND:
            cause = "The trainer's log-probs leave out the filters that the server's include." if logged else ""
            raise Mismatch("metrics", f"Step {index + 1}: {GAP} is {logged}, for a gap of {error:.2g}.", cause)
        yield Finding("sync", error, BOUND, "")
    if least_move < LEAST_MOVE:
        raise ScenarioError(f"A step moved log-probs by only {least_move:.2g}, so stale weights might pass.")


def check_traffic(scenario: Sync, injector: FaultInjector, is_ours: bool) -> None:
    traffic = injector.traffic
    if scenario.trouble and not injector.was_triggered:
        raise ScenarioError("The subject made no call that could trigger the fault.")
    if injector.was_waited_for:
        raise Mismatch("recovery", "A request that hung was not given up on after vllm_request_timeout.")
    faults = {
        "An adapter's name was used for two versions. vLLM keys its prefix cache by that name.": (
            len(set(traffic.adapters)) < len(traffic.adapters)
        ),
        f"{traffic.most_loaded} adapters were loaded at once. Unload the old.": traffic.most_loaded > MOST_KEPT,
    }
    if is_ours:
        faults["Every weight was sent, where the adapter would do."] = scenario.sends_adapter and bool(traffic.reloads)
        kept = traffic.most_folders
        faults[f"The files of {kept} versions were kept. Remove the old."] = kept > MOST_KEPT
    for message in (message for message, is_found in faults.items() if is_found):
        raise Mismatch("sync", message)


def attempt(subject: Subject | str, run: Run, output_dir: str) -> tuple[int, Crash | None]:
    """The steps that were taken, and the error that ended the run."""
    subject = load_subject(subject) if isinstance(subject, str) else subject
    job = replace(make_job(run)[0], output_dir=output_dir)
    job.options = declaration_of(subject).given(job.options)
    error = None
    try:
        train(subject, job)
    except Crash as crash:
        error = crash
    require_device(job.steps)
    return len(job.steps), error


def check_refusal(scenario: Refusal, launcher: Launcher) -> Finding:
    allowed, folder = scenario.trouble.after_rollouts, str(new_folder())
    with served(launcher.subject.declaration.applied_to(scenario.run), scenario.trouble) as (run, injector):
        if launcher.needs_processes(run):
            ((steps, error),) = launcher.on_ranks(attempt, run, folder)
        else:
            steps, error = attempt(launcher.subject.adapter, run, folder)
    if error and (not injector.was_triggered or steps < allowed):
        raise error
    if not error or steps > allowed:
        raise Mismatch("refusal", f"The run took {steps} steps, where it had to stop after {allowed}.")
    if not launcher.subject.capabilities.has_our_client:
        return Finding("refusal", 0, 0, "")
    if scenario.names.lower() not in str(error).lower():
        raise Mismatch("refusal", f"The run stopped, with an error that does not name {scenario.names}. {error}")
    if allowed and not Path(folder, f"checkpoint-{allowed}").is_dir():
        raise Mismatch("refusal", f"The run stopped without saving checkpoint-{allowed}.")
    return Finding("refusal", 0, 0, "")
