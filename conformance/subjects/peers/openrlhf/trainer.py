"""OpenRLHF, run by its own command line: its dataset, agent executor, experience maker and DeepSpeed's ZeRO-2."""

from . import shims  # isort: skip

import runpy
import sys
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from openrlhf.models import PolicyLoss
from openrlhf.trainer import ppo_trainer
from openrlhf.trainer.ray import ppo_actor
from openrlhf.utils.agent import SingleTurnAgentExecutor
from torch import Tensor

from scenarios.kinds import Run
from scenarios.vocabulary import EOS

from ....api.job import Job, TrainedSample
from ....api.results import Mismatch
from ....api.script import up_to_stop
from ....fixtures.runs import pristine_model
from ....private.hooks import after, before
from ..base import (
    Finished,
    Peer,
    Swallowed,
    left_to_vllm,
    load_tokenizers_as_saved,
    rewards_of,
    step_spans_rollouts,
    steps_per_rollout,
)
from ..stand_ins import ActorHandle
from .options import AVERAGES, TAKES, arguments_of

# Each class that a subclass may replace, and the module that builds it
BUILT_IN = {
    ppo_actor.ActorPPOTrainer: ppo_actor,
    PolicyLoss: ppo_actor,
    ppo_trainer.RemoteExperienceMaker: ppo_trainer,
    ppo_trainer.SamplesGenerator: ppo_trainer,
}


class Subject(Peer):
    family, replaced, stock_classes = "openrlhf", shims.REPLACED, tuple(BUILT_IN)
    applies_tuning = ("gradient_checkpointing",)
    declared = {
        **{"std_epsilon": 1e-9, "kl_clamp": 10.0, "advantage_clamp": 10.0, "token_mean_over": "step"},
        **{"kl_mean": "tokens", "entropy_mean": "tokens", "micro_batches": "observed", "logged_loss": "other"},
        "decay_by_name": ["bias", "norm.weight", "ln_f.weight"],
        "takes": TAKES,
        "fixed": {"shuffle_dataset": True, "optim": "adamw_torch"},
        "supports": ["grpo", "resume", "correction", "text", "default_attention", "experts", "linear_attention"],
        "defaults": {"loss_type": "dapo", "beta": 0.01, "kl_in_reward": True, "kl_estimator": "k1"}
        | {"adam_beta2": 0.95, "max_grad_norm": 1.0, "warmup_steps": 0.03, "lr_scheduler_type": "cosine_with_min_lr"}
        | {"lr_scheduler_kwargs": {"min_lr_rate": 0.1}},
    }

    def declines(self, run: Run) -> str:
        options, loss_type = run.options, run.options.get("loss_type")
        is_cut_short = options["max_steps"] % steps_per_rollout(options) or run.steps_in_an_epoch < run.steps
        reasons = {
            f"OpenRLHF has no loss like {loss_type!r}.": loss_type not in AVERAGES,
            "Its GSPO always averages by sequence.": options.get("importance_sampling_level") == "sequence"
            and (loss_type != "grpo" or run.recording.sampler_gap),
            "Its GRPO has no scale_rewards='batch'.": options.get("scale_rewards") == "batch",
            "It saves only between rollouts.": (run.interrupted_after or 0) % steps_per_rollout(options),
            "Its schedule is laid out over whole epochs.": is_cut_short and options["lr_scheduler_type"] != "constant",
            "It corrects a whole completion by its mean ratio.": options.get(
                "vllm_importance_sampling_mode", ""
            ).startswith("sequence"),
            "It cannot go on from an adapter.": run.model.lora or run.model.adapter,
            "It loads the model itself, from its folder.": run.model.wrappers,
        }
        own = next((reason for reason, holds in reasons.items() if holds), "")
        return left_to_vllm(run) or step_spans_rollouts(run) or own

    def run(self, job: Job, stack: ExitStack) -> None:
        shims.apply(stack, ActorHandle(Engine(job)), job.options.get("bf16", False))
        load_tokenizers_as_saved(stack)
        Reporter(job, stack)
        stack.enter_context(patch.object(BUILT_IN[self.stock_class], self.stock_class.__name__, self.trainer_class))
        stack.enter_context(patch.object(sys, "argv", ["train_ppo_ray", *arguments_of(job)]))
        torch.manual_seed(job.options.get("seed", 0))
        runpy.run_module("openrlhf.cli.train_ppo_ray", run_name="__main__")


class Engine:
    """In place of the Ray actor that holds vLLM. Its executor tokenises, and calls the reward."""

    def __init__(self, job: Job) -> None:
        self.job, self.swallowed, self.executor = job, Swallowed(), SingleTurnAgentExecutor(["unused"])
        self.executor.reward_func, self.tokenizer = self.reward, job.load_tokenizer()
        self.by_query: dict[str, list[list[int]]] = {}

    def get_num_unfinished_requests(self) -> int:
        return 0

    async def generate_responses(self, num_samples: int, **request: Any) -> list[Any]:
        responses = [await self.executor.execute(llm_engine=self, **request) for _ in range(num_samples)]
        self.swallowed.raise_first()
        return responses

    async def generate(self, prompt_ids: list[int], *_: Any, **__: Any) -> Any:
        assert self.job.sampler
        (raw,) = self.job.sampler([prompt_ids])
        ids = up_to_stop(raw, [EOS])
        self.by_query.setdefault(self.tokenizer.decode(prompt_ids + ids), []).append(ids)
        values = zip(ids, getattr(raw, "log_probs", []), strict=False)
        log_probs = [{token: SimpleNamespace(logprob=value)} for token, value in values]
        reason = "stop" if EOS in ids else "length"
        return SimpleNamespace(outputs=[SimpleNamespace(token_ids=ids, finish_reason=reason, logprobs=log_probs)])

    def reward(self, queries: list[str], _: list[str], labels: list[int]) -> dict[str, float]:
        """A query is the text of the prompt and the completion, with their special tokens."""
        with self.swallowed.noted():
            if not self.by_query.get(queries[0]):
                raise Mismatch("rewards", f"The reward was given {queries[0]!r:.300}, which was not sampled.")
            ids = self.by_query[queries[0]].pop(0)
            text = self.tokenizer.decode(ids, skip_special_tokens=True)
            return {"rewards": rewards_of(self.job, self.job.reward_funcs[0], labels, [text], [ids])[0]}


class Reporter:
    def __init__(self, job: Job, stack: ExitStack) -> None:
        self.job, self.samples = job, list[TrainedSample]()
        # In bf16 it loads the checkpoint rounded. A real one is rounded already, so that is no part of the update.
        start = pristine_model(job).named_parameters() if job.options.get("bf16") else ()
        self.lost = {name: (weight - weight.bfloat16()).detach().double() for name, weight in start}
        before(stack, ppo_trainer.SamplesGenerator, "generate_samples", self.stop_if_finished)
        before(stack, ppo_actor.ActorPPOTrainer, "training_step", self.begin_micro_batch)
        after(stack, ppo_actor.ActorPPOTrainer, "training_step", self.end_micro_batch)
        after(stack, ppo_actor.Actor, "forward", self.note_log_probs)

    def stop_if_finished(self, *_: Any, **__: Any) -> None:
        if len(self.job.steps) == (self.job.stop_after or self.job.options["max_steps"]):
            raise Finished

    def begin_micro_batch(self, trainer: Any, *_: Any, **__: Any) -> None:
        self.stop_if_finished()
        self.steps_before = trainer.actor.model.global_steps

    def note_log_probs(self, output: Any, *_: Any, **__: Any) -> None:
        if isinstance(output, tuple):
            self.log_probs_BL: Tensor = output[0].detach()

    def end_micro_batch(self, status: Any, trainer: Any, batch: Any, *_: Any, **__: Any) -> None:
        """Its masks and values start at a sequence's second token."""
        for row, mask_L in enumerate(batch.action_mask.bool()):
            ids_L = batch.sequences[row]
            columns = ids_L[1:], batch.advantages[row], self.log_probs_BL[row]
            prompt = ids_L[: int(mask_L.int().argmax()) + 1].tolist()
            self.samples.append(TrainedSample(prompt, *(each[mask_L].tolist() for each in columns)))
        if (engine := trainer.actor.model).global_steps > self.steps_before:
            shims.link_moments(engine)
            named = dict(engine.module.named_parameters())
            weights = {name: safe_get_full_fp32_param(each) + self.lost.get(name, 0) for name, each in named.items()}
            moments = {name: safe_get_full_optimizer_state(each, "exp_avg") for name, each in named.items()}
            log = {"grad_norm": status["metrics"]["actor_grad_norm"]}
            self.job.report(weights, log, samples=self.samples, moments=moments)
            self.samples = []
