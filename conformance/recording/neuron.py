"""Recording the static-shape trainer."""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import replace
from itertools import compress
from typing import Any, Literal

import torch
from torch import Tensor

from neuron_impl.parallel.manual_tp_fsdp import ManualPlacement
from neuron_impl.training.device_batch import trajectories_of, unpack
from neuron_impl.training.step import chunks_of

from ..api.job import TrainedSample, numbers_in
from ..private.hooks import after, before
from ..subjects.neuron import samples_of
from ..trace.format import Sampled
from .notes import Notes, watch_rewards
from .view import Events, EventsCallback, State, TrainerView


class NeuronView(TrainerView):
    clips_before_update = False

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self.algorithm, self.library_config = trainer.args.algorithm, trainer.config_base
        self.data_parallel_size, self.is_rank_zero = trainer.args.world_size, trainer.ranks.is_rank_zero
        self.all_gather = trainer.ranks.all_gather
        self.adds_router_loss = hasattr(trainer.args, "router_aux_loss_coef")

    def attach(self, events: Events) -> None:
        self.trainer.add_callback(EventsCallback(events))

    @property
    def half_precision(self) -> Literal["bf16", "fp16"] | None:
        half = self.trainer.updater.learner.policy.half_type
        return None if half is None else "bf16" if half == torch.bfloat16 else "fp16"

    def bytes_of(self, weight: Tensor) -> int:
        return self.trainer.placement.full_shape(weight).numel() * weight.itemsize

    def read(self, weight: Tensor, tensor: Tensor) -> Tensor:
        if isinstance(placement := self.trainer.placement, ManualPlacement):
            return placement.full_tensor(weight, tensor).clone()
        return super().read(weight, tensor)

    def state(self, names: Collection[str]) -> State:
        optimizer, name_of = self.optimizer, {weight: name for name, weight in self.weights().items()}
        found: State = {}
        for kind, moments in zip(("exp_avg", "exp_avg_sq"), optimizer.moments, strict=False):
            pairs = zip(map(name_of.get, optimizer.weights), optimizer.to_host(moments), strict=False)  # On rank 0
            found[kind] = {name: each.clone() for name, each in pairs if name and name in names}
            found["step"] = {name: torch.tensor(optimizer.steps_taken) for name in found[kind]}
        return found

    def optimizer_kind(self) -> str:
        if inner := getattr(self.optimizer, "inner", None):
            return f"{type(inner).__module__}.{type(inner).__name__}"
        return "adamw" if self.optimizer.moments else "sgd"

    def watch(self, stack: ExitStack, notes: Notes) -> None:
        trainer, generator, safely = self.trainer, self.trainer.generator, notes.safely
        size, batches, last_update = trainer.args.micro_batch_size, list[Any](), trainer.last_update

        def begin_draw(examples: list[Any], *_: Any) -> None:
            rows = [row for row in examples for _ in range(generator.group_size)] if self.is_rank_zero else []
            notes.begin_draw(rows, len(trajectories_of(batches)) // size, is_episodes=generator.makes_episodes)

        def note_sampled(completions: Any, prompt_ids: Any, _: Any) -> None:
            if trainer.ranks.is_tp_leader and not generator.makes_episodes:
                notes.add_sampled(prompt_ids, completions)

        def note_served(completions: Any, _: Any, encoded: Any, number: int, *__: Any) -> None:
            note_sampled(completions, trainer.ranks.dp_shard(generator.request(encoded, number)[0]), None)

        def note_episodes(result: Any, *_: Any) -> None:
            for each in result.trajectories if generator.makes_episodes and trainer.ranks.is_tp_leader else ():
                notes.draw.sampled.append(
                    Sampled(
                        prompt_ids=each.prompt_ids,
                        ids=each.completion_ids,
                        env_mask=each.counted,
                        log_probs=each.sampler_log_probs,
                    )
                )

        def finish() -> None:
            trained = with_old_log_probs(trainer, batches) if trainer.last_update is not last_update else []
            if self.is_rank_zero and trained:
                for samples in chunks_of(trained, size):
                    notes.add_micro_batch(samples)
                of_rollout = trainer.loop.rollouts.latest_metrics if len(notes.step.draws) == 1 else {}
                notes.step.log = numbers_in(of_rollout | trainer.last_update.metrics)

        stack.callback(safely(finish))
        before(stack, generator, "sample_and_score", safely(begin_draw))
        after(stack, generator, "sampler", safely(note_sampled))
        after(stack, generator, "serve", safely(note_served))
        after(stack, generator, "sample_shard", safely(note_episodes))
        before(stack, trainer.updater, "weigh_by_entropy", lambda batch, *_: batches.append(batch))
        watch_rewards(stack, trainer.rewards, notes)


def with_old_log_probs(trainer: Any, batches: list[Any]) -> list[TrainedSample]:
    """Every rank calls this."""
    samples = samples_of(update := trainer.last_update)
    old = trainer.updater.backend.download([[row.old_log_probs_T for row in batch.rows] for batch in batches])
    old_BT: Any = unpack(batches, old)
    triples = zip(samples, update.samples, old_BT.tolist(), strict=True)
    return [replace(sample, old_log_probs=list(compress(values, each.counted))) for sample, each, values in triples]
