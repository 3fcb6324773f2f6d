"""The oracle for inputs that the core does not take: reward models, parsed replies, routers and activated LoRA."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..api.job import Job
from . import load
from .conventions import ConventionsTrainer
from .episodes import with_whole_episodes
from .rewards import RewardModel, completion_of
from .trainer import Variant

if TYPE_CHECKING:
    from reference.losses import LossInputs
    from reference.rollout import Trajectory


class InputsTrainer(ConventionsTrainer):
    router_loss: Tensor | float = 0.0

    def __init__(self, model: Any, config: Any, job: Job, variant: Variant) -> None:
        rewards = [
            RewardModel(each, config.chat_template_kwargs, variant.fp64) if isinstance(each, str) else each
            for each in job.reward_funcs
        ]
        job_of_core = replace(job, reward_funcs=rewards)
        if job.tools or job.environment_factory:
            job_of_core = with_whole_episodes(job_of_core, self.log_rollout)
        super().__init__(model, config, job_of_core, variant)
        self.parses = job.algorithm == "grpo"
        self.router_coef = job.options.get("router_aux_loss_coef", getattr(model.config, "router_aux_loss_coef", 0))
        if job.peft_config:
            job.report_start(self.model)

    def prepare_model(self, model: Any, peft_config: Any) -> Any:
        """The core refuses activated LoRA. Here no completion repeats its invocation, so the model is causal."""
        return model.eval()

    def reward(self, trajectories: "list[Trajectory]", texts: list[str]) -> list[list[float]]:
        completions = [
            completion_of(self.processing_class, each.row["prompt"], each.prompt_ids, each.completion_ids, self.parses)
            for each in trajectories
        ]
        functions = self.reward_funcs
        self.reward_funcs = [
            lambda call=each, **given: call(**given | {"completions": completions}) for each in functions
        ]
        try:
            return super().reward(trajectories, texts)
        finally:
            self.reward_funcs = functions

    def log_probs(self, prompt_ids: Any, completion_ids: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self.router_coef and torch.is_grad_enabled():
            self.router_loss = self.router_coef * self.balancing_loss(prompt_ids, completion_ids)
        return super().log_probs(prompt_ids, completion_ids, *args, **kwargs)

    def balancing_loss(self, prompt_ids: list[list[int]], completion_ids: list[list[int]]) -> Tensor:
        """The model's own, over the micro-batch's prompts and completions."""
        rows = [torch.tensor(prompt + tokens) for prompt, tokens in zip(prompt_ids, completion_ids, strict=True)]
        ids_BL, mask_BL = (pad_sequence(each, batch_first=True) for each in (rows, list(map(torch.ones_like, rows))))
        with load.module("logprobs").precision_of(self.model, self.args.bf16):
            return self.model(input_ids=ids_BL, attention_mask=mask_BL, output_router_logits=True).aux_loss

    def loss(self, batch: "LossInputs") -> Tensor:
        return super().loss(batch) + self.router_loss

    def micro_batch_metrics(self, batch: "LossInputs", loss: Tensor) -> dict[str, Tensor]:
        logged = super().micro_batch_metrics(batch, loss)
        if "policy_loss" in logged:
            logged["policy_loss"] = (logged["policy_loss"] - self.router_loss).detach()
        return logged
