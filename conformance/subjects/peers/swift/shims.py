"""All that is replaced in ms-swift."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList

from ....api.script import up_to_stop
from ....private.hooks import Hook, after, around
from ..stand_ins import NO_GPU, hide

REPLACED = {
    "vLLM": "its own engine on transformers, which is its default",
    **NO_GPU,
    "that engine's loss of a sampled pad token": "the tokens as drawn, unless they are recorded ones",
    "its templates for each family of models": "three that the suite wrote in its format",
}

hide("vllm", "ray")


def force_tokens(stack: ExitStack, model: Any, sampler: Any) -> None:
    """`generate` still runs, so where a completion stops and how it is padded are the trainer's own doing."""

    def generate(method: Hook, /, input_ids: Tensor, attention_mask: Tensor, **options: Any) -> Any:
        prompts = [ids[mask.bool()].tolist() for ids, mask in zip(input_ids, attention_mask, strict=True)]
        recorded_BT = input_ids.new_tensor(sampler(prompts))

        def force(ids_BL: Tensor, scores_BV: Tensor) -> Tensor:
            next_B1 = recorded_BT[:, ids_BL.shape[1] - input_ids.shape[1], None]
            return torch.full_like(scores_BV, -torch.inf).scatter(1, next_B1, 0.0)

        options["logits_processor"] = LogitsProcessorList([force])
        return method(input_ids=input_ids, attention_mask=attention_mask, **options)

    around(stack, model, "generate", generate)


def keep_sampled_pads(stack: ExitStack, trainer: Any) -> None:
    """A tiny model samples the pad token often, and its loss would hide every other fault of the sampler."""
    drawn: list[list[int]] = []

    def note(output: Any, /, input_ids: Tensor, generation_config: Any, **_: Any) -> None:
        stops = torch.tensor(generation_config.eos_token_id).flatten().tolist()
        drawn[:] = (up_to_stop(tokens, stops) for tokens in output.sequences[:, input_ids.shape[1] :].tolist())

    def put_back(responses: list[Any], *_: Any, **__: Any) -> None:
        for (choice,), tokens in zip((each.choices for each in responses), drawn, strict=True):
            if choice.token_ids == [token for token in tokens if token != trainer.engine.tokenizer.pad_token_id]:
                choice.token_ids = tokens

    after(stack, trainer.model, "generate", note)
    after(stack, trainer.engine, "_infer_full", put_back)
