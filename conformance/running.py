"""Making a job of a run, and keeping what the subject did with it."""

import os
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from scenarios.kinds import Run
from scenarios.rewards import REWARDS
from scenarios.vocabulary import plain_text

from .interface import Job, Step, Subject, Unsupported
from .models import new_folder, saved_model
from .playback import Playback
from .results import Crash, Mismatch
from .tensors import copies

Sequences = tuple[tuple[int, ...], tuple[int, ...]]  # A prompt and its completion


@dataclass
class Observation:
    start: dict[str, Tensor]
    steps: list[Step]
    rewarded: list[list[Sequences]]  # What was rewarded during each step
    followed: "Observation | None" = None  # The run whose weights each step began from, if not its own
    output_dir: str = ""
    gathered_bytes: Sequence[int] = ()  # By one rank, while it sampled each rollout
    compile_seconds: Sequence[float] = ()

    def weights_before(self, index: int) -> dict[str, Tensor]:
        return self.start | (self.followed or self).steps[index - 1].weights if index else self.start

    def update(self, index: int) -> dict[str, Tensor]:
        before, after = self.weights_before(index), self.start | self.steps[index].weights
        return {name: after[name] - before[name] for name in self.start}


def reward_function(
    name: str, rows: list[dict[str, Any]] | None, notice: Callable[[list[int], Any], None] | None
) -> Callable[..., list[float | None]]:
    """Given the dataset's rows, it goes by the subject's own texts: the completions, and any prompts."""

    def reward(
        completions: list[Any], key: list[int], completion_ids: Any, prompts: Any = None, **_: Any
    ) -> list[float | None]:
        if notice:
            notice(key, completion_ids)
        texts = [plain_text(map(int, ids)) for ids in completion_ids]
        if rows:
            texts = [reply if isinstance(reply, str) else reply[0]["content"] for reply in completions]
        if rows and prompts:
            key = [next((row["key"] for row in rows if row["prompt"] == prompt), -1) for prompt in prompts]
        return [REWARDS[name](text, row_key) for text, row_key in zip(texts, key, strict=True)]

    reward.__name__ = name
    return reward


def make_job(run: Run, inspecting: bool = True) -> tuple[Job, list[list[Sequences]]]:
    """The job, and a list that fills with what is rewarded during each step."""
    prompts = run.recording.prompts(run.options["num_generations"], run.options["max_completion_length"])
    cut = run.options.get("max_prompt_length"), run.options.get("protected_tokens") or ()
    prompts = [prompt.cut_to(*cut) for prompt in prompts]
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

    rows: Any = [{"prompt": prompt.prompt, "key": keys[prompt.ids]} for prompt in prompts]
    if run.streamed:
        from datasets import Dataset

        rows = Dataset.from_list(rows).to_iterable_dataset()
    playback = Playback(prompts, run.recording, run.options.get("tensor_parallel_size", 1))
    job = Job(
        *saved_model(replace(run.model, wrappers=())),
        output_dir=str(new_folder()),
        rows=rows,
        reward_funcs=[
            reward_function(name, rows if run.reads_text else None, None if index else notice)
            for index, name in enumerate(run.rewards)
        ],
        options=dict(run.options),
        tuning=dict(run.tuning),
        sampler=None if run.live or run.recording.tools else playback,
        inspecting=inspecting,
        algorithm=run.algorithm,
        rollout_func=playback.episodes if run.recording.tools else None,
        devices=run.devices,
        saves=run.saves,
        wrappers=run.model.wrappers,
        has_sampler_log_probs=bool(run.recording.sampler_gap),
    )
    if run.recording.sampler_gap:
        playback.make_up_log_probs(pristine_model(job), run.options["temperature"])
    return job, rewarded


def train(subject: Subject, job: Job) -> None:
    planned = job.stop_after or job.options["max_steps"]
    environment = set(os.environ)
    try:
        subject.train(job)
    except (Unsupported, Mismatch):
        raise
    except (Exception, SystemExit) as error:
        raise Crash(f"{type(error).__name__}: {error}", traceback.format_exc()) from error
    finally:
        # transformers 4 hands bf16 to accelerate through the environment, where it would hold for the next scenario.
        for name in set(os.environ) - environment:
            if name.startswith("ACCELERATE_"):
                del os.environ[name]
    if len(job.steps) != planned:
        raise Mismatch("run", f"job.report was called {len(job.steps)} times in a run of {planned} steps.")


LOADED: dict[tuple[str, str | None], Any] = {}


def pristine_model(job: Job) -> Any:
    """Loaded once, since the oracle makes several runs for each scenario. Copy it before changing it."""
    key = job.model_path, job.adapter_path
    if key not in LOADED:
        LOADED[key] = replace(job, wrappers=()).load_model()
    return LOADED[key]


def observe(subject: Subject, run: Run, prepare: Callable[[Job], None] = lambda job: None) -> Observation:
    job, rewarded = make_job(run)
    prepare(job)
    start = dict(pristine_model(job).named_parameters())
    trainable = [name for name, weight in start.items() if weight.requires_grad]
    if run.interrupted_after:
        train(subject, replace(job, options=dict(job.options), stop_after=run.interrupted_after))
    train(subject, replace(job, resume=True) if run.interrupted_after else job)
    for step in job.steps:
        for name in trainable:
            if name not in step.weights or step.weights[name].shape != start[name].shape:
                raise Mismatch(
                    "update",
                    f"The report has no weight {name!r} of shape {list(start[name].shape)}. "
                    "Report weights under the names that job.load_model() gives them.",
                )
    if isinstance(job.sampler, Playback) and any(rewarded) and not job.sampler.played:
        raise Unsupported(
            "The recorded completions were never asked for. An adapter must call job.sampler, "
            "and a subclass of TRL's trainer must sample through its model's `generate`."
        )
    rewarded += [[] for _ in range(len(job.steps) - len(rewarded))]
    return Observation(copies(start), job.steps, rewarded, output_dir=job.output_dir)
