"""The private API of TRL's trainers."""

from collections.abc import Callable
from typing import Any


def after_preparing_micro_batch(trainer: Any, hook: Callable[[Any], None]) -> None:
    after_each_call(trainer, "_prepare_inputs", hook)


def after_computing_log_probs(trainer: Any, hook: Callable[[Any], None]) -> None:
    after_each_call(trainer, "_get_per_token_logps_and_entropies", hook)


def after_each_call(trainer: Any, name: str, hook: Callable[[Any], None]) -> None:
    """Give `hook` each result of a method, if this release has the method."""
    if method := getattr(trainer, name, None):

        def hooked(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            hook(result)
            return result

        setattr(trainer, name, hooked)


def attach_vllm(trainer: Any, generation: object) -> None:
    """Leave a trainer that was built without vLLM as its constructor would have left it with."""
    trainer.use_vllm, trainer.vllm_generation, trainer._last_loaded_step = True, generation, -1
