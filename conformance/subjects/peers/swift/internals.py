"""Listening to ms-swift's GRPO trainer through its private API. This replaces nothing, so a recording can use it."""

import sys
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from ....api.job import TrainedSample
from ....private.hooks import Hook, after

# The trainer's names for TRL's options
RENAMED = {
    "shuffle_dataset": "dataset_shuffle",
    "mask_truncated_completions": "overlong_filter",
    "off_policy_mask_threshold": "off_policy_sequence_mask_delta",
    "sapo_temperature_pos": "tau_pos",
    "sapo_temperature_neg": "tau_neg",
}


def with_trl_meanings(log: dict[str, Any], by_sequence: bool) -> dict[str, Any]:
    """Without what means something else here: a group's spread, the next step's rate, and a count of tokens."""
    others = ("reward_std", "learning_rate", *["clip_ratio/", "cispo_clip_ratio"] * by_sequence)
    return {name: value for name, value in log.items() if not name.startswith(others)}


def after_rewarding(stack: ExitStack, hook: Hook) -> None:
    """`hook` gets this process's samples, and the value of each reward for each."""
    module = sys.modules["swift.rlhf_trainers.grpo_trainer"]
    after(stack, module, "score_completions", lambda values_BF, samples, **_: hook(samples, values_BF.tolist()))


def after_scoring(stack: ExitStack, trainer: Any, hook: Hook) -> None:
    """`hook` gets a micro-batch's samples, when that is scored for the loss."""

    def unpack(result: Any, model: Any, inputs: Any, batch: Any, /, *_: Any, **__: Any) -> None:
        if result[0].requires_grad:
            hook(samples_of(inputs, batch, result[0].detach(), trainer.args.overlong_filter))

    after(stack, trainer, "_get_per_token_logps_and_entropies", unpack)


def samples_of(inputs: Any, batch: Any, log_probs_BT: Tensor, drops_truncated: bool) -> list[TrainedSample]:
    samples, width = [], batch.completion_mask.shape[1]
    for row, (ids_L, mask_T) in enumerate(zip(inputs["input_ids"], batch.completion_mask.bool(), strict=True)):
        start = len(ids_L) - width + int(mask_T.int().argmax())
        prompt = ids_L[:start][inputs["attention_mask"][row, :start].bool()].tolist()
        mask_T = mask_T & ~(batch.truncated_mask[row] & drops_truncated)
        columns = ids_L[-width:], batch.advantages[row], log_probs_BT[row], batch.old_per_token_logps[row]
        samples.append(TrainedSample(prompt, *(each[mask_T].tolist() for each in columns)))
    return samples
