"""Recording TRL's trainers and their subclasses."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from statistics import fmean
from typing import Any, Literal

import torch
import trl
from accelerate.utils import gather_object
from torch import Tensor, nn

from ..api.tensors import full_tensor
from ..private.hooks import Hook, after, around, before
from ..private.trl import CALL_REWARDS, PREPARE_MICRO_BATCH, ROLL_OUT, unlogged_metrics
from ..subjects.trl.recording import MicroBatches
from ..subjects.trl.trainer import CONVENTIONS
from ..trace.format import Rewarded, Sampled
from ..trace.values import as_data
from .notes import Notes, distinct, set_values
from .reward_functions import watch_functions
from .view import Events, EventsCallback, TrainerView

SETTINGS = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty"),
    *("no_repeat_ngram_size", "max_new_tokens"),
)
RENORMALISED = "TRL renormalises its log-probs over the tokens that vLLM's filters kept, and the oracle does not."


class TrlView(TrainerView):
    conventions, continues_last_turn = CONVENTIONS, False
    drops_adapter = False  # To make the reference policy

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        is_grpo = any(cls.__name__.endswith("GRPOTrainer") for cls in type(trainer).__mro__)
        self.algorithm, self.library_config = ("grpo", trl.GRPOConfig) if is_grpo else ("rloo", trl.RLOOConfig)
        self.data_parallel_size, self.is_rank_zero = trainer.accelerator.num_processes, trainer.is_world_process_zero()
        self.all_gather = lambda value: gather_object([value]) if self.data_parallel_size > 1 else [value]
        self.adds_router_loss = hasattr(trainer.args, "router_aux_loss_coef")
        given = trainer.optimizer, trainer.lr_scheduler, trainer.optimizer_cls_and_kwargs
        # Loss scaling skips some steps, and the schedule waits for those.
        self.has_own_optimizer = any(each is not None for each in given) or trainer.args.fp16
        named = trainer.model.named_parameters() if self.drops_adapter else ()
        self.has_trained_adapter = any("lora_B" in name and full_tensor(each).any() for name, each in named)

    def not_judged(self) -> Iterator[tuple[str, str]]:
        if self.has_trained_adapter and self.trainer.args.beta:
            yield "loss", "Its reference policy is the model without the trained adapter, which the audit lacks."

    def attach(self, events: Events) -> None:
        self.trainer.add_callback(EventsCallback(events))

    @property
    def optimizer(self) -> Any:
        return getattr(self.trainer.optimizer, "optimizer", self.trainer.optimizer)  # Inside accelerate's

    @property
    def half_precision(self) -> Literal["bf16", "fp16"] | None:
        mixed = self.trainer.accelerator.mixed_precision
        return "fp16" if mixed == "fp16" else "bf16" if mixed != "no" else None

    @property
    def why_no_tensors(self) -> str:
        if self.trainer.is_deepspeed_enabled:
            return "DeepSpeed's partitions are not read."
        is_flat = self.trainer.is_fsdp_enabled and not self.trainer.accelerator.is_fsdp2
        return "The flat weights of FSDP 1 are not read. Use FSDP2." if is_flat else ""

    def watch(self, stack: ExitStack, notes: Notes) -> None:
        TrlStep(stack, self.trainer, notes)


class TrlStep:
    def __init__(self, stack: ExitStack, trainer: Any, notes: Notes) -> None:
        self.trainer, self.notes, safely = trainer, notes, notes.safely
        self.rows: list[Any] = []
        self.model_entries: dict[str, list[Rewarded]] = {}
        self.logged_before = {name: len(values) for name, values in unlogged_metrics(trainer).items()}
        self.names = distinct(trainer.reward_func_names)
        stack.callback(safely(self.finish))
        self.watch_scoring(stack)
        self.watch_rewards(stack)
        before(stack, trainer, PREPARE_MICRO_BATCH, safely(self.note_rows))
        before(stack, trainer, ROLL_OUT, safely(self.begin_draw))
        after(stack, trainer, ROLL_OUT, safely(self.end_draw))
        around(stack, trainer.model, "generate", self.generate)
        after(stack, getattr(trainer, "vllm_generation", None), "generate", safely(self.note_served))
        after(stack, trainer.accelerator, "clip_grad_norm_", safely(self.note_norm))

    def watch_scoring(self, stack: ExitStack) -> None:
        self.micro_batches = MicroBatches(stack, self.trainer)

    def watch_rewards(self, stack: ExitStack) -> None:
        trainer, notes, safely = self.trainer, self.notes, self.notes.safely
        before(stack, trainer, CALL_REWARDS, safely(self.note_inputs_of_models))
        watch_functions(stack, trainer, self.names, notes)
        for name, model in zip(self.names, trainer.reward_funcs, strict=True):
            if isinstance(model, nn.Module):
                hook = safely(lambda *call, name=name: self.note_scores(name, *call))
                stack.enter_context(model.register_forward_hook(hook, with_kwargs=True))

    def note_rows(self, rows: Any) -> None:
        """As the data loader gave them, before any subclass has changed them."""
        self.rows = as_data(rows)

    def begin_draw(self, *_: Any, **__: Any) -> None:
        is_episodes = any(getattr(self.trainer, name, None) for name in ("tools", "rollout_func", "environments"))
        self.notes.begin_draw(self.rows, len(self.micro_batches.batches), is_episodes)

    def generate(self, method: Hook, /, *args: Any, **kwargs: Any) -> Any:
        output = method(*args, **kwargs)
        self.notes.safely(self.note_generated)(output, *args, **kwargs)
        return output

    def note_generated(self, output: Any, /, inputs: Any = None, generation_config: Any = None, **given: Any) -> None:
        if not self.notes.step.draws or self.notes.draw.sampled:  # A reward or a later turn may sample too.
            return
        ids_BL = given["input_ids"] if inputs is None else inputs
        mask_BL = given.get("attention_mask", torch.ones_like(ids_BL)).bool()
        prompts = [ids[mask].tolist() for ids, mask in zip(ids_BL, mask_BL, strict=True)]
        completions = getattr(output, "sequences", output)[:, ids_BL.shape[1] :].tolist()
        if len(completions) == len(prompts):
            self.notes.add_sampled(prompts, completions)
        for name in SETTINGS:  # transformers takes what is unset from the checkpoint.
            sources = generation_config, self.trainer.model.generation_config
            values = given.get(name), *(getattr(source, name, None) for source in sources)
            if (value := next((each for each in values if each is not None), None)) is not None:
                self.notes.draw.settings[name] = as_data(value)

    def note_served(self, result: Any, /, prompts: Any, *_: Any, **__: Any) -> None:
        if not self.notes.draw.sampled and not any(isinstance(token, dict | str) for token in prompts[0]):
            for prompt, ids, values in zip(prompts, result[1], result[2], strict=True):
                log_probs = [math.nan if each[0] is None else each[0] for each in values]
                self.notes.draw.sampled.append(Sampled(prompt_ids=prompt, ids=ids, log_probs=log_probs))

    def note_inputs_of_models(self, rows: Any, prompts: Any, completions: Any, ids: Any) -> None:
        arguments = {name: [row.get(name) for row in rows] for name in rows[0] if name != "prompt"}
        arguments |= {"prompts": prompts, "completions": completions, "completion_ids": ids}
        for name, model in zip(self.names, self.trainer.reward_funcs, strict=True):
            if isinstance(model, nn.Module):
                self.model_entries[name] = self.notes.given_to_reward(name, None, arguments)

    def note_scores(self, name: str, model: nn.Module, _: Any, inputs: Mapping[str, Tensor], output: Any) -> None:
        if not (entries := self.model_entries.pop(name, None)):  # The calls below come here too.
            return
        set_values(entries, output.logits[:, 0].tolist())
        if not model.training:  # Or dropout would draw from the run's generator.
            for row, (entry, mask_L) in enumerate(zip(entries, inputs["attention_mask"].bool(), strict=True)):
                entry.alone = (
                    model(**{key: each[row, mask_L][None] for key, each in inputs.items()}).logits[0, 0].item()
                )

    def end_draw(self, batch: Mapping[str, Any], /, *_: Any, **__: Any) -> None:
        draw = self.notes.draw
        if batch.get("sampling_mask") is not None:
            self.notes.step.not_recorded["log-probs"] = RENORMALISED
        if not draw.is_episodes and len(draw.sampled) == len(draw.rows):
            return
        # No one call of a sampler made these, so they are taken as the rewards got them.
        draw.sampled = []
        for row, entry in enumerate(next(iter(draw.rewards.values()))):
            ids = entry.given["completion_ids"]
            prompt = batch["prompt_ids"][row][batch["prompt_mask"][row].bool()].tolist()
            mask, log_probs = (
                None if batch.get(key) is None else batch[key][row, : len(ids)].tolist()
                for key in ("tool_mask", "sampling_per_token_logps")
            )
            log_probs = log_probs if self.trainer.use_vllm else None
            draw.sampled.append(Sampled(prompt_ids=prompt, ids=ids, log_probs=log_probs, env_mask=mask))

    def note_norm(self, norm: Any, /, *_: Any, **__: Any) -> None:
        if norm is not None:
            self.notes.step.log.setdefault("grad_norm", full_tensor(norm).item())

    def metrics(self) -> dict[str, float]:
        """What this step adds to the next log, which may cover several."""
        added = {
            name: [value for value in map(float, values[self.logged_before.get(name, 0) :]) if not math.isnan(value)]
            for name, values in unlogged_metrics(self.trainer).items()
        }
        return {name: fmean(values) for name, values in added.items() if values}

    def finish(self) -> None:
        self.notes.step.log |= self.metrics() | {"loss": self.micro_batches.take_loss()}
        for samples in self.micro_batches.take():
            self.notes.add_micro_batch(samples)
