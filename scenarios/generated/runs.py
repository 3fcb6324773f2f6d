"""From a case to its run."""

import math
from collections.abc import Mapping
from dataclasses import fields
from itertools import count, cycle, islice
from typing import Any

from ..kinds import Model, Run
from ..recordings import Recording
from ..runs import BASE, RLOO
from ..text import SIZE, Tokenizer
from .axes import AXES

STEPS, LEARNING_RATE = 3, 0.06
PROMPT_WORDS = (3, 11, 7, 14, 9, 5, 12)
SHUFFLED_ROWS = 40  # Enough that a few steps show whether they were shuffled


def run_of(case: Mapping[str, str], text: bool = True, draw: int = 0) -> Run:
    """Without `text` it has the word-level tokenizer, unless the case is about text. Each `draw` has other data."""
    settings = settings_of(case)
    tokenizer, seed = taken(settings, Tokenizer), settings.pop("seed", 0) + 10_000 * draw
    is_text = settings.pop("is_text", False) or text or tokenizer
    model, recording = taken(settings, Model), taken(settings, Recording)
    model |= {"tokenizer": Tokenizer(**tokenizer), "vocabulary": model.get("vocabulary", SIZE)} if is_text else {}
    model["options"] = (("max_position_embeddings", 4096), *settings.pop("config", {}).items())

    base = RLOO if settings.pop("algorithm", "") == "rloo" else BASE
    step = settings.pop("step", 1)
    if settings.pop("sums_tokens", False) and "max_grad_norm" not in settings:
        step /= min(settings.get("max_completion_length", 8), 16)
    rewards = (settings.pop("reward", "spread"), *filter(None, [settings.pop("second_reward", None)]))
    rows = lay_out(settings) + recording.get("held_out", 0)
    words = list(islice(cycle(PROMPT_WORDS), rows))
    words[1 % rows] = settings.pop("longest_prompt", words[1 % rows])
    return base.but(
        model=Model(**model, stops_often=settings.get("live", False)),
        recording=Recording(tuple(words), seed=seed, **recording),
        rewards=rewards,
        learning_rate=LEARNING_RATE * step,
        **({"seed": seed} if seed else {}),
        **settings,
    )


def settings_of(case: Mapping[str, str]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name in (name for name in AXES if name in case):
        for key, given in AXES[name].values[case[name]].settings.items():
            if key == "step":  # A factor on the learning rate
                settings[key] = settings.get(key, 1) * given
            else:
                settings[key] = settings.get(key, {}) | given if key == "config" else given
    return settings


def taken(settings: dict[str, Any], kind: Any) -> dict[str, Any]:
    return {field.name: settings.pop(field.name) for field in fields(kind) if field.name in settings}


def lay_out(settings: dict[str, Any]) -> int:
    """Turn the settings of batches and epochs into options. Gives the number of rows to train on."""
    group, micro_batches = settings.get("num_generations", 4), settings.pop("micro_batches", 1)
    prompts = next(each for each in count(settings.pop("prompts", 2)) if group * each % micro_batches == 0)
    if settings.pop("singles", False):
        micro_batches = settings["gradient_accumulation_steps"] = group * prompts
    accumulation = settings.get("gradient_accumulation_steps", 1)
    replicas = settings.get("devices", 1) // settings.get("tensor_parallel_size", 1)
    settings["per_device_train_batch_size"] = group * prompts // micro_batches // replicas
    if settings.pop("by_size", False):
        settings["generation_batch_size"] = group * prompts
    elif micro_batches != accumulation:
        settings["steps_per_generation"] = micro_batches
    if eval_prompts := settings.pop("eval_prompts", 0):
        settings["per_device_eval_batch_size"] = eval_prompts * settings.get("num_generations_eval", group)

    uses = micro_batches * settings.get("num_iterations", 1)  # The micro-batches that a rollout gives
    if not (epochs := settings.pop("epochs", 0)):
        settings["max_steps"] = STEPS
        rollouts = math.ceil(STEPS * accumulation / uses) * (1 + settings.get("dynamic_sampling_tries", 0))
        # An even number, so that an epoch ends with a step. Trainers differ on one that does not.
        return max(2 * math.ceil(rollouts / 2) * prompts, SHUFFLED_ROWS * settings.get("shuffle_dataset", False))
    least = settings.pop("epoch_steps", 2) * accumulation
    rollouts = next(each for each in count(1) if each * uses % accumulation == 0 and each * uses >= least)
    if settings.pop("by_epochs", False):
        settings |= {"max_steps": -1, "num_train_epochs": epochs}
    else:
        settings["max_steps"] = rollouts * uses // accumulation + 2
    return rollouts * prompts + settings.pop("spare_rows", 0) * (prompts > 1)
