"""Making a job of a run, and keeping what the subject did with it."""

import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from scenarios.kinds import Run
from scenarios.recordings import RecordedPrompt
from scenarios.rewards import REWARDS

from .interface import Job, Step, Subject, Unsupported, copies
from .models import new_folder, saved_model
from .results import Mismatch

Sequences = tuple[tuple[int, ...], tuple[int, ...]]  # A prompt and its completion


@dataclass
class Observation:
    start: dict[str, Tensor]
    steps: list[Step]
    rewarded: list[list[Sequences]]  # What was rewarded during each step
    followed: "Observation | None" = None  # The run whose weights each step began from, if not its own

    def weights_before(self, index: int) -> dict[str, Tensor]:
        return self.start | (self.followed or self).steps[index - 1].weights if index else self.start

    def update(self, index: int) -> dict[str, Tensor]:
        before, after = self.weights_before(index), self.start | self.steps[index].weights
        return {name: after[name] - before[name] for name in self.start}


@dataclass
class Playback:
    """Gives each prompt its recorded completions in turn, however the requests are batched or ordered."""

    prompts: list[RecordedPrompt]
    played: Counter[tuple[int, ...]] = field(default_factory=Counter)

    def __call__(self, prompt_ids: list[list[int]], seeds: Any = None) -> list[list[int]]:
        recorded = {prompt.ids: prompt.completions for prompt in self.prompts}
        completions = []
        for ids in (tuple(map(int, ids)) for ids in prompt_ids):
            if ids not in recorded:
                nearest = max(recorded, key=lambda known: len(set(known) & set(ids)) / len({*known, *ids}))
                raise Mismatch("masks", f"The sampler was given the prompt {list(ids)}, not {list(nearest)}.")
            completions.append(list(recorded[ids][self.played[ids] % len(recorded[ids])]))
            self.played[ids] += 1
        return completions


def reward_function(name: str, notice: Callable[[list[int], Any], None] | None) -> Callable[..., list[float | None]]:
    def reward(completions: list[Any], key: list[int], completion_ids: Any, **_: Any) -> list[float | None]:
        if notice:
            notice(key, completion_ids)
        texts = [reply if isinstance(reply, str) else reply[0]["content"] for reply in completions]
        return [REWARDS[name](text, row_key) for text, row_key in zip(texts, key, strict=True)]

    reward.__name__ = name
    return reward


def make_job(run: Run, inspecting: bool = True) -> tuple[Job, list[list[Sequences]]]:
    """The job, and a list that fills with what is rewarded during each step."""
    prompts = run.recording.prompts(run.options["num_generations"], run.options["max_completion_length"])
    # The key does not depend on the order of the rows, so that neither do the rewards.
    keys = {
        ids: key for key, ids in enumerate(sorted({prompt.ids for prompt in prompts}, key=lambda ids: (len(ids), ids)))
    }
    prompt_of = list(keys)
    rewarded: list[list[Sequences]] = []

    def notice(row_keys: list[int], completion_ids: Any) -> None:
        rewarded.extend([] for _ in range(len(job.steps) + 1 - len(rewarded)))
        rewarded[-1] += [
            (prompt_of[key], tuple(map(int, ids))) for key, ids in zip(row_keys, completion_ids, strict=True)
        ]

    job = Job(
        *saved_model(run.model),
        output_dir=str(new_folder()),
        rows=[{"prompt": prompt.prompt, "key": keys[prompt.ids]} for prompt in prompts],
        reward_funcs=[reward_function(name, None if index else notice) for index, name in enumerate(run.rewards)],
        options=dict(run.options),
        tuning=dict(run.tuning),
        sampler=None if run.live else Playback(prompts),
        inspecting=inspecting,
    )
    return job, rewarded


def train(subject: Subject, job: Job) -> None:
    planned = job.options["max_steps"]
    try:
        subject.train(job)
    except (Unsupported, Mismatch):
        raise
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise Mismatch("run", f"{type(error).__name__}: {error} ({place.filename}, line {place.lineno})") from error
    if len(job.steps) != planned:
        raise Mismatch("run", f"job.report was called {len(job.steps)} times for max_steps={planned}.")


def observe(subject: Subject, run: Run) -> Observation:
    job, rewarded = make_job(run)
    start = dict(job.load_model().named_parameters())
    trainable = [name for name, weight in start.items() if weight.requires_grad]
    train(subject, job)
    for step in job.steps:
        for name in trainable:
            if name not in step.weights or step.weights[name].shape != start[name].shape:
                raise Mismatch(
                    "update",
                    f"The report has no weight {name!r} of shape {list(start[name].shape)}. "
                    "Report weights under the names that job.load_model() gives them.",
                )
    rewarded += [[] for _ in range(len(job.steps) - len(rewarded))]
    return Observation(copies(start), job.steps, rewarded)
