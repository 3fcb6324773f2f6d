"""All that is replaced in ms-swift, and the private methods that are listened to."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList

from ....api.job import TrainedSample
from ....private.hooks import Hook, after, around
from ..stand_ins import hide

REPLACED = {"vLLM": "its own engine on transformers, which is its default", "the GPU": "the CPU"}

hide("vllm", "ray")


def force_tokens(stack: ExitStack, model: Any, sampler: Any) -> None:
    """`generate` still runs, so where a completion stops and how it is padded are the trainer's own doing."""

    def generate(method: Hook, /, input_ids: Tensor, attention_mask: Tensor, **options: Any) -> Any:
        prompts = [ids[mask.bool()].tolist() for ids, mask in zip(input_ids, attention_mask, strict=True)]
        recorded_BT = torch.tensor(sampler(prompts))

        def force(ids_BL: Tensor, scores_BV: Tensor) -> Tensor:
            next_B1 = recorded_BT[:, ids_BL.shape[1] - input_ids.shape[1], None]
            return torch.full_like(scores_BV, -torch.inf).scatter(1, next_B1, 0.0)

        options["logits_processor"] = LogitsProcessorList([force])
        return method(input_ids=input_ids, attention_mask=attention_mask, **options)

    around(stack, model, "generate", generate)


def after_scoring_a_micro_batch(stack: ExitStack, trainer: Any, hook: Hook) -> None:
    """`hook` gets its samples, each time that a micro-batch is scored for the loss."""

    def unpack(result: Any, model: Any, inputs: Any, batch: Any, /, *_: Any, **__: Any) -> None:
        if result[0].requires_grad:
            hook(samples_of(inputs, batch, result[0].detach(), trainer.args.overlong_filter))

    after(stack, trainer, "_get_per_token_logps_and_entropies", unpack)


def samples_of(inputs: Any, batch: Any, log_probs_BT: Tensor, drops_truncated: bool) -> list[TrainedSample]:
    samples, width = [], batch.completion_mask.shape[1]
    for row, (ids_L, mask_T) in enumerate(zip(inputs["input_ids"], batch.completion_mask.bool(), strict=True)):
        start = len(ids_L) - width + int(mask_T.int().argmax())
        prompt = ids_L[:start][inputs["attention_mask"][row, :start].bool()].tolist()
        mask_T = mask_T & ~(batch.truncated_mask[row] & drops_truncated)
        columns = ids_L[-width:], batch.advantages[row], log_probs_BT[row], batch.old_per_token_logps[row]
        samples.append(TrainedSample(prompt, *(each[mask_T].tolist() for each in columns)))
    return samples
