"""Each trainer, set up to do a work and to report after each step. This runs in the side's own process."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from peft import LoraConfig
from torch import Tensor
from transformers import AutoTokenizer, LogitsProcessorList, PrinterCallback, TrainerCallback

from .private import dynamo_graph_count, trl_logits_as_on_a_gpu, wrap_trl_sampling
from .works import GROUP, Work

QUIET: dict[str, Any] = {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
FILLER = 300


@dataclass
class Side:
    work: Work
    model: str
    options: dict[str, Any]
    rollouts: int
    after_step: Callable[[dict[str, float]], None]
    sampling_seconds: float = 0.0
    lengths: list[int] = field(default_factory=list)  # Of the completions that were last rewarded

    def __post_init__(self) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(self.model, padding_side="left")
        self.stop = self.tokenizer.eos_token_id
        self.arguments = {
            "reward_funcs": self.reward,
            "train_dataset": self.work.rows(self.tokenizer, self.rollouts),
            "processing_class": self.tokenizer,
            "peft_config": LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
        }

    def reward(self, completion_ids: list[list[int]], **_: Any) -> list[float]:
        self.lengths = list(map(len, completion_ids))
        return [index % GROUP / GROUP for index in range(len(completion_ids))]

    def timed(self, sample: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            started = time.perf_counter()
            result = sample(*args, **kwargs)  # It gives lists, so the device has finished.
            self.sampling_seconds += time.perf_counter() - started
            return result

        return call

    def ending_on_time(self, logits_BV: Tensor, sampled: int, lengths: list[int]) -> Tensor:
        """The stop token is certain at each completion's length, and impossible elsewhere."""
        logits_BV[:, self.stop] = logits_BV.new_tensor([1e4 if sampled + 1 == each else -1e4 for each in lengths])
        return logits_BV

    def callback(self) -> Any:
        callback = TrainerCallback()
        callback.on_log = lambda *_, logs, **__: self.after_step(logs) if "loss" in logs else None
        return callback

    def trl(self) -> None:
        from datasets import Dataset
        from trl import GRPOConfig, GRPOTrainer

        config = GRPOConfig(**self.options | QUIET, activation_checkpointing=False, disable_dropout=True)
        arguments = self.arguments | {"train_dataset": Dataset.from_list(self.arguments["train_dataset"])}
        trainer = GRPOTrainer(self.model, args=config, callbacks=[self.callback()], **arguments)
        trainer.remove_callback(PrinterCallback)
        generate, lengths = trainer.model.generate, self.work.completion_lengths

        def on_time(**inputs: Any) -> Any:
            width = inputs["input_ids"].shape[1]
            end = [lambda ids_BL, logits_BV: self.ending_on_time(logits_BV, ids_BL.shape[1] - width, lengths)]
            return generate(**inputs, logits_processor=LogitsProcessorList(end))

        trainer.model.generate = on_time
        wrap_trl_sampling(trainer, self.timed)
        trainer.train()

    def trl_compact(self) -> None:
        with trl_logits_as_on_a_gpu():
            self.trl()

    def reference(self) -> None:
        from reference import GRPOConfig, GRPOTrainer

        trainer = GRPOTrainer(self.model, args=GRPOConfig(**self.options), **self.arguments)
        sampler = trainer.sampler

        def sample_group(prompt_ids: list[list[int]], seeds: list[int], lengths: list[int]) -> list[list[int]]:
            steps = count()

            def end(module: Any, inputs: Any, logits_BLV: Tensor) -> None:
                self.ending_on_time(logits_BLV[:, -1], next(steps), lengths)

            with trainer.model.get_output_embeddings().register_forward_hook(end):
                return sampler(prompt_ids, seeds)

        def on_time(prompt_ids: list[list[int]], seeds: list[int]) -> list[list[int]]:
            """Group by group, as the reference's sampler goes."""
            groups, lengths = [slice(n, n + GROUP) for n in range(0, len(seeds), GROUP)], self.work.completion_lengths
            return [ids for each in groups for ids in sample_group(prompt_ids[each], seeds[each], lengths[each])]

        trainer.sampler = self.timed(on_time)
        trainer.train(self.after_step)

    def static(self, backend: str, **overrides: Any) -> None:
        from neuron_impl import NeuronGRPOConfig, NeuronGRPOTrainer

        options: dict[str, Any] = (
            self.options | QUIET | {"backend": backend, "activation_checkpointing": False} | overrides
        )
        trainer = NeuronGRPOTrainer(
            self.model, args=NeuronGRPOConfig(**options), callbacks=[self.callback()], **self.arguments
        )
        trainer.remove_callback(PrinterCallback)
        sampler: Any = trainer.generator.sampler
        read, lengths = sampler.read, self.work.completion_lengths

        def on_time(tokens_BC: Tensor, indices: list[int]) -> list[list[int]]:
            """A traced graph takes no hook, so the tokens are changed as the host reads them."""
            return [
                [self.stop if n == lengths[index] else FILLER if t == self.stop else t for n, t in enumerate(tokens, 1)]
                for index, tokens in zip(indices, read(tokens_BC, indices), strict=True)
            ]

        sampler.read, trainer.generator.sampler = on_time, self.timed(sampler)
        trainer.train()


def compiles_so_far(side: str) -> int:
    if side == "xla":
        from torch_xla.debug import metrics

        return (metrics.metric_data("CompileTime") or [0])[0]
    return dynamo_graph_count()
