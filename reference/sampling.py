"""Sampling completions from the policy, a token at a time."""

from collections.abc import Callable, Collection
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from .config import BaseConfig
from .logprobs import Tokens

# Takes prompt ids and a seed for each completion. Gives raw tokens, which may run on past a stop token.
# A list of tokens may have the sampler's log-probs as its attribute `log_probs`, and the loss is corrected for those.
Sampler = Callable[[Tokens, list[int]], Tokens]


def sample_seed(seed: int, rollout: int, prompt: int, sample: int) -> int:
    """A seed for one completion, so that its tokens do not depend on what it is batched with."""
    return int(np.random.SeedSequence([seed, rollout, prompt, sample]).generate_state(1, np.uint64)[0])


@torch.no_grad()
def generate(
    model: PreTrainedModel, config: BaseConfig, stop_ids: Collection[int], prompt_ids: Tokens, seeds: list[int]
) -> Tokens:
    """One prompt at a time, so that nothing is padded."""
    # Prompt tuning adds its tokens at every call, so it cannot go on from a cache.
    adds_tokens = any(each.is_prompt_learning for each in getattr(model, "peft_config", {}).values())
    cache_names = () if adds_tokens else ("cache", "past_key_values")
    completions: Tokens = []
    for prompt, requests in groupby(zip(prompt_ids, seeds, strict=True), key=lambda request: request[0]):
        generators = [torch.Generator().manual_seed(seed) for _, seed in requests]
        group: Tokens = [[] for _ in generators]
        kv_cache: dict[str, Any] = {}
        while len(group[0]) < config.max_completion_length and any(
            set(tokens).isdisjoint(stop_ids) for tokens in group
        ):
            unseen = [tokens[-1:] if kv_cache else prompt + tokens for tokens in group]
            output = model(input_ids=torch.tensor(unseen, device=model.device), use_cache=True, **kv_cache)
            # Its name depends on the release of transformers. A model without one rereads all its tokens.
            kv_cache = next(({name: output[name]} for name in cache_names if name in output), {})
            logits_GV = output.logits[:, -1].float()
            probs_GV = next_token_probs(logits_GV, config.temperature, config.top_k, config.top_p, config.min_p)
            # Drawn on the CPU, so that a seed gives the same tokens on any device
            for tokens, probs_V, generator in zip(group, probs_GV.cpu(), generators, strict=True):
                tokens.append(int(torch.multinomial(probs_V, 1, generator=generator)))
        completions += group
    return completions


def next_token_probs(logits_BV: Tensor, temperature: float, top_k: int, top_p: float, min_p: float | None) -> Tensor:
    """Temperature, top-k, top-p (arXiv:1904.09751) and min-p (arXiv:2407.01082), in that order."""
    probs_BV = (logits_BV / temperature).softmax(dim=-1)
    if top_k:
        kth_B1 = probs_BV.topk(min(top_k, probs_BV.shape[-1])).values[:, -1:]
        probs_BV = keep_from(probs_BV, kth_B1)
    if top_p < 1:
        falling_BV = probs_BV.sort(descending=True).values
        needed_B1 = (falling_BV.cumsum(dim=-1) - falling_BV < top_p).sum(dim=-1, keepdim=True)
        probs_BV = keep_from(probs_BV, falling_BV.gather(-1, needed_B1 - 1))
    if min_p:
        probs_BV = keep_from(probs_BV, min_p * probs_BV.amax(dim=-1, keepdim=True))
    return probs_BV


def keep_from(probs_BV: Tensor, threshold_B1: Tensor) -> Tensor:
    kept_BV = probs_BV * (probs_BV >= threshold_B1)
    return kept_BV / kept_BV.sum(dim=-1, keepdim=True)


def kept_log_mass(logits_NV: Tensor, config: BaseConfig) -> Tensor:
    """The log of the probability that the filters keep, in vLLM's order, which has min-p first."""
    likely_NV = next_token_probs(logits_NV, config.temperature, 0, 1, config.min_p)
    kept_NV = next_token_probs(likely_NV.log(), 1, config.top_k, config.top_p, None) > 0
    return ((logits_NV / config.temperature).softmax(dim=-1) * kept_NV).sum(dim=-1).log()


def cut_at_stop(tokens: list[int], stop_ids: Collection[int]) -> list[int]:
    """Keep the first stop token, so that the model learns to stop, and drop what follows."""
    for index, token in enumerate(tokens):
        if token in stop_ids:
            return tokens[: index + 1]
    return tokens
