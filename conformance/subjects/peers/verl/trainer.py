"""verl's synchronous trainer, run by its own `main`: its dataset, agent loop, reward manager and FSDP engine."""

from . import shims  # isort: skip

import shutil
from contextlib import ExitStack
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
import verl.trainer.ppo.v1
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf
from verl.model_merger.base_model_merger import ModelMergerConfig
from verl.model_merger.fsdp_model_merger import FSDPModelMerger
from verl.trainer import main_ppo
from verl.trainer.ppo import reward
from verl.workers import engine_workers
from verl.workers.rollout.replica import TokenOutput
from verl.workers.utils.padding import no_padding_2_padding

from scenarios.kinds import Run
from scenarios.vocabulary import EOS

from ....api.job import Job, TrainedSample
from ....api.script import up_to_stop
from ....fixtures.folders import new_folder
from ....private.hooks import after, before
from ...ranks import of_all_ranks
from ..base import (
    Finished,
    Peer,
    Swallowed,
    left_to_vllm,
    load_tokenizers_as_saved,
    own_options,
    rewards_of,
    step_spans_rollouts,
    steps_per_rollout,
)
from .options import LOSSES, TAKES, settings_of


class Subject(Peer):
    family, replaced, stock_classes = "verl", shims.REPLACED, (verl.trainer.ppo.v1.PPOTrainerSync,)
    applies_tuning = ("gradient_checkpointing",)
    declared = {
        **{"std_epsilon": 1e-6, "kl_log_ratio_clamp": 20.0, "kl_clamp": 10.0, "decay_all_weights": True},
        **{"token_mean_over": "step", "entropy_mean": "loss", "micro_batches": "observed"},
        **{"schedule_by_rollout": True, "reference_without_adapter": True, "saves_in_bf16": True},
        "takes": TAKES,
        "supports": [
            *("grpo", "resume", "sharding", "saving", "correction", "text", "default_attention", "experts"),
            *("linear_attention", "peft", "epochs"),
        ],
        "defaults": {"loss_type": "dapo", "delta": 3.0, "weight_decay": 0.01, "max_grad_norm": 1.0}
        | {"shuffle_dataset": True},
    }

    def declines(self, run: Run) -> str:
        options, loss_type = run.options, run.options.get("loss_type")
        is_gspo = options.get("importance_sampling_level") == "sequence"
        step = options["per_device_train_batch_size"] * run.devices * options["gradient_accumulation_steps"]
        reasons = {
            f"verl has no loss like {loss_type!r}.": loss_type not in LOSSES,
            "Its sequence-level ratio goes only with plain clipping.": is_gspo
            and (loss_type in ("cispo", "sapo") or options.get("delta")),
            "Its sequence-level ratio is GSPO-token, which is TRL's only while a completion's tokens weigh the same.": (
                is_gspo and options.get("vllm_importance_sampling_mode", "").startswith("token")
            ),
            "Its GRPO has no scale_rewards='batch'.": options.get("scale_rewards") == "batch",
            "Its steps hold whole groups.": step % options["num_generations"],
            "It counts whole epochs.": options.get("num_train_epochs", 1) % 1,
            "It saves only between rollouts.": (run.interrupted_after or 0) % steps_per_rollout(options),
            "Its schedule is constant or a cosine.": options["lr_scheduler_type"] not in ("constant", "cosine"),
            "It rounds a fraction of warm-up down, and TRL up.": options.get("warmup_steps", 0) % 1,
            "It truncates a ratio to the sampler only from above.": options.get(
                "vllm_importance_sampling_mode", ""
            ).endswith("truncate"),
            "It loads the model itself, from its folder.": run.model.adapter == "merged" or run.model.wrappers,
        }
        own = next((reason for reason, holds in reasons.items() if holds), "")
        return left_to_vllm(run) or step_spans_rollouts(run) or own

    def run(self, job: Job, stack: ExitStack) -> None:
        swallowed = Swallowed()
        ranks = shims.apply(stack, Engine(job, swallowed))
        load_tokenizers_as_saved(stack)
        reporter = Reporter(job, stack)
        if dist.get_rank():
            ranks.serve()
            return

        async def score(solution_str: str, ground_truth: int, extra_info: dict[str, Any], **_: Any) -> float:
            with swallowed.noted():
                return rewards_of(job, job.reward_funcs[0], [ground_truth], [solution_str], [extra_info["ids"]])[0]

        stack.enter_context(patch.object(reward, "get_custom_reward_fn", lambda _: score))
        stack.enter_context(patch.object(verl.trainer.ppo.v1, "get_trainer_cls", lambda _: self.trainer_class))
        stack.enter_context(patch.object(main_ppo, "pprint"))
        before(stack, self.trainer_class, shims.BEFORE_A_ROLLOUT, reporter.stop_if_finished)
        after(stack, self.trainer_class, shims.AFTER_A_ROLLOUT, swallowed.raise_first)
        try:
            main_ppo.main(config_of(job))
        except Finished:
            ranks.dismiss()
            raise
        ranks.dismiss()
        if job.saves:
            export(job)


def export(job: Job) -> None:
    """As `python -m verl.model_merger merge` does, from the shards of the last checkpoint."""
    shards, target = next(Path(job.output_dir).glob("*/actor")), new_folder()
    folders = {"local_dir": str(shards), "hf_model_config_path": str(shards / "huggingface"), "target_dir": str(target)}
    FSDPModelMerger(ModelMergerConfig("merge", "fsdp", **folders)).merge_and_save()
    shutil.copytree(target / "lora_adapter" if job.adapter_path else target, job.output_dir, dirs_exist_ok=True)


@cache
def default_config() -> Any:
    with initialize_config_module("verl.trainer.config", version_base=None):
        return compose("ppo_trainer")


def config_of(job: Job) -> Any:
    config, settings = deepcopy(default_config()), settings_of(job)
    if job.saves:
        settings["trainer.save_freq"] = job.options["max_steps"]
    for path, value in settings.items():
        OmegaConf.update(config, path, value, merge=False, force_add=True)
    for name, value in own_options(job, TAKES).items():  # As on its command line, where `+` adds a key
        if not name.startswith("+") and OmegaConf.select(config, name, default=Ellipsis) is Ellipsis:
            raise ValueError(
                f"`conformance` has the option {name}, which verl's config lacks. To add it, write +{name}."
            )
        OmegaConf.update(config, name.removeprefix("+"), value, merge=False, force_add=True)
    return config


class Engine:
    """In place of the client of vLLM's servers."""

    def __init__(self, job: Job, swallowed: Swallowed) -> None:
        self.playback: Any = job.sampler
        self.swallowed = swallowed

    async def generate(self, prompt_ids: list[int], **_: Any) -> TokenOutput:
        with self.swallowed.noted():
            (raw,) = self.playback.play([prompt_ids])  # Rank 0 samples for all.
        ids, log_probs = up_to_stop(raw, [EOS]), getattr(raw, "log_probs", None)
        extra = {"ids": ids, "min_global_steps": 0, "max_global_steps": 0}
        return TokenOutput(token_ids=ids, log_probs=log_probs and log_probs[: len(ids)], extra_fields=extra)


class Reporter:
    """One of verl's steps is a rollout. The suite's is an update, which is what a worker's `train_batch` makes."""

    def __init__(self, job: Job, stack: ExitStack) -> None:
        self.job, self.micro_batches = job, list[list[TrainedSample]]()
        after(stack, engine_workers, "ppo_loss", self.note_samples)
        before(stack, engine_workers.TrainingWorker, "train_batch", self.stop_if_finished)
        after(stack, engine_workers.TrainingWorker, "train_batch", self.report)

    def stop_if_finished(self, *_: Any, **__: Any) -> None:
        if len(self.job.steps) == (self.job.stop_after or self.job.options["max_steps"]):
            raise Finished

    @torch.no_grad()
    def note_samples(self, _: Any, /, model_output: Any, data: Any, **__: Any) -> None:
        log_probs_BT, samples = no_padding_2_padding(model_output["log_probs"], data), []
        columns = (data[name].unbind() for name in ("prompts", "responses", "response_mask", "advantages"))
        for prompt, tokens, mask, advantages, log_probs in zip(*columns, log_probs_BT, strict=True):
            counted = mask.nonzero()[:, 0]
            values = (each[counted].tolist() for each in (tokens, advantages, log_probs))
            samples.append(TrainedSample(prompt.tolist(), *values))
        self.micro_batches.append(samples)

    def report(self, output: Any, worker: Any, /, *_: Any, **__: Any) -> None:
        log = {name: output["metrics"][name] for name in ("loss", "grad_norm")}
        samples, self.micro_batches = of_all_ranks(self.micro_batches), []
        self.job.report(worker.engine.module, log, samples=samples, moments=worker.engine.optimizer)
