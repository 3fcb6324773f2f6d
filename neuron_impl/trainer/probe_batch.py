"""The few tokens that a model is probed with: one prompt and two completions."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..model.policy import Policy
from ..packing.buckets import RowShape
from ..packing.pack import build_row, plan_rows
from ..sampling.decode import Decoder, Wave
from ..sampling.kv_cache import DecodeLayout
from ..sampling.own_cache import OwnCache
from ..types import PackedRow

PROMPT_LENGTH, COMPLETION_LENGTH, GROUP_SIZE = 7, 3, 2
SHAPE = RowShape(tokens=16, targets=8, block=4, history=12)
PREDICTING = slice(PROMPT_LENGTH - 1, -1)  # The positions whose logits predict a completion


class ProbeBatch(NamedTuple):
    ids_GL: Tensor  # The prompt with each completion
    rows: list[PackedRow]
    wave: Wave

    @property
    def completions_GT(self) -> Tensor:
        return self.ids_GL[:, PROMPT_LENGTH:]


def probe_batch(vocabulary: int, one_per_row: bool = False) -> ProbeBatch:
    lengths = [PROMPT_LENGTH, *[COMPLETION_LENGTH] * GROUP_SIZE]
    tokens = torch.randint(vocabulary, (sum(lengths),), generator=torch.Generator().manual_seed(0))
    prompt, *completions = (part.tolist() for part in tokens.split(lengths))
    prompts = [prompt] * GROUP_SIZE
    plans = plan_rows(prompts, completions, SHAPE, one_per_row)
    return ProbeBatch(
        torch.tensor([prompt + completion for completion in completions]),
        [build_row(plan, prompts, completions, SHAPE) for plan in plans],
        Wave(torch.tensor([PROMPT_LENGTH - 1]), torch.zeros(GROUP_SIZE, COMPLETION_LENGTH, 2), torch.ones(1)),
    )


def log_probs_from(logits_GTV: Tensor, batch: ProbeBatch) -> Tensor:
    return logits_GTV.log_softmax(-1).gather(-1, batch.completions_GT[..., None]).flatten()


def scored_log_probs(policy: Policy, batch: ProbeBatch) -> Tensor:
    """As an update takes them. Call it inside `policy.running`."""
    targets = GROUP_SIZE * COMPLETION_LENGTH // len(batch.rows)
    return torch.cat([policy(row, batch.wave.temperature_1)[0][:targets] for row in batch.rows])


def decoded_logits(policy: Policy, batch: ProbeBatch) -> tuple[Tensor, DecodeLayout]:
    """As sampling takes them, a token at a time. Also gives the layout, with the completions' caches."""
    ids_GL, wave = batch.ids_GL, batch.wave
    prompt_caches, completion_caches, states = Decoder(policy).prefill(ids_GL[:1, : PROMPT_LENGTH + 1], wave)
    logits = []
    for step in range(COMPLETION_LENGTH):
        position = PROMPT_LENGTH - 1 + step
        ids_G1 = ids_GL[:, position, None]
        layout = DecodeLayout(
            prompt_caches, completion_caches, wave.cached_P, torch.full_like(wave.cached_P, step), states
        )
        with policy.running():
            logits.append(policy.logits(policy.hidden(ids_G1, torch.full_like(ids_G1, position), layout)[:, 0]))
        completion_caches, states = layout.stored, layout.states
    return torch.stack(logits, 1), layout


def logits_from_own_cache(policy: Policy, batch: ProbeBatch) -> Tensor:
    """The prompts are padded, as the shorter ones of a wave are."""
    cache, logits = OwnCache(policy, batch.ids_GL[:, :PROMPT_LENGTH].tolist(), PROMPT_LENGTH + 2), []
    for tokens_G in batch.completions_GT.T:
        logits.append(cache.next_logits())
        cache.append(tokens_G)
    return torch.stack(logits, 1)
