"""Refusing the arguments, the configs and the subclasses that this trainer cannot honour."""

import warnings

from grpo_runtime.options import check_one_source

from ..config import NeuronGRPOConfig, NeuronRLOOConfig
from ..options import NeuronOptions
from ..trl_options import notice
from .best_model import check_best_model_options

TRL_HOOKS = (
    *("compute_loss", "_compute_loss", "training_step", "prediction_step", "_prepare_inputs", "create_optimizer"),
    *("create_scheduler", "get_train_dataloader", "_generate", "_generate_single_turn", "_calculate_rewards"),
    *("_generate_and_score_completions", "_get_per_token_logps_and_entropies"),
)


def refuse_arguments(**arguments: object) -> None:
    given = [name for name, value in arguments.items() if value not in (None, (None, None), [])]
    if given:
        raise ValueError(f"This trainer does not support the argument {', '.join(given)}. Leave it out.")


def refuse_trl_hooks(trainer_class: type) -> None:
    if overridden := [name for name in TRL_HOOKS if hasattr(trainer_class, name)]:
        raise ValueError(
            f"{trainer_class.__name__} defines {', '.join(overridden)}, which TRL would call and this trainer does not."
        )
    if hasattr(trainer_class, "step"):
        warnings.warn(f"{trainer_class.__name__}.step is not called. Use a callback's on_step_end.", stacklevel=3)


def check_config_class(config: object, expected: type[NeuronGRPOConfig | NeuronRLOOConfig]) -> None:
    if getattr(config, "algorithm", None) != expected.algorithm:
        raise ValueError(f"args must be a {expected.__name__}, not {type(config).__module__}.{type(config).__name__}.")


def check_config(config: NeuronOptions, eval_dataset: object, sampler: object, rollout_func: object) -> None:
    config.validate()  # A script may have set options since it built the config.
    if config.generation_batch_size != config.micro_batch_size * config.steps_per_generation:
        raise ValueError(
            "The batch sizes or the number of devices have changed since the config was built. Build it again."
        )
    if text := notice(config):
        warnings.warn(text, stacklevel=3)
    check_best_model_options(config)
    check_one_source(config, sampler, rollout_func)
    if eval_dataset is None and (config.eval_strategy != "no" or config.eval_on_start):
        raise ValueError("eval_strategy or eval_on_start is set, but there is no eval_dataset. Pass one.")
