"""Judging what surrounds the updates: what the rewards were given, the order of the rows, and evaluations."""

import math
from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import Any

from scenarios.kinds import Run
from scenarios.recordings import RecordedPrompt

from ..api.results import Finding
from ..fixtures.bpe import bpe_tokenizer
from ..fixtures.dataset import COLUMNS, recorded_prompts, rows_of, without_nones
from ..fixtures.episodes import RETOKENISED, episodes_of, with_observation
from ..fixtures.observation import Observation, RewardInput
from ..fixtures.tokens import contrasted, shown
from ..oracle import load as oracle
from ..oracle.rewards import completion_of
from .evaluation import evaluation_findings

FALSE_ALARM_RATE = 1e-6


def input_findings(run: Run, found: Observation) -> Iterator[Finding]:
    """Only those that fail."""
    if run.recording.plans:
        yield from (finding for given in found.reward_inputs for finding in episode_findings(run, given))
    elif run.model.tokenizer:
        rows, prompts = rows_of(run), recorded_prompts(run)
        for given in found.reward_inputs:
            if not run.live and not run.recording.tools:
                yield from spelling_findings(run, given, prompts[given.key])
            yield from reward_input_findings(run, given, rows[given.key], prompts[given.key])
    if run.options["shuffle_dataset"] and not run.streamed:
        yield from order_findings(run, found)
    if run.recording.held_out:
        yield from evaluation_findings(run, found)


def episode_findings(run: Run, given: RewardInput) -> Iterator[Finding]:
    tokenizer, step = bpe_tokenizer(run.model), f"Step {given.step + 1}"
    group = episodes_of(run)[given.key]
    episode = max(group, key=lambda each: SequenceMatcher(None, each.tokens, given.ids, autojunk=False).ratio())
    if (right := tuple(episode.tokens)) != given.ids:
        cause = RETOKENISED if tokenizer.decode(right) == tokenizer.decode(given.ids) else ""
        if right[: len(given.ids)] == given.ids:
            cause = "The episode ends before it should."
        yield Finding(
            "masks",
            None,
            None,
            f"{step}: an episode is {', not '.join(contrasted(given.ids, right, tokenizer))}.",
            cause=cause,
        )
    prompt = (
        with_observation(episode.prompt.prompt, given.key) if run.recording.has_environment else episode.prompt.prompt
    )
    for name, value in {"completions": episode.messages, "prompts": prompt}.items():
        if (passed := without_nones(given.arguments.get(name))) != value:
            message = f"{step}: in `{name}`, a reward was given {passed!r:.300}, not {value!r:.300}."
            yield Finding("rewards", None, None, message, cause="A reward gets the prompt, and every message after it.")


def spelling_findings(run: Run, given: RewardInput, prompt: RecordedPrompt) -> Iterator[Finding]:
    """Any other change to the sampled tokens shows when the run is compared with the oracle's."""
    decode, cut = bpe_tokenizer(run.model).decode, oracle.module("sampling").cut_at_stop
    if list(given.ids) in (sampled := [cut(list(raw), run.stop_ids) for raw in prompt.completions]):
        return
    for ids in sampled:
        if (extra := given.ids[: -len(ids)]) and given.ids == (*prompt.ids[-len(extra) :], *ids):
            message = f"Step {given.step + 1}: a completion begins with {decode(extra)!r:.200}, which was not sampled."
            yield Finding("masks", None, None, message, cause="The end of the prompt is taken for the model's reply.")
        if (text := decode(ids)) == decode(given.ids):
            spellings = f"was sampled as {shown(tuple(ids))}, and became {shown(given.ids)}"
            message = f"Step {given.step + 1}: {text!r:.200} {spellings}."
            yield Finding("masks", None, None, message, cause="The completion is decoded and tokenised again.")


def reward_input_findings(
    run: Run, given: RewardInput, row: dict[str, Any], prompt: RecordedPrompt
) -> Iterator[Finding]:
    tokenizer, ids = bpe_tokenizer(run.model), list(given.ids)
    completion = completion_of(tokenizer, row["prompt"], list(prompt.ids), ids, parses=run.algorithm == "grpo")
    right = {"completions": completion, "prompts": row["prompt"], **{name: row[name] for name in COLUMNS}}
    right |= {"global_step": given.step} if "global_step" in given.arguments else {}
    for name, value in right.items():
        if (passed := without_nones(given.arguments.get(name))) != without_nones(value):
            message = f"Step {given.step + 1}: in `{name}`, a reward was given {passed!r:.300}, not {value!r:.300}."
            cause = text_pattern(passed, value, tokenizer, ids) if name == "completions" else ""
            yield Finding("rewards", None, None, message, cause=cause)


def text_pattern(found: Any, right: Any, tokenizer: Any, ids: list[int]) -> str:
    match found, right:
        case str(), [{"content": str()}]:
            return "A chat's completion must be a list of one message."
        case [{"content": str() as text}], [{"content": str() as right_text}]:
            if right_text != text == tokenizer.decode(ids, skip_special_tokens=True):
                return "The reply is only decoded, and not parsed by the tokenizer's response_template."
            return text_pattern(text, right_text, tokenizer, ids)
        case str(), str() if found != right:
            if found == tokenizer.decode(ids):
                return "Special tokens are left in the text."
            if "".join(found.split()) == "".join(right.split()):
                return "Whitespace is stripped or cleaned up."
            if right and found.endswith(right):
                return "The text includes some of the prompt."
    return ""


def order_findings(run: Run, found: Observation) -> Iterator[Finding]:
    """The oracle follows a subject's shuffle, so that must not be an order which chance would hardly give."""
    size, prompts = run.prompts_per_rollout, [prompt.ids for prompt in recorded_prompts(run)]
    prompts = prompts[: len(prompts) - run.recording.held_out]
    rewarded, completions = (
        [prompt for step in found.rewarded for prompt, _ in step],
        size * run.options["num_generations"],
    )
    rollouts = [set(rewarded[start : start + completions]) for start in range(0, len(rewarded), completions)]
    per_epoch = len(prompts) // size
    in_the_file = [set(prompts[start * size :][:size]) for start in range(per_epoch)]
    suspects = {
        "The rows come in the order of the dataset.": (in_the_file, 0),
        "Every epoch has the order of the first.": (rollouts[:per_epoch], per_epoch),
    }
    for message, (epoch, first) in suspects.items():
        places = [index % per_epoch for index in range(first, len(rollouts))]
        chance = math.prod(1 / math.comb(len(prompts) - place * size, size) for place in places)
        if chance < FALSE_ALARM_RATE and rollouts[first:] == [epoch[place] for place in places]:
            cause = "The shuffle is seeded alike in each epoch." if first else "shuffle_dataset=True is ignored."
            yield Finding(
                "order", None, None, f"{message} A shuffle does that with a chance of {chance:.0e}.", cause=cause
            )
