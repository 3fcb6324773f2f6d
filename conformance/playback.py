"""Recorded completions, in place of a subject's own sampling."""

from collections import Counter, defaultdict
from typing import Any

import torch
import torch.distributed as dist

from scenarios.recordings import RecordedPrompt, Recording

from .patterns import prompt_pattern
from .results import Mismatch


class Drawn(list[int]):
    log_probs: list[float]


class Playback:
    """Gives each prompt its recorded completions in turn, however the requests are batched or ordered."""

    def __init__(self, prompts: list[RecordedPrompt], recording: Recording, ranks_per_share: int = 1) -> None:
        self.prompts, self.recording, self.ranks_per_share = prompts, recording, ranks_per_share
        self.played: Counter[tuple[int, ...]] = Counter()
        self.recorded: dict[tuple[int, ...], list[tuple[int, ...]]] = defaultdict(list)
        for prompt in prompts:
            answered = [tokens for ids, tokens, _ in recording.answers if ids == prompt.ids]
            self.recorded[prompt.ids] += answered or prompt.completions
        self.log_probs = {(ids, tokens): list(values) for ids, tokens, values in recording.answers}

    @torch.no_grad()
    def make_up_log_probs(self, model: Any, temperature: float) -> None:
        """Those of the model, with seeded noise of the recording's `sampler_gap`."""
        generator = torch.Generator().manual_seed(0)
        for ids, completions in sorted(self.recorded.items()):
            ids_GL = torch.tensor([ids + tokens for tokens in completions])
            logits_GTV = model(input_ids=ids_GL, use_cache=False).logits[:, len(ids) - 1 : -1] / temperature
            own_GT = logits_GTV.log_softmax(-1).gather(2, ids_GL[:, len(ids) :, None])[..., 0]
            noise_GT = self.recording.sampler_gap * (2 * torch.rand(own_GT.shape, generator=generator) - 1)
            # On a coarse grid, so that they are exact in fp32 and the same in every process
            for tokens, values_T in zip(completions, ((own_GT + noise_GT) * 256).round() / 256, strict=True):
                self.log_probs[ids, tokens] = values_T.tolist()

    def __call__(self, prompt_ids: list[list[int]], seeds: Any = None) -> list[list[int]]:
        if not dist.is_initialized():
            return self.play(prompt_ids)
        # A group may span ranks, so every rank plays the requests of all, in order.
        requests: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(requests, prompt_ids)
        return [self.play(each) for each in requests[:: self.ranks_per_share]][dist.get_rank() // self.ranks_per_share]

    def play(self, prompt_ids: list[list[int]]) -> list[list[int]]:
        completions = []
        for ids in (tuple(map(int, ids)) for ids in prompt_ids):
            if ids not in self.recorded:
                right = max(self.recorded, key=lambda known: len(set(known) & set(ids)) / len({*known, *ids}))
                message = f"The sampler was given the prompt {shown(ids)}, not {shown(right)}."
                raise Mismatch("masks", message, prompt_pattern(ids, right))
            tokens = self.recorded[ids][self.played[ids] % len(self.recorded[ids])]
            completions.append(drawn := Drawn(tokens) if self.log_probs else list(tokens))
            if isinstance(drawn, Drawn):
                drawn.log_probs = list(self.log_probs[ids, tokens])
            self.played[ids] += 1
        return completions

    def episodes(self, prompts: list[Any], trainer: Any = None) -> dict[str, Any]:
        """A `rollout_func`."""
        prompt_ids = [list(next(each.ids for each in self.prompts if each.prompt == prompt)) for prompt in prompts]
        completions, masks = zip(*map(self.recording.episode, self(prompt_ids)), strict=True)
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": list(completions),
            "logprobs": None,
            "env_mask": list(masks),
        }


def shown(tokens: tuple[int, ...]) -> str:
    return str(list(tokens)) if len(tokens) <= 24 else f"{[*tokens[:4], '...', *tokens[-4:]]} ({len(tokens)} tokens)"
