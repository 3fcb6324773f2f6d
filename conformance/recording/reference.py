"""Recording the reference, its core alone, or a fork of either."""

from contextlib import ExitStack
from typing import Any

import torch

from ..api.job import numbers_in
from ..oracle import load as oracle
from ..oracle.recording import samples_in
from ..private.hooks import Hook, after, around, before
from ..trace.format import Sampled
from .notes import Notes, distinct, watch_rewards
from .reward_functions import watch_functions
from .view import Events, TrainerView


class ReferenceView(TrainerView):
    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        configs, ranks = oracle.module("extras.config"), getattr(trainer, "ranks", None)
        is_grpo = hasattr(trainer.args, "loss_type")
        self.algorithm, self.library_config = ("grpo", configs.GRPOConfig) if is_grpo else ("rloo", configs.RLOOConfig)
        self.data_parallel_size, self.is_rank_zero = (ranks.dp_size, ranks.is_rank_zero) if ranks else (1, True)
        self.all_gather = ranks.all_gather if ranks else lambda value: [value]
        # Every rank of a tensor-parallel group calls the rewards, on the same completions.
        tensor_parallel_size = getattr(trainer.args, "tensor_parallel_size", 1)
        self.is_tp_leader = tensor_parallel_size == 1 or torch.distributed.get_rank() % tensor_parallel_size == 0

    def attach(self, events: Events) -> None:
        def step(method: Hook) -> Any:
            events.begin_step()
            metrics = method()
            events.end_step()
            return metrics

        for_the_run = ExitStack()
        around(for_the_run, self.trainer, "step", step)
        before(for_the_run, self.trainer, "update", lambda *_: events.before_update())
        after(for_the_run, self.trainer, "update", lambda *_: events.after_update())

    def watch(self, stack: ExitStack, notes: Notes) -> None:
        """Every rank knows the whole of all but the calls of the rewards, so rank 0 notes it."""
        trainer, safely, scored = self.trainer, notes.safely, list[Any]()
        losses, logged = list[None](), len(trainer.state.log_history)

        def begin_draw(rows: list[Any]) -> None:
            is_episodes = bool(trainer.rollout_func or getattr(trainer, "environments", None))
            notes.begin_draw(rows if self.is_rank_zero else [], len(losses), is_episodes)

        def note_episodes(trajectories: list[Any], *_: Any) -> None:
            for each in trajectories:
                notes.draw.sampled.append(
                    Sampled(
                        prompt_ids=each.prompt_ids,
                        ids=each.completion_ids,
                        env_mask=each.mask,
                        log_probs=each.sampler_log_probs or None,
                    )
                )

        def note_scored(prompt_ids: Any, completion_ids: Any, *_: Any, **__: Any) -> None:
            if torch.is_grad_enabled():
                scored[:] = zip(prompt_ids, completion_ids, strict=True)

        def finish() -> None:
            for log in trainer.state.log_history[logged:]:
                notes.step.log = numbers_in(log)

        for name in ("sample", "run_episodes"):
            before(stack, trainer, name, safely(begin_draw))
        before(stack, trainer, "loss", lambda *_: losses.append(None))
        if not hasattr(trainer, "rewards"):
            watch_functions(stack, trainer, distinct(trainer.reward_names), notes)
        elif self.is_tp_leader:
            watch_rewards(stack, trainer.rewards, notes)
        if self.is_rank_zero:
            stack.callback(safely(finish))
            after(stack, trainer, "generate", safely(lambda found, prompts, _: notes.add_sampled(prompts, found)))
            after(stack, trainer, "run_episodes", safely(note_episodes))
            before(stack, trainer, "log_probs", safely(note_scored))
            before(stack, trainer, "loss", safely(lambda batch: notes.add_micro_batch(samples_in(batch, scored))))
