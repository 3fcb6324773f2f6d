"""Keeping track of the best evaluation, for `load_best_model_at_end` and for callbacks that stop a run early."""

import math
import warnings

from transformers import TrainerState

from ..options import NeuronOptions


def is_best_so_far(metrics: dict[str, float], progress: TrainerState, config: NeuronOptions) -> bool:
    """If so, it is noted in `progress`."""
    if not config.metric_for_best_model:
        return False
    name = f"eval_{config.metric_for_best_model.removeprefix('eval_')}"
    if name not in metrics:
        raise ValueError(f"metric_for_best_model is {name!r}, but an evaluation gives {', '.join(sorted(metrics))}.")
    sign = 1 if config.greater_is_better else -1
    if not sign * metrics[name] > (-math.inf if progress.best_metric is None else sign * progress.best_metric):
        return False
    progress.best_metric, progress.best_global_step = metrics[name], progress.global_step
    return True


def check_best_model_options(config: NeuronOptions) -> None:
    if config.save_strategy == "best" and not config.metric_for_best_model:
        raise ValueError("save_strategy='best' needs metric_for_best_model, such as 'reward'.")
    if not config.load_best_model_at_end:
        return
    if config.save_only_model or config.save_strategy == "no":
        raise ValueError("load_best_model_at_end needs whole checkpoints: a save_strategy, and no save_only_model.")
    if config.metric_for_best_model in ("loss", "eval_loss"):
        warnings.warn(
            "load_best_model_at_end goes by the loss, which in RL says little of how good a policy is. Set "
            "metric_for_best_model='reward'.",
            stacklevel=3,
        )
