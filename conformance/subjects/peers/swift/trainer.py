"""ms-swift's GRPO, run by its own `swift rlhf` pipeline: its arguments, dataset, template, engine and trainer."""

from . import shims  # isort: skip

from contextlib import ExitStack
from dataclasses import replace
from typing import Any
from unittest.mock import patch

from swift.arguments import RLHFArguments
from swift.pipelines.train.rlhf import SwiftRLHF
from swift.rlhf_trainers.grpo_trainer import GRPOTrainer
from swift.template import TemplateMeta, register_template
from swift.trainers import TrainerFactory
from transformers import AutoConfig
from transformers.trainer_utils import get_last_checkpoint

from scenarios.kinds import Run
from scenarios.text import SIZE

from ....api.job import Job, TrainedSample
from ....private.hooks import Hook, around
from ...callback import QUIET, Reporter
from ...ranks import of_all_ranks
from ..base import Peer, as_messages, load_tokenizers_as_saved, rewards_of, saved_rows
from ..conventions import SWIFT
from .internals import RENAMED, after_scoring, with_trl_meanings

SAME = (
    *("seed", "bf16", "num_generations", "per_device_train_batch_size", "gradient_accumulation_steps", "max_steps"),
    *("steps_per_generation", "generation_batch_size", "num_iterations", "num_train_epochs", "max_completion_length"),
    *("temperature", "top_k", "top_p", "min_p", "loss_type", "epsilon", "epsilon_high", "delta", "beta"),
    *("importance_sampling_level", "scale_rewards", "top_entropy_quantile", "reward_weights", "sync_ref_model"),
    *("ref_model_sync_steps", "ref_model_mixup_alpha", "optim", "learning_rate", "lr_scheduler_type", "warmup_steps"),
    *("lr_scheduler_kwargs", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm"),
)
EVERY_TOKEN = 10**6
LOSS_TYPES = ("grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo")
MODEL_TYPES = {"gemma2": "gemma2", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3_moe": "qwen3_moe", "mistral": "mistral"}
# ms-swift has a template of its own for each family of models. These are the suite's, in that form.
PLAIN = TemplateMeta("suite-plain", [], ["{{QUERY}}"], None)
WORDS = TemplateMeta("suite-words", ["<bos> "], ["<user> {{QUERY}} <end> <assistant> "], [" <end> "], ["<end>"])
BYTES = TemplateMeta(
    "suite-bytes",
    prefix=["<|begin|><|system|>\n{{SYSTEM}}<|end|>\n"],
    prompt=["<|user|>\n{{QUERY}}<|end|>\n<|assistant|>\n"],
    chat_sep=["<|end|>\n"],
    suffix=["<|end|>"],
    default_system="add it",
)


class Subject(Peer):
    family, replaced, stock_classes = "swift", shims.REPLACED, (GRPOTrainer,)
    applies_tuning = ("gradient_checkpointing",)
    declared = {
        **SWIFT,
        "takes": (*SAME, *RENAMED),
        "supports": [
            *("grpo", "resume", "sharding", "saving", "text", "default_attention", "experts", "peft", "epochs"),
        ],
        "defaults": {"beta": 0.04, "temperature": 0.9, "shuffle_dataset": True, "lr_scheduler_type": "cosine"}
        | {"weight_decay": 0.1, "adam_beta2": 0.95, "max_grad_norm": 1.0},
    }

    def declines(self, run: Run) -> str:
        model, options, tokenizer = run.model, run.options, run.model.tokenizer
        reasons = {
            f"ms-swift has no loss_type {options.get('loss_type')!r}.": options.get("loss_type") not in LOSS_TYPES,
            f"ms-swift has no model type for {model.family}.": model.family not in ("llama", *MODEL_TYPES),
            "It leaves BOS to the prompt's template.": model.adds_bos and not run.recording.is_chat,
            "Its templates are its own, and the suite has written none for this chat.": run.recording.form == "tools"
            or (tokenizer and tokenizer.thinking == "opens"),
            "Its docs have the user give CISPO's cap.": options.get("loss_type") == "cispo"
            and not options.get("epsilon_high"),
            "Each rank takes the entropy quantile and bnpo's mean over its own tokens.": run.devices > 1
            and (options.get("top_entropy_quantile", 1) < 1 or options.get("loss_type") == "bnpo"),
            "It loads the model itself, from its folder.": model.adapter == "merged" or model.wrappers,
        }
        return next((reason for reason, holds in reasons.items() if holds), "")

    def run(self, job: Job, stack: ExitStack) -> None:
        def train(method: Hook, pipeline: Any, trainer: Any) -> Any:
            if job.sampler:
                shims.force_tokens(stack, trainer.model, job.sampler)
            else:
                shims.keep_sampled_pads(stack, trainer)
            after_scoring(stack, trainer, micro_batches.append)
            trainer.add_callback(SwiftReporter(job, take_samples))
            result = method(pipeline, trainer)
            if job.saves:
                trainer.save_model(job.output_dir)
            return result

        def take_samples() -> list[TrainedSample]:
            samples, micro_batches[:] = of_all_ranks(micro_batches), []
            return samples

        micro_batches: list[list[TrainedSample]] = []
        load_tokenizers_as_saved(stack)
        stack.enter_context(patch.object(TrainerFactory, "get_trainer_cls", lambda _: self.trainer_class))
        around(stack, SwiftRLHF, "train", train)
        SwiftRLHF(RLHFArguments(**inputs_of(job), **options_of(job))).main()


class SwiftReporter(Reporter):
    def exact(self, logs: dict[str, Any]) -> dict[str, Any]:
        """On several ranks its `kl` is the mean of their means, where TRL's is over all tokens."""
        log = with_trl_meanings(logs, self.job.options.get("importance_sampling_level") == "sequence")
        return {name: value for name, value in log.items() if name != "kl" or self.job.devices == 1}


def inputs_of(job: Job) -> dict[str, Any]:
    config = AutoConfig.from_pretrained(job.model_path)
    is_plain, has_bytes = isinstance(job.rows[0]["prompt"], str), len(job.load_tokenizer()) == SIZE
    template = PLAIN if is_plain else BYTES if has_bytes else WORDS
    register_template(replace(template, stop_words=[]), exist_ok=True)
    rows = [{"messages": as_messages(row["prompt"]), "key": row["key"]} for row in job.rows]
    adapters = [job.adapter_path] if job.adapter_path else []
    return {
        **{"rlhf_type": "grpo", "model": job.model_path, "model_type": MODEL_TYPES.get(config.model_type, "llama")},
        **{"template": template.template_type, "dataset": [saved_rows(rows)], "split_dataset_ratio": 0},
        **{"tuner_type": "lora" if adapters else "full", "adapters": adapters},
        "ref_adapters": adapters if job.options.get("beta") else [],
        "reward_funcs": [in_its_form(job, each) for each in job.reward_funcs],
        "attn_impl": None if job.default_attention else "eager",
        **{"use_cpu": job.device == "cpu", "torch_dtype": "float32", "dataloader_num_workers": 0},
        "ddp_backend": "gloo" if job.devices > 1 and job.device == "cpu" else None,
        "check_model": False,  # It would ask ModelScope.
        **{"output_dir": job.output_dir, "add_version": False},
        "resume_from_checkpoint": get_last_checkpoint(job.output_dir) if job.resume else None,
    }


def options_of(job: Job) -> dict[str, Any]:
    options = {RENAMED.get(name, name): value for name, value in job.options.items() if value is not None}
    tuning = {name: value for name, value in job.tuning.items() if name in Subject.applies_tuning}
    if not job.at_defaults:  # Its engine cannot turn top-k off, which defaults/filters shows.
        options = {"adam_beta2": 0.999} | options | {"top_k": options.get("top_k") or EVERY_TOKEN}
    return {"bf16": False, "fp16": False} | options | tuning | QUIET | {"report_to": []}


def in_its_form(job: Job, function: Any) -> Any:
    """Its rewards get a completion's special tokens too, all but the last stop token. Any other text is passed on."""
    tokenizer = job.load_tokenizer()

    def without_special_tokens(text: str, ids: list[int]) -> str:
        kept = [token for token in ids if token != tokenizer.pad_token_id]
        is_as_sampled = text in (tokenizer.decode(kept), tokenizer.decode(kept[:-1]))
        return tokenizer.decode(ids, skip_special_tokens=True) if is_as_sampled else text

    def reward(completions: list[str], key: list[int], response_token_ids: list[Any], **_: Any) -> Any:
        texts = list(map(without_special_tokens, completions, response_token_ids))
        return rewards_of(job, function, key, texts, response_token_ids)

    reward.__name__ = function.__name__
    return reward
