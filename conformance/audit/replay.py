"""The oracle on recorded draws: the core's own rollout and loss, with log-probs that come a row at a time."""

from collections import defaultdict
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import TrainerState

from ..api.declaration import Declaration
from ..fixtures.observation import Sequences
from ..oracle import load as oracle
from ..oracle.rounding import has_sequence_ratios
from ..oracle.trainer import OracleTrainer, Variant
from ..trace.format import Trained
from .ledger import CannotJudge
from .sampling import kept_log_mass
from .scoring import Precision, Scorer, Scores

JUMP = 0.25  # Of a token's weight in the gradient. A nudge moves a smooth one by far less than this, either way.


@dataclass
class Part:
    """The rows that one loss is worked out on."""

    rollout: Any
    rows: list[int]
    share: float  # Of the step's loss
    micro_batch: int
    samples: list[Trained]  # As the trainer had them


@dataclass
class Outcome:
    """Of a step, in one precision."""

    loss: float = 0.0
    by_scores: list[tuple[Sequences, Scores]] = field(default_factory=list)  # The gradient of the loss
    logged: dict[int, dict[str, Tensor]] = field(default_factory=dict)  # By micro-batch


class Replay(OracleTrainer):
    """It builds no model and no optimizer, so it does not call the core's constructor."""

    def __init__(self, config: Any, declaration: Declaration, precision: Precision, tokenizer: Any) -> None:
        self.args, self.declared, self.precision = config, declaration, precision
        self.variant, self.processing_class = Variant(declaration, fp64=precision == "exact"), tokenizer
        self.state, self.loop = TrainerState(), oracle.module("trainer").LoopState()
        self.rollout_metrics = defaultdict(list)
        self.ref_weights = {"": torch.zeros(0)}  # It only tells `log_probs` which policy is meant.
        self.scorer: Scorer | None = None  # Without one every log-prob is 0, which is enough for most advantages.
        self.draws: list[list[Any]] = []
        self.entropy_coef = 0.0
        self.takes_ratios = False  # From the trainer's log-probs, once those have been found right

    def replayed(self, draws: list[list[Any]], reward_names: list[str], stop_ids: set[int]) -> Any:
        """The rollout that is made of these draws. It takes more than one only under dynamic sampling."""
        self.draws, self.reward_names, self.stop_ids = deepcopy(draws), reward_names, stop_ids
        weights = self.args.reward_weights or [1] * len(reward_names)
        self.reward_weights_F = torch.tensor(weights, dtype=torch.float64)
        return self.roll_out()

    def sample_groups(self) -> list[Any]:
        if not self.draws:
            raise CannotJudge("masks", "Dynamic sampling should have drawn again, and the trace has no such draw.")
        return self.draws.pop(0)

    def reward(self, trajectories: list[Any], texts: list[str]) -> list[list[float]]:
        return [each.rewards for each in trajectories]

    def log_probs(
        self, prompt_ids: Any, completion_ids: Any, weights: Any = None, filtered: bool = False
    ) -> tuple[Tensor, Tensor]:
        version, scorer = "reference" if weights else "current", self.scorer
        if scorer is None or version not in scorer.versions:
            zeros_BT = torch.zeros(len(prompt_ids), max(map(len, completion_ids)), dtype=torch.float64)
            return zeros_BT, zeros_BT
        rows = [(tuple(prompt), tuple(ids)) for prompt, ids in zip(prompt_ids, completion_ids, strict=True)]
        masses = [kept_log_mass(scorer, row, self.precision, version, self.args) if filtered else 0 for row in rows]
        scores = [scorer.scores(row, self.precision, version) for row in rows]
        log_probs = [each.log_probs_T - mass for each, mass in zip(scores, masses, strict=True)]
        return padded(log_probs), padded([each.entropy_T for each in scores])

    def sampler_log_probs(self, trajectories: list[Any], old_BT: Tensor) -> Tensor | None:
        """vLLM gives NaN for some tokens, which then get no correction."""
        sampler_BT = super().sampler_log_probs(trajectories, old_BT)
        return None if sampler_BT is None else torch.where(sampler_BT.isnan(), old_BT, sampler_BT)

    def inputs_for(self, part: Part) -> tuple[Any, list[Sequences]]:
        batch = part.rollout.take(part.rows)
        log_probs_BT, entropy_BT = self.log_probs(batch.prompt_ids, batch.completion_ids)
        parts_in_rollout = len(part.rollout.mask_BT) / len(part.rows)
        inputs = oracle.module("losses").LossInputs(
            *(
                log_probs_BT,
                entropy_BT,
                batch.old_log_probs_BT,
                batch.ref_log_probs_BT,
                batch.advantages_B,
                batch.mask_BT,
            ),
            mean_tokens=max(int(part.rollout.mask_BT.sum()), 1) / parts_in_rollout,
            entropy_coef=self.entropy_coef,
            sampler_log_probs_BT=batch.sampler_log_probs_BT,
            token_advantages_BT=batch.token_advantages_BT,
            kept_fraction=batch.kept_fraction,
        )
        if self.has_ratios(part):
            take_ratios(inputs, part.samples)
        return inputs, [
            (tuple(prompt), tuple(ids)) for prompt, ids in zip(batch.prompt_ids, batch.completion_ids, strict=True)
        ]

    def has_ratios(self, part: Part) -> bool:
        return self.takes_ratios and all(
            not each.completion_ids or (each.log_probs and each.old_log_probs) for each in part.samples
        )

    def differentiated(self, inputs: Any) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The loss, and its gradient by the log-probs and by the entropies."""
        leaves = [each.detach().requires_grad_() for each in (inputs.log_probs_BT, inputs.entropy_BT)]
        inputs.log_probs_BT, inputs.entropy_BT = leaves
        if hasattr(type(self.args), "loss_type"):
            inputs.correction = oracle.module("objective").sampler_correction(inputs, self.args)
        loss = self.loss(inputs)
        return loss.detach(), torch.autograd.grad(loss, leaves, materialize_grads=True)

    def outcome(self, parts: list[Part]) -> Outcome:
        assert self.scorer
        outcome = Outcome()
        for part in parts:
            inputs, rows = self.inputs_for(part)
            loss, by_scores = self.differentiated(inputs)
            logged = outcome.logged.setdefault(part.micro_batch, {})
            for name, values in self.micro_batch_metrics(inputs, loss).items():
                logged[name] = torch.cat([logged[name], values]) if name in logged else values
            router_loss, by_routers = self.router_loss(rows, inputs.mask_BT)
            outcome.loss += part.share * (loss.item() + router_loss)
            outcome.by_scores += by_row(rows, by_scores, part.share, by_routers)
        return outcome

    def router_loss(self, rows: list[Sequences], mask_BT: Tensor) -> tuple[float, list[tuple[Tensor, ...]]]:
        assert self.scorer
        if not self.scorer.router_coef:
            return 0.0, [()] * len(rows)
        logits = [
            tuple(each.detach().requires_grad_() for each in self.scorer.scores(row, self.precision)[2]) for row in rows
        ]
        # A completion that is masked whole is left out of the pass.
        ends = [None if mask_T.any() else len(prompt) for (prompt, _), mask_T in zip(rows, mask_BT, strict=True)]
        loss = self.scorer.balancing_loss(
            [tuple(each[:end] for each in layers) for layers, end in zip(logits, ends, strict=True)]
        )
        loss.backward()
        return loss.item(), [tuple(each.grad for each in layers if each.grad is not None) for layers in logits]

    def undecided(self, parts: list[Part], rounded: "Replay") -> Outcome:
        """The share of the tokens that rounding could put on either side of a threshold, such as the clip range."""
        outcome = Outcome()
        for part in parts:
            (inputs, rows), (other, _) = self.inputs_for(part), rounded.inputs_for(part)
            loss, (middle_BT, _) = self.differentiated(inputs)
            (up, (up_BT, _)), (down, (down_BT, _)) = map(
                self.differentiated, self.nudged(inputs, other, self.has_ratios(part))
            )
            jump_BT = up_BT + down_BT - 2 * middle_BT
            largest_BT = torch.stack([up_BT, down_BT, middle_BT]).abs().amax(dim=0)
            jump_BT = torch.where(
                (jump_BT.abs() > JUMP * largest_BT) & (largest_BT > 1e-3 * largest_BT.max()), jump_BT, 0
            )
            outcome.loss += part.share * abs((up + down - 2 * loss).item()) * bool(jump_BT.any())
            no_routers = [tuple(map(torch.zeros_like, self.scores_of(row).router_logits)) for row in rows]
            outcome.by_scores += by_row(rows, (jump_BT, 0 * jump_BT), part.share, no_routers)
        return outcome

    def scores_of(self, row: Sequences) -> Scores:
        assert self.scorer
        return self.scorer.scores(row, self.precision)

    def nudged(self, inputs: Any, rounded: Any, has_ratios: bool) -> Iterator[Any]:
        """Both ways, by a few times what rounding does to each value."""
        mask_BT, config = inputs.mask_BT, self.args

        def size(name: str, is_summed: bool = False) -> Tensor:
            gaps_BT = torch.where(mask_BT, getattr(rounded, name) - getattr(inputs, name), 0).detach().abs()
            typical = (gaps_BT.square().sum() / mask_BT.sum().clamp(min=1)).sqrt()
            if is_summed:  # The errors of a completion's tokens partly cancel.
                return 4 * typical / mask_BT.sum(dim=1, keepdim=True).clamp(min=1).sqrt()
            return (2 * gaps_BT).clamp(min=4 * typical)

        is_off_policy_BT = inputs.log_probs_BT != inputs.old_log_probs_BT
        signs_BT = torch.randn(mask_BT.shape, generator=torch.Generator().manual_seed(0)).sign()
        sizes = {
            "old_log_probs_BT": size("log_probs_BT", has_sequence_ratios_in(config)) * is_off_policy_BT,
            "entropy_BT": size("entropy_BT") * signs_BT,
        }
        if inputs.sampler_log_probs_BT is not None:
            is_summed = vars(config)["vllm_importance_sampling_mode"].startswith("seq")
            sizes["sampler_log_probs_BT"] = -size("log_probs_BT", is_summed)
        sizes = {"entropy_BT": sizes["entropy_BT"]} if has_ratios else sizes
        for sign in (1, -1):
            yield replace(inputs, logged={}, **{name: getattr(inputs, name) + sign * by for name, by in sizes.items()})


def take_ratios(inputs: Any, samples: list[Trained]) -> None:
    """In 16 bits a ratio is off by about the clip range, so only the trainer knows which tokens it clipped."""

    def spread_out(values: list[float]) -> Tensor:
        return torch.zeros_like(inputs.log_probs_BT).masked_scatter(
            inputs.mask_BT, inputs.log_probs_BT.new_tensor(values)
        )

    given_BT = spread_out([value for each in samples for value in each.log_probs or ()])
    shift_BT = inputs.log_probs_BT - given_BT
    inputs.old_log_probs_BT = spread_out([value for each in samples for value in each.old_log_probs or ()]) + shift_BT
    if inputs.sampler_log_probs_BT is not None:
        inputs.sampler_log_probs_BT = inputs.sampler_log_probs_BT + shift_BT


def has_sequence_ratios_in(config: Any) -> bool:
    return not hasattr(type(config), "loss_type") or has_sequence_ratios(config)


def padded(rows: list[Tensor]) -> Tensor:
    return pad_sequence(rows, batch_first=True)


def by_row(
    rows: list[Sequences], by_scores: tuple[Tensor, ...], share: float, by_routers: list[tuple[Tensor, ...]]
) -> Iterator[tuple[Sequences, Scores]]:
    for row, by_log_prob_T, by_entropy_T, routers in zip(rows, *by_scores, by_routers, strict=True):
        length = len(row[1])
        yield (
            row,
            Scores(
                share * by_log_prob_T[:length], share * by_entropy_T[:length], tuple(share * each for each in routers)
            ),
        )
