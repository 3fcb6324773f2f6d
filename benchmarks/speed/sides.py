"""Each trainer, set up to do a work and to report after each rollout. This runs in the side's own process."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, fields
from itertools import count, cycle
from typing import Any
from unittest.mock import patch

import torch
from peft import LoraConfig
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, LogitsProcessorList, PrinterCallback, TrainerCallback

from .private import dynamo_graph_count, trl_logits_as_on_a_gpu, wrap_trl_sampling
from .works import GROUP, TURNS, Turn, Work

QUIET: dict[str, Any] = {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
FILLER = 300


@dataclass
class Side:
    work: Work
    model: str
    options: dict[str, Any]
    rollouts: int
    after_rollout: Callable[[dict[str, float]], None]  # Takes the latest of each metric, once the updates are done
    first_rollout: int = 0
    on_train_begin: Callable[[], None] = lambda: None
    sampling_seconds: float = 0.0
    lengths: list[int] = field(default_factory=list)  # Of the completions that were last rewarded

    def __post_init__(self) -> None:
        self.steps, self.log = 0, dict[str, float]()
        self.tokenizer = AutoTokenizer.from_pretrained(self.model, padding_side="left")
        self.stop = self.tokenizer.eos_token_id
        self.plan = self.work.plan(self.tokenizer, self.rollouts)
        self.arguments: dict[str, Any] = self.work.trainer_arguments(self.tokenizer) | {
            "reward_funcs": self.reward,
            "train_dataset": self.plan.rows[self.first_rollout * self.work.prompts :],
            "processing_class": self.tokenizer,
            "peft_config": LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
        }

    def reward(self, completion_ids: list[list[int]], **_: Any) -> list[float]:
        self.lengths = list(map(len, completion_ids))
        return list(map(self.work.reward, range(len(completion_ids))))

    def after_step(self, log: dict[str, float]) -> None:
        self.steps, self.log = self.steps + 1, self.log | log
        if self.steps % self.work.updates == 0:
            self.after_rollout(self.log)

    def timed(self, sample: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            started = time.perf_counter()
            result = sample(*args, **kwargs)  # It gives lists, so the device has finished.
            self.sampling_seconds += time.perf_counter() - started
            return result

        return call

    def as_planned(self, logits_BV: Tensor, sampled: int, turns: list[Turn]) -> Tensor:
        """A planned token is certain, and the stop token is impossible elsewhere."""
        planned = [turn[sampled] if sampled < len(turn) else None for turn in turns]
        tokens_B1 = logits_BV.new_tensor([[self.stop if each is None else each] for each in planned], dtype=torch.long)
        return logits_BV.scatter_(1, tokens_B1, logits_BV.new_tensor([[-1e4 if n is None else 1e4] for n in planned]))

    def callback(self) -> Any:
        callback = TrainerCallback()
        callback.on_log = lambda *_, logs, **__: self.after_step(logs) if "loss" in logs else None
        callback.on_train_begin = lambda *_, **__: self.on_train_begin()
        return callback

    def trl(self, load: Callable[[str], Any] = str, **options: Any) -> None:
        from datasets import Dataset
        from trl import GRPOConfig, GRPOTrainer

        has_new_name = "activation_checkpointing" in {each.name for each in fields(GRPOConfig)}
        options["activation_checkpointing" if has_new_name else "gradient_checkpointing"] = False
        config = GRPOConfig(**self.options | QUIET | options, disable_dropout=True)
        arguments = self.arguments | {"train_dataset": Dataset.from_list(self.arguments["train_dataset"])}
        trainer = GRPOTrainer(load(self.model), args=config, callbacks=[self.callback()], **arguments)
        trainer.remove_callback(PrinterCallback)
        generate, by_turn = trainer.model.generate, cycle(map(list, zip(*self.plan.turns, strict=True)))

        def on_time(**inputs: Any) -> Any:
            width, turns = inputs["input_ids"].shape[1], next(by_turn)
            end = [lambda ids_BL, logits_BV: self.as_planned(logits_BV, ids_BL.shape[1] - width, turns)]
            return generate(**inputs, logits_processor=LogitsProcessorList(end))

        trainer.model.generate = on_time
        wrap_trl_sampling(trainer, self.timed)
        trainer.train()

    def trl_compact(self, **options: Any) -> None:
        with trl_logits_as_on_a_gpu():
            self.trl(**options)

    def trl_static(self) -> None:
        self.trl_compact(cache_implementation="static")

    def trl_batching(self) -> None:
        """transformers' continuous batching takes no hook, so each request gets its length as its limit."""
        from transformers.generation import ContinuousBatchingManager

        add, lengths = ContinuousBatchingManager.add_request, self.plan.completion_lengths

        def on_time(manager: Any, request_id: str, **given: Any) -> Any:
            length = lengths[int(request_id.rpartition("_")[2]) % len(lengths)]
            return add(manager, request_id=request_id, **given | {"max_new_tokens": length, "eos_token_id": -1})

        # By default its cache would take most of the machine's memory.
        room = {"num_blocks": 2 * len(lengths) + 8, "block_size": 256, "max_batch_tokens": 1024}
        with patch.object(ContinuousBatchingManager, "add_request", on_time):
            self.trl_compact(use_transformers_continuous_batching=True, transformers_continuous_batching_config=room)

    def unsloth(self) -> None:
        """Its trainer on the plain model of transformers, as `grpo-check unsloth` runs it."""
        from conformance.subjects.peers.unsloth import shims

        def load(name: str) -> Any:
            return shims.as_its_model(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))

        os.environ |= shims.precision(self.options["bf16"])
        self.trl(load, **shims.OPTIMIZER)

    def reference(self) -> None:
        from reference import GRPOConfig, GRPOTrainer

        trainer = GRPOTrainer(self.model, args=GRPOConfig(**self.options), **self.arguments)
        sampler = trainer.sampler

        def sample_group(prompt_ids: list[list[int]], seeds: list[int], turns: list[Turn]) -> list[list[int]]:
            steps = count()

            def end(module: Any, inputs: Any, logits_BLV: Tensor) -> None:
                self.as_planned(logits_BLV[:, -1], next(steps), turns)

            with trainer.model.get_output_embeddings().register_forward_hook(end):
                return sampler(prompt_ids, seeds)

        def on_time(prompt_ids: list[list[int]], seeds: list[int]) -> list[list[int]]:
            """Group by group, as the reference's sampler goes."""
            groups, turns = [slice(n, n + GROUP) for n in range(0, len(seeds), GROUP)], [t for (t,) in self.plan.turns]
            return [ids for each in groups for ids in sample_group(prompt_ids[each], seeds[each], turns[each])]

        trainer.sampler = self.timed(on_time)
        trainer.train(self.after_step)

    def static(self, backend: str, **overrides: Any) -> None:
        from neuron_impl import NeuronGRPOConfig, NeuronGRPOTrainer

        as_in_a_long_run = {"skip_flat_groups": True}
        options: dict[str, Any] = self.options | QUIET | as_in_a_long_run | overrides
        options |= {"backend": backend, "activation_checkpointing": False}
        trainer = NeuronGRPOTrainer(
            self.model, args=NeuronGRPOConfig(**options), callbacks=[self.callback()], **self.arguments
        )
        trainer.remove_callback(PrinterCallback)
        sampler: Any = trainer.generator.episode_sampler or trainer.generator.sampler
        if trainer.generator.episode_sampler:
            sampler.sampler.stop_ids = ()
        timed = patch.object(type(sampler), "__call__", self.timed(type(sampler).__call__))
        with timed, self.completions_changed(), self.turns_changed():
            trainer.train()

    def completions_changed(self) -> AbstractContextManager[Any]:
        """A traced or captured graph takes no hook, so the tokens are changed as the host reads them."""
        from neuron_impl.sampling.request import Request

        add = Request.add

        def on_time(request: Request, index: int, new: list[int]) -> bool:
            places = enumerate(new, len(request.tokens[index]) + 1)
            end = self.plan.completion_lengths[index % len(self.plan.turns)]
            return add(request, index, [self.stop if n == end else FILLER if t == self.stop else t for n, t in places])

        return patch.object(Request, "add", on_time)

    def turns_changed(self) -> AbstractContextManager[Any]:
        """The same for episodes. The device knows no stop token, so the host ends each turn."""
        from neuron_impl.sampling.turns import EpisodeWave

        advance = EpisodeWave.advance

        def on_time(wave: EpisodeWave, episodes: Any) -> None:
            advance(wave, episodes)
            for slot in wave.slots:
                turn: Any = self.plan.turns[slot.episode][min(episodes.all[slot.episode].iterations, TURNS - 1)]
                if slot.is_running and len(slot.completion) - slot.turn_start >= len(turn):
                    slot.completion[slot.turn_start :] = turn
                    slot.cached, slot.is_running = len(slot.completion), False
                    episodes.end_turn(slot.episode, turn)
                    wave.steps = restarted(wave)

        def restarted(wave: EpisodeWave) -> Iterator[Any]:
            yield from wave.start()

        return patch.object(EpisodeWave, "advance", on_time)


def compiles_so_far(side: str) -> int:
    if side == "xla":
        from torch_xla.debug import metrics

        return (metrics.metric_data("CompileTime") or [0])[0]
    return dynamo_graph_count()
