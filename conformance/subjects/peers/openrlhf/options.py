"""A job as OpenRLHF's command line."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from ....api.job import Job
from ..base import own_options, saved_rows, steps_per_rollout

AVERAGES = {"dapo": "token-mean", "grpo": "seq-mean-token-mean"}
RENAMED = {
    "seed": "train.seed",
    "num_generations": "rollout.n_samples_per_prompt",
    "temperature": "rollout.temperature",
    "max_completion_length": "rollout.max_new_tokens",
    "num_iterations": "train.max_epochs",
    "beta": "algo.kl.init_coef",
    "epsilon": "actor.eps_clip",
    "delta": "actor.dual_clip",
    "entropy_coef": "actor.entropy_coef",
    "learning_rate": "actor.adam.lr",
    "adam_epsilon": "actor.adam.eps",
    "weight_decay": "actor.adam.weight_decay",
    "max_grad_norm": "actor.max_norm",
    "lr_scheduler_type": "actor.lr_scheduler",
}
TAKES = (
    *RENAMED,
    *("per_device_train_batch_size", "gradient_accumulation_steps", "steps_per_generation", "max_steps", "bf16"),
    *("loss_type", "importance_sampling_level", "scale_rewards", "epsilon_high", "adam_beta1", "adam_beta2"),
    *("max_prompt_length", "warmup_steps", "vllm_importance_sampling_correction"),
    *(f"vllm_importance_sampling_{name}" for name in ("mode", "clip_min", "clip_max")),
)


def arguments_of(job: Job) -> list[str]:
    options = job.options
    flags = {RENAMED[name]: value for name, value in options.items() if name in RENAMED and value is not None}
    flags |= dict(inputs(job)) | dict(batches(job)) | dict(objective(options))
    flags |= {} if job.at_defaults else dict(in_place_of_defaults(options))
    flags |= own_options(job, TAKES)
    words = []
    for name, value in flags.items():
        if value is not False:
            words += [f"--{name}", *map(str, [] if value is True else value if isinstance(value, list) else [value])]
    return words


def inputs(job: Job) -> Iterator[tuple[str, Any]]:
    options = job.options
    yield from {"actor.num_gpus_per_node": 1, "ref.num_gpus_per_node": 1, "vllm.num_engines": 1}.items()
    yield "actor.model_name_or_path", job.model_path
    yield "ds.attn_implementation", "sdpa" if job.default_attention else "eager"
    yield from {"data.label_key": "key", "reward.remote_url": "unused"}.items()
    yield "data.apply_chat_template", not isinstance(job.rows[0]["prompt"], str)
    yield "data.max_len", (options.get("max_prompt_length") or 4096) + options["max_completion_length"]
    yield "actor.gradient_checkpointing_enable", job.tuning.get("gradient_checkpointing", False)
    yield from {"ckpt.path": job.output_dir, "ckpt.output_dir": job.output_dir, "ckpt.load_enable": job.resume}.items()


def batches(job: Job) -> Iterator[tuple[str, Any]]:
    """It lays its schedule out over the dataset, so a run that has a schedule gets only the rows that it needs."""
    options, per_rollout = job.options, steps_per_rollout(job.options)
    size, accumulation = options["per_device_train_batch_size"], options.get("gradient_accumulation_steps", 1)
    prompts = size * options.get("steps_per_generation", accumulation) // options["num_generations"]
    needed = prompts * math.ceil(options["max_steps"] / per_rollout)
    yield from {"train.micro_batch_size": size, "rollout.micro_batch_size": size}.items()
    yield from {"train.batch_size": size * accumulation, "rollout.batch_size": prompts}.items()
    rows = job.rows if options.get("lr_scheduler_type") == "constant" else job.rows[-needed:]
    yield "data.prompt_dataset", saved_rows([{"input": row["prompt"], "key": row["key"]} for row in rows])
    yield "train.num_episodes", math.ceil(needed / len(rows))
    if job.stop_after:
        yield "ckpt.save_steps", round(job.stop_after / per_rollout)


def objective(options: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    yield "algo.advantage.estimator", "dr_grpo" if options.get("scale_rewards") == "none" else "group_norm"
    if "loss_type" in options:
        yield "actor.loss_agg_mode", AVERAGES[options["loss_type"]]
    if options.get("importance_sampling_level") == "sequence":
        yield "actor.policy_loss_type", "gspo"
    if options.get("epsilon_high"):
        yield "actor.eps_clip_low_high", [options["epsilon"], options["epsilon_high"]]
    if (mode := options.get("vllm_importance_sampling_mode")) and options.get("vllm_importance_sampling_correction", 1):
        ends = [options[f"vllm_importance_sampling_clip_{end}"] for end in ("min", "max")]
        yield from {
            "algo.advantage.is_correction_level": "token",
            "algo.advantage.is_correction_threshold": ends,
        }.items()
        yield "algo.advantage.is_correction_mode", "mask" if mode.endswith("mask") else "clip"


def in_place_of_defaults(options: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    warmup = options.get("warmup_steps", 0)
    yield from {"algo.kl.use_loss": True, "algo.kl.estimator": "k3"}.items()
    yield "actor.adam.betas", [options.get("adam_beta1", 0.9), options.get("adam_beta2", 0.999)]
    yield "actor.lr_warmup_ratio", warmup if warmup < 1 else (warmup - 0.5) / options["max_steps"]  # It rounds up.
