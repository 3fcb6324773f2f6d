"""The private API of TRL's trainers."""

from contextlib import ExitStack
from typing import Any

from .hooks import Hook, after

# Methods. The first takes the rows from the data loader, and gives a micro-batch.
PREPARE_MICRO_BATCH, ROLL_OUT, CALL_REWARDS = "_prepare_inputs", "_generate_and_score_completions", "_calculate_rewards"
SCORING_ARGUMENTS = ("model", "input_ids", "attention_mask")


def after_computing_log_probs(stack: ExitStack, trainer: Any, hook: Hook) -> None:
    """Give `hook` the ids and the attention mask that were scored, and the log-probs of the last of those tokens."""

    def unpack(result: Any, /, *args: Any, **kwargs: Any) -> None:
        given = dict(zip(SCORING_ARGUMENTS, args, strict=False)) | kwargs
        hook(given.get("input_ids"), given.get("attention_mask"), result[0] if isinstance(result, tuple) else None)

    after(stack, trainer, "_get_per_token_logps_and_entropies", unpack)


def unlogged_metrics(trainer: Any) -> dict[str, list[float]]:
    """Of training. The next log has the mean of each list."""
    return trainer._metrics["train"]


def attach_vllm(trainer: Any, generation: object) -> None:
    """Leave a trainer that was built without vLLM as its constructor would have left it with."""
    trainer.use_vllm, trainer.vllm_generation, trainer._last_loaded_step = True, generation, -1
