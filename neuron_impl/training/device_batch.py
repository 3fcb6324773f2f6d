"""Trajectories packed into rows on the device, and the mapping from a row's targets back to its trajectories."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..algorithm.objective import LossInputs, TokenValues
from ..backends import Backend
from ..ops import pad_to
from ..packing.buckets import RowShape, fitted_shape
from ..packing.mixed_sizes import Row, plan_mixed
from ..packing.pack import RowPlan, Tokens, build_row, common_prefix, plan_cheapest
from ..packing.planner import RowPlanner
from ..parallel.process_group import Ranks
from ..torch_private import tree_map
from ..types import PackedRow, Trajectory
from .router_loss import occurrences


@dataclass
class DeviceRow:
    trajectories: list[Trajectory]
    indices: list[int]  # Of those, in this rank's shard of the batch
    temperature: float
    max_completions: int  # That a row of this shape can hold
    has_sampler_log_probs: bool
    packed: PackedRow
    old_log_probs_T: Tensor
    ref_log_probs_T: Tensor
    has_old: bool = False
    # For the routers' loss: how often each token stands in each micro-batch, and then the weights of the experts
    routers: tuple[Tensor, ...] = ()

    def keep_as_old(self, log_probs_T: Tensor) -> None:
        """Those of the first pass, which is on-policy."""
        if not self.has_old:
            self.old_log_probs_T, self.has_old = log_probs_T, True

    def target_values(self, by_trajectory: Iterable[Sequence[float]]) -> Tensor:
        values = [value for values in by_trajectory for value in values]
        return pad_to(torch.tensor(values, dtype=torch.float32), len(self.packed.logit_indices_T))

    def loss_inputs(self, whole_completions: bool) -> LossInputs:
        """On the host, from the trajectories as they now stand."""
        columns = []
        for owner, trajectory in enumerate(self.trajectories):
            length = len(trajectory.counted)
            weighted = [position == 0 for position in range(length)] if whole_completions else trajectory.counted
            columns.append(
                (
                    [trajectory.advantage] * length,
                    [trajectory.token_weight * flag for flag in weighted],
                    trajectory.counted,
                    trajectory.chosen or [True] * length,
                    [trajectory.bonus_weight * flag for flag in trajectory.in_bonus],
                    [owner] * length,
                    trajectory.sampler_log_probs or [0] * length,
                )
            )
        fields = range(len(LossInputs._fields))
        return LossInputs(*(self.target_values(each[field] for each in columns) for field in fields))


@dataclass
class PackedBatch:
    """Micro-batches that are trained on together. Every rank knows them all, and holds the rows of its shard."""

    trajectories: list[Trajectory]
    rows: list[DeviceRow]
    used_tokens: int  # In the rows of all ranks
    tokens: int  # With the padding
    ranks: Ranks

    def all_gather(self, by_row: Sequence[Any]) -> Any:
        """From a pytree on the host for the targets of each row, to one for the tokens of all the trajectories."""

        def in_order(*leaves: Tensor) -> Tensor:
            found: dict[int, Tensor] = {}
            for row, values_T in zip(self.rows, leaves, strict=True):
                found.update(zip(row.indices, split(values_T, row.trajectories), strict=True))
            return torch.cat([leaves[0][:0], *(found[index] for index in sorted(found))])

        shard = tree_map(in_order, *by_row)
        return tree_map(lambda *shards: torch.cat(shards).double(), *self.ranks.all_gather_dp(shard))

    def by_trajectory(self, by_row: Sequence[Tensor]) -> list[Tensor]:
        return split(self.all_gather(by_row), self.trajectories)


@dataclass
class Packer:
    planner: RowPlanner
    backend: Backend
    ranks: Ranks
    micro_batch_size: int = 0  # Over all ranks, if the run has a balancing loss, which counts every token of each
    shares_prefix: bool = False  # Whether a row holds once what all its prompts begin with
    fits_rows: bool = False  # Whether a row is only as long as its tokens

    def pack(
        self, trajectories: list[Trajectory], flat_apart: bool = False, steps: int = 0, met: set[RowShape] | None = None
    ) -> PackedBatch:
        """With `flat_apart`, those with no advantage may get rows of their own. `steps` are those of the run.

        A shape that the batch could have had gets an empty row unless it is in `met`, so that it compiles now.
        """
        planner, first = self.planner, trajectories[0]
        prompts = [trajectory.prompt_ids for trajectory in trajectories]
        completions = [trajectory.completion_ids for trajectory in trajectories]
        size = self.micro_batch_size
        planned = [[*tokens, 0] for tokens in completions] if size else completions
        shards = self.ranks.dp_slices(len(trajectories))
        # Ranks must run the same graphs in the same order.
        shapes = planner.shapes_for(prompts, planned, 0 if self.fits_rows or len(shards) > 1 else steps)
        flat = [flat_apart and not trajectory.advantage for trajectory in trajectories]
        shared = common_prefix(prompts) if self.shares_prefix and not size else 0
        rests = [prompt[shared:] for prompt in prompts]
        if len(shapes) > 1:
            by_rank = [plan_mixed(rests, planned, flat, shapes, shared)]
        else:
            by_rank = self.in_one_shape(rests, planned, flat, shapes[0], shared, shards)
        shard = shards[self.ranks.dp_rank]
        max_completions = min(shapes[0].targets, max(planner.batch_size, -(-len(trajectories) // len(shards))))

        def device_row(row: Row) -> DeviceRow:
            plan = row.plan
            packed = build_row(plan, prompts[shard], completions[shard], row.shape, bool(size), shared=shared)
            routers = []
            if size:
                micro_batch_of = {index: (shard.start + index) // size for index in plan.completions}
                routers.append(occurrences(packed, micro_batch_of, -(-len(trajectories) // size)))
            packed, old_T, ref_T, on_device = self.backend.upload(
                (packed, torch.zeros(len(packed.targets_T)), torch.zeros(len(packed.targets_T)), tuple(routers))
            )
            return DeviceRow(
                [trajectories[shard][index] for index in plan.completions],
                plan.completions,
                first.temperature,
                max_completions,
                bool(first.sampler_log_probs),
                packed,
                old_T,
                ref_T,
                routers=on_device,
            )

        every_row, own = [row for each in by_rank for row in each], by_rank[self.ranks.dp_rank]
        used = sum(shared + row.plan.tokens for row in every_row if row.plan.runs)
        tokens = sum(row.shape.tokens for row in every_row)
        if len(shapes) > 1 and met is not None:
            met.update(row.shape for row in own)
            own = own + [Row(shape, RowPlan()) for shape in shapes if shape not in met]
            met.update(shapes)
        return PackedBatch(trajectories, list(map(device_row, own)), used, tokens, self.ranks)

    def in_one_shape(
        self,
        prompts: Sequence[Tokens],
        completions: Sequence[Tokens],
        flat: Sequence[bool],
        shape: RowShape,
        shared: int,
        shards: Sequence[slice],
    ) -> list[list[Row]]:
        """The rows of each rank. `prompts` are without their `shared` prefix."""
        room, one_per_row = shape._replace(tokens=shape.tokens - shared), self.planner.one_per_row
        plans = [
            plan_cheapest(prompts[each], completions[each], flat[each], room, one_per_row, not self.fits_rows)
            for each in shards
        ]
        longest = shared + max(len(prompt) - 1 + len(each) for prompt, each in zip(prompts, completions, strict=True))

        def row_of(plan: RowPlan) -> Row:
            if not self.fits_rows:
                return Row(shape, plan)
            fitted = fitted_shape(max(shared + plan.tokens, 1), max(plan.targets, 1), longest)
            return Row(fitted if fitted.tokens <= shape.tokens else shape, plan)

        # FSDP needs every rank to make the same calls, so one with fewer rows adds empty ones.
        return [list(map(row_of, each + [RowPlan()] * (max(map(len, plans)) - len(each)))) for each in plans]


def split(values: Tensor, trajectories: list[Trajectory]) -> list[Tensor]:
    """Without the padding at the end."""
    lengths = [len(trajectory.counted) for trajectory in trajectories]
    return list(values[: sum(lengths)].split(lengths))


def trajectories_of(batches: list[PackedBatch]) -> list[Trajectory]:
    return [trajectory for batch in batches for trajectory in batch.trajectories]


def unpack(batches: list[PackedBatch], values: list[list[TokenValues]]) -> TokenValues:
    """Into tensors with a padded row for each trajectory."""
    trajectories = trajectories_of(batches)
    gathered = [batch.all_gather(by_row) for batch, by_row in zip(batches, values, strict=True)]
    return tree_map(lambda *each: pad_sequence(split(torch.cat(each), trajectories), batch_first=True), *gathered)
