"""A job in the terms of verl's config."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ....api.job import Job
from ....api.script import AS_IT_IS
from ..base import as_messages, saved_rows, steps_per_rollout

ACTOR, MODEL, ROLLOUT, REFERENCE = (f"actor_rollout_ref.{name}" for name in ("actor", "model", "rollout", "ref"))
OPTIM, CORRECTION = f"{ACTOR}.optim", "algorithm.rollout_correction"
NO_LIMIT = 1e30
# By loss type, its policy loss and how that is averaged
LOSSES = {
    "dapo": ("vanilla", "token-mean"),
    "grpo": ("vanilla", "seq-mean-token-mean"),
    "dr_grpo": ("vanilla", "seq-mean-token-sum-norm"),
    "luspo": ("vanilla", "seq-mean-token-sum"),
    "cispo": ("cispo", "token-mean"),
    "sapo": ("sapo", "seq-mean-token-mean"),
}
RENAMED = {
    "num_generations": f"{ROLLOUT}.n",
    "temperature": f"{ROLLOUT}.temperature",
    "max_completion_length": "data.max_response_length",
    "max_prompt_length": "data.max_prompt_length",
    "shuffle_dataset": "data.shuffle",
    "seed": "data.seed",
    "chat_template_kwargs": "data.apply_chat_template_kwargs",
    "num_iterations": f"{ACTOR}.ppo_epochs",
    "beta": f"{ACTOR}.kl_loss_coef",
    "entropy_coef": f"{ACTOR}.entropy_coeff",
    "epsilon": f"{ACTOR}.clip_ratio_low",
    "epsilon_high": f"{ACTOR}.clip_ratio_high",
    "delta": f"{ACTOR}.clip_ratio_c",
    "sapo_temperature_pos": f"{ACTOR}.tau_pos",
    "sapo_temperature_neg": f"{ACTOR}.tau_neg",
    "max_grad_norm": f"{ACTOR}.grad_clip",
    "learning_rate": f"{OPTIM}.lr",
    "weight_decay": f"{OPTIM}.weight_decay",
    "lr_scheduler_type": f"{OPTIM}.lr_scheduler_type",
}
TAKES = (
    *RENAMED,
    *("per_device_train_batch_size", "gradient_accumulation_steps", "steps_per_generation", "max_steps"),
    *("num_train_epochs", "loss_type", "importance_sampling_level", "scale_rewards", "bf16", "fsdp", "warmup_steps"),
    *("optim", "adam_beta1", "adam_beta2", "adam_epsilon", "vllm_importance_sampling_correction"),
    *(f"vllm_importance_sampling_{name}" for name in ("mode", "clip_min", "clip_max")),
)


def settings_of(job: Job) -> dict[str, Any]:
    """By their paths in the config."""
    options = job.options
    settings = {RENAMED[name]: value for name, value in options.items() if name in RENAMED and value is not None}
    settings = dict(on_a_cpu(job)) | dict(inputs(job)) | dict(batches(job)) | settings | dict(objective(options))
    return settings if job.at_defaults else settings | dict(in_place_of_defaults(options)) | dict(optimizer(options))


def on_a_cpu(job: Job) -> Iterator[tuple[str, Any]]:
    yield from {"trainer.n_gpus_per_node": job.devices, "trainer.device": "cpu", "trainer.logger": []}.items()
    yield from {"trainer.val_before_train": False, "data.dataloader_num_workers": 0, "reward.num_workers": 1}.items()
    yield from {f"{ROLLOUT}.name": "sglang", f"{ROLLOUT}.agent.num_workers": 1}.items()
    yield f"{ROLLOUT}.tensor_model_parallel_size", 1
    yield f"{ROLLOUT}.calculate_log_probs", job.has_sampler_log_probs
    yield f"{MODEL}.override_config", {"attn_implementation": "sdpa" if job.default_attention else "eager"}
    for role in (ACTOR, REFERENCE):
        yield f"{role}.strategy", "fsdp2"
        yield f"{role}.fsdp_config.fsdp_size", -1 if job.options.get("fsdp") or job.devices == 1 else 1
        if not job.options.get("bf16"):
            yield f"{role}.fsdp_config.mixed_precision", {"param_dtype": "fp32"}


def inputs(job: Job) -> Iterator[tuple[str, Any]]:
    rows = [
        {"prompt": as_messages(row["prompt"]), "data_source": "suite", "reward_model": {"ground_truth": row["key"]}}
        for row in job.rows
    ]
    yield from dict.fromkeys(("data.train_files", "data.val_files"), saved_rows(rows)).items()
    yield from {"data.max_prompt_length": 4096, f"{MODEL}.path": job.model_path}.items()
    if isinstance(job.rows[0]["prompt"], str):
        yield f"{MODEL}.custom_chat_template", AS_IT_IS
    if job.adapter_path:
        yield f"{MODEL}.lora_adapter_path", job.adapter_path
        yield f"{MODEL}.lora_rank", json.loads(Path(job.adapter_path, "adapter_config.json").read_text()).get("r", 1)
    if "gradient_checkpointing" in job.tuning:
        yield f"{MODEL}.enable_gradient_checkpointing", job.tuning["gradient_checkpointing"]
    yield "trainer.default_local_dir", job.output_dir
    yield "trainer.resume_mode", "auto" if job.resume else "disable"


def batches(job: Job) -> Iterator[tuple[str, Any]]:
    """verl counts prompts, and what it calls a step is a rollout."""
    options, per_rollout = job.options, steps_per_rollout(job.options)
    size, accumulation = options["per_device_train_batch_size"], options.get("gradient_accumulation_steps", 1)
    prompts = size * job.devices / options["num_generations"]
    yield "data.train_batch_size", round(prompts * options.get("steps_per_generation", accumulation))
    yield f"{ACTOR}.ppo_mini_batch_size", round(prompts * accumulation)
    yield f"{ACTOR}.ppo_micro_batch_size_per_gpu", size
    yield from ((f"{role}.log_prob_micro_batch_size_per_gpu", size) for role in (ROLLOUT, REFERENCE))
    if options["max_steps"] > 0:
        yield "trainer.total_training_steps", math.ceil(options["max_steps"] / per_rollout)
    yield "trainer.total_epochs", options["max_steps"] if options["max_steps"] > 0 else int(options["num_train_epochs"])
    if job.stop_after:
        yield "trainer.save_freq", round(job.stop_after / per_rollout)


def objective(options: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    yield "algorithm.adv_estimator", "grpo"
    yield f"{ACTOR}.use_kl_loss", bool(options.get("beta"))
    if "scale_rewards" in options:
        yield "algorithm.norm_adv_by_std_in_grpo", options["scale_rewards"] == "group"
    if "loss_type" in options:
        loss, average = LOSSES[options["loss_type"]]
        is_gspo = options.get("importance_sampling_level") == "sequence"
        yield from {f"{ACTOR}.policy_loss.loss_mode": "gspo" if is_gspo else loss}.items()
        yield f"{ACTOR}.loss_agg_mode", average
    if (mode := options.get("vllm_importance_sampling_mode")) and options.get("vllm_importance_sampling_correction", 1):
        level, _, how = mode.partition("_")
        low, high = (options[f"vllm_importance_sampling_clip_{end}"] for end in ("min", "max"))
        yield f"{CORRECTION}.rollout_is", level
        yield f"{CORRECTION}.rollout_is_threshold", f"{low}_{high}" if how == "mask" else high


def in_place_of_defaults(options: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """What it takes to get TRL's meaning of an option. `defaults/` shows what happens without these."""
    low, high = options["epsilon"], options.get("epsilon_high") or options["epsilon"]
    if options["loss_type"] == "cispo":  # TRL's has a cap, and no floor.
        low, high = 1.0, (options.get("epsilon_high") or 5.0) - 1
    yield from {f"{ACTOR}.clip_ratio_low": low, f"{ACTOR}.clip_ratio_high": high}.items()
    yield f"{ACTOR}.clip_ratio_c", options.get("delta") or NO_LIMIT
    yield f"{ACTOR}.loss_scale_factor", options["max_completion_length"]
    yield f"{OPTIM}.clip_grad", options["max_grad_norm"] or NO_LIMIT


def optimizer(options: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    warmup = options.get("warmup_steps", 0)
    yield (f"{OPTIM}.lr_warmup_steps_ratio" if 0 < warmup < 1 else f"{OPTIM}.lr_warmup_steps"), warmup
    yield f"{OPTIM}.optimizer", "SGD" if options["optim"] == "sgd" else "AdamW"
    if options["optim"] != "sgd":
        yield f"{OPTIM}.betas", [options.get("adam_beta1", 0.9), options.get("adam_beta2", 0.999)]
        yield f"{OPTIM}.override_optimizer_config", {"eps": options.get("adam_epsilon", 1e-8)}
