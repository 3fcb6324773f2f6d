"""Why a run that is right may still learn nothing, or the wrong thing."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from grpo_runtime.monitor.health import collapse_in, constant_reward
from grpo_runtime.rewards.answers import answers_by_prompt, leak_in, own_answer

from ..oracle import load as oracle
from ..trace.format import AnswerTrial, Draw, Step

MOSTLY = 0.5  # Of the groups or completions
SMALL_SHARE, STRONG_CORRELATION, FEWEST_TO_CORRELATE = 0.05, 0.7, 16
SHOWN_GROUPS = 4


@dataclass
class Completion:
    text: str
    tokens: int
    is_truncated: bool
    rewards: dict[str, float | None]
    advantage: float | None


@dataclass
class Group:
    step: int
    prompt: str  # As the model read it
    answer: str | None
    completions: list[Completion]
    is_flat: bool


@dataclass
class Reward:
    name: str
    weight: float
    mean: float | None
    unscored: float  # The fraction that was None
    share: float | None  # Of the advantages. The shares add up to 1, and one that opposes the rest is negative.
    length_correlation: float | None  # Within groups
    answer_scores: bool | None  # Whether the dataset's own answer beats a wrong one
    best_answer: AnswerTrial | None = None


@dataclass
class Learning:
    tokenizer: Any
    groups: list[Group] = field(default_factory=list)
    rewards: list[Tensor] = field(default_factory=list)  # Of each rollout, by prompt, completion and function
    contributions: list[Tensor] = field(default_factory=list)  # To the advantages, likewise
    weights: dict[str, float] = field(default_factory=dict)
    answers: dict[str, str] = field(default_factory=dict)
    answer_trials: dict[str, list[AnswerTrial]] = field(default_factory=dict)
    doubled: Counter[str] = field(default_factory=Counter)  # Groups, by the special token that their prompt repeats
    lost_updates: list[float] = field(default_factory=list)
    dropout: list[str] = field(default_factory=list)
    mean_lengths: list[float] = field(default_factory=list)
    masks_truncated: bool = False
    learning_rate: float | None = None

    def observe_step(self, step: Step, config: Any) -> None:
        self.masks_truncated, self.learning_rate = config.mask_truncated_completions, config.learning_rate
        self.answer_trials |= step.answer_trials
        self.dropout = self.dropout or step.dropout

    def observe_rollout(self, step: int, draw: Draw, trajectories: list[Any], replay: Any, rollout: Any) -> None:
        """`rollout` is None if dynamic sampling has replaced some of these groups."""
        size, maths = replay.args.num_generations, oracle.module("advantages")
        rewards_PGF = torch.tensor([each.rewards for each in trajectories], dtype=torch.float64).unflatten(
            0, (-1, size)
        )
        self.weights = dict(zip(draw.rewards, replay.reward_weights_F.tolist(), strict=True))
        self.rewards.append(rewards_PGF)
        self.contributions.append(contributions_of(rewards_PGF, replay.reward_weights_F, replay.args))
        self.answers |= answers_by_prompt(draw.rows)
        self.mean_lengths.append(fmean(len(each.completion_ids) for each in trajectories))
        flat_P = maths.is_flat(maths.total_reward(rewards_PGF, replay.reward_weights_F))
        completions = [
            Completion(
                self.tokenizer.decode(each.completion_ids),
                len(each.completion_ids),
                each.completion_ids[-1] not in replay.stop_ids,
                {
                    name: None if math.isnan(value) else value
                    for name, value in zip(self.weights, each.rewards, strict=True)
                },
                None if rollout is None else rollout.advantages_B[index].item(),
            )
            for index, each in enumerate(trajectories)
        ]
        special = {token for token, each in self.tokenizer.added_tokens_decoder.items() if each.special}
        for start, is_flat in zip(range(0, len(trajectories), size), flat_P.tolist(), strict=True):
            first = trajectories[start]
            prompt = self.tokenizer.decode(first.prompt_ids)
            self.groups.append(Group(step, prompt, own_answer(first.row), completions[start : start + size], is_flat))
            repeated = {one for one, other in pairwise(first.prompt_ids) if one == other and one in special}
            self.doubled.update(self.tokenizer.decode([token]) for token in repeated - {self.tokenizer.unk_token_id})

    @property
    def completions(self) -> list[Completion]:
        return [each for group in self.groups for each in group.completions]

    def figures(self) -> dict[str, float]:
        if not self.groups:
            return {}
        return {
            "groups": len(self.groups),
            "flat_groups": fmean(group.is_flat for group in self.groups),
            "truncated": fmean(each.is_truncated for each in self.completions),
            "mean_length": fmean(each.tokens for each in self.completions),
            "lost_updates": min(self.lost_updates, default=0.0),
        }

    def by_reward(self) -> list[Reward]:
        if not self.groups:
            return []
        rewards_PGF, parts_PGF = torch.cat(self.rewards), torch.cat(self.contributions)
        total_PG = parts_PGF.sum(dim=-1)
        lengths_PG = torch.tensor([[each.tokens for each in group.completions] for group in self.groups]).double()
        found = []
        for index, (name, weight) in enumerate(self.weights.items()):
            values_PG, trials = rewards_PGF[..., index], self.answer_trials.get(name)
            share = (parts_PGF[..., index] * total_PG).sum() / total_PG.square().sum()
            best = max(trials, key=lambda each: (advantage_of(each), -len(each.completion))) if trials else None
            mean, unscored = or_none(values_PG.nanmean()), values_PG.isnan().double().mean().item()
            by_length, scores = or_none(correlation(values_PG, lengths_PG)), tells_apart(trials) if trials else None
            found.append(Reward(name, weight, mean, unscored, or_none(share), by_length, scores, best))
        return found

    def warnings(self) -> Iterator[str]:
        if not self.groups:
            return
        figures, rewards = self.figures(), self.by_reward()
        for reward, values_PG in zip(rewards, torch.cat(self.rewards).unbind(dim=-1), strict=True):
            yield from reward_warnings(reward, values_PG, len(rewards))
        tried = [each for each in rewards if each.best_answer]
        if tried and not any(each.answer_scores for each in tried):
            yield (
                f"No reward gives the dataset's own answer more than a wrong one, as it stands or in any usual form, "
                f"such as {tried[0].best_answer and tried[0].best_answer.completion[-80:]!r}. "
                "If one should, it reads the answer or the completion wrongly."
            )
        if figures["flat_groups"] > MOSTLY:
            yield (
                f"{figures['flat_groups']:.0%} of the groups have equal rewards, and teach nothing. Try easier or "
                "harder prompts, a reward with partial credit, a higher temperature or more generations."
            )
        if figures["truncated"] > MOSTLY:
            yield (
                f"{figures['truncated']:.0%} of the completions are cut off before they end"
                f"{', and mask_truncated_completions leaves those out of the loss' * self.masks_truncated}. Raise "
                "max_completion_length, or check the stop token and the chat template."
            )
        if self.learning_rate == 0:
            yield "learning_rate is 0, so the weights never move."
        yield from filter(None, [collapse_in(self.mean_lengths), leak_in(dict(list(self.answers.items())[:200]))])
        for token, count in self.doubled.items():
            yield (
                f"{count} of {len(self.groups)} prompts have {token!r} twice in a row. A template or the data has it, "
                "and the tokenizer adds it again."
            )
        if figures["lost_updates"] > MOSTLY:
            yield (
                f"{figures['lost_updates']:.0%} of the weights that should have moved did not, as the step is smaller "
                "than the spacing of their type. Keep the trainable weights in fp32, and set bf16=True."
            )
        if self.dropout:
            yield (
                f"Dropout is on, as in {self.dropout[0]}, so the ratio and the KL hold noise, and this audit's "
                "bounds are wider. Set it to 0, or set disable_dropout=True."
            )

    def examples(self) -> list[Group]:
        """Those that teach most, and one that teaches nothing."""
        flat, others = ([each for each in self.groups if each.is_flat == kind] for kind in (True, False))
        spread = others[:: max(len(others) // SHOWN_GROUPS, 1)][: SHOWN_GROUPS - bool(flat)]
        return spread + flat[: max(SHOWN_GROUPS // 2 - len(spread), 1)]


def reward_warnings(reward: Reward, values_PG: Tensor, rewards: int) -> Iterator[str]:
    scored, name = values_PG[~values_PG.isnan()], repr(reward.name)
    if len(scored.unique()) <= 1:
        best = reward.best_answer
        if reward.answer_scores and best and len(scored):
            yield (
                f"The reward {name} gave every completion {reward.mean:g}, so it teaches nothing yet. It gives "
                f"{best.right:g} to {best.completion[-80:]!r} and {best.wrong or 0:g} to a wrong answer, "
                "so it can tell them apart."
            )
        else:
            yield constant_reward(reward.name, reward.mean)
    elif rewards > 1 and reward.share is not None and abs(reward.share) < SMALL_SHARE and reward.weight:
        yield f"The reward {name} makes {reward.share:.1%} of the advantages, so the others drown it. Raise its weight."
    if len(scored) >= FEWEST_TO_CORRELATE and abs(found := reward.length_correlation or 0) > STRONG_CORRELATION:
        yield (
            f"Within a group, the reward {name} has a correlation of {found:+.2f} with length. Unless that is its aim, "
            f"it mostly teaches {'longer' if found * reward.weight > 0 else 'shorter'} replies."
        )


def contributions_of(rewards_PGF: Tensor, weights_F: Tensor, config: Any) -> Tensor:
    """Each reward's part of the advantages, up to a factor."""
    maths = oracle.module("advantages")
    if vars(config).get("multi_objective_aggregation") == "normalize_then_sum":
        return (weights_F * maths.centred(rewards_PGF, dim=1) / maths.divisor(rewards_PGF, config, dim=1)).nan_to_num()
    totals_PG = maths.total_reward(rewards_PGF, weights_F)
    weighted_PGF = (rewards_PGF * weights_F).nan_to_num().masked_fill(totals_PG.isnan()[..., None], math.nan)
    parts_PGF = maths.centred(weighted_PGF, dim=1).nan_to_num()
    return (
        parts_PGF / maths.divisor(totals_PG, config)[..., None]
        if vars(config).get("scale_rewards") == "group"
        else parts_PGF
    )


def correlation(values_PG: Tensor, lengths_PG: Tensor) -> Tensor:
    centred = oracle.module("advantages").centred
    one, other = (
        centred(each).nan_to_num() for each in (values_PG, lengths_PG.masked_fill(values_PG.isnan(), math.nan))
    )
    return (one * other).sum() / (one.norm() * other.norm()) if one.norm() > 1e-9 else torch.tensor(math.nan)


def tells_apart(trials: list[AnswerTrial]) -> bool:
    """A reward that ignores the answer would win some trials by chance, and lose others."""
    gains = [advantage_of(each) for each in trials if each.right is not None]
    return bool(gains) and min(gains) >= 0 and max(gains) > 0


def advantage_of(trial: AnswerTrial) -> float:
    return -math.inf if trial.right is None else trial.right - (trial.wrong or 0)


def or_none(value: Tensor) -> float | None:
    return value.item() if value.isfinite() else None
