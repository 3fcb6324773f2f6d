"""The private API of TRL's trainers."""

from collections.abc import Callable
from typing import Any

SCORING_ARGUMENTS = ("model", "input_ids", "attention_mask")


def after_preparing_micro_batch(trainer: Any, hook: Callable[[Any], None]) -> None:
    after_each_call(trainer, "_prepare_inputs", lambda inputs, *_: hook(inputs))


def after_computing_log_probs(trainer: Any, hook: Callable[[Any, Any, Any], None]) -> None:
    """Give `hook` the ids and the attention mask that were scored, and the log-probs of the last of those tokens."""

    def unpack(result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = dict(zip(SCORING_ARGUMENTS, args, strict=False)) | kwargs
        hook(given.get("input_ids"), given.get("attention_mask"), result[0] if isinstance(result, tuple) else None)

    after_each_call(trainer, "_get_per_token_logps_and_entropies", unpack)


def after_each_call(trainer: Any, name: str, hook: Callable[[Any, tuple[Any, ...], dict[str, Any]], None]) -> None:
    """Give `hook` each result of a method and its arguments, if this release has the method."""
    if method := getattr(trainer, name, None):

        def hooked(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            hook(result, args, kwargs)
            return result

        setattr(trainer, name, hooked)


def attach_vllm(trainer: Any, generation: object) -> None:
    """Leave a trainer that was built without vLLM as its constructor would have left it with."""
    trainer.use_vllm, trainer.vllm_generation, trainer._last_loaded_step = True, generation, -1
