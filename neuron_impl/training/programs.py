"""The programs that run over packed rows: one scores them, and one adds their gradient to a sum."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ..algorithm.losses import loss_of
from ..algorithm.objective import Credit, Form, TokenValues, form_of, numbers_of, token_values
from ..backends.base import Program
from ..kernels.small_matmul import for_few_rows
from ..kernels.token_sampling import Filters, kept_log_mass
from ..model.policy import Policy
from ..packing.pack import Row
from .device_batch import DeviceRow


class Learner:
    def __init__(self, policy: Policy, config: Any) -> None:
        self.policy, self.config, self.backend = policy, config, policy.backend
        self.placement, self.weights = policy.placement, policy.placement.weights
        self.score_program = self.backend.program(self.scored)
        self.mix_program = self.backend.program(self.mixed, donate=[0])
        self.mass_programs: dict[Filters, Program] = {}
        self.gradient_programs: dict[tuple[Form, int], Program] = {}

    def follow_model(self) -> None:
        self.backend.follow(self.policy)

    def check_trainable(self) -> None:
        if [id(weight) for weight in self.policy.model.parameters() if weight.requires_grad] != list(
            map(id, self.weights)
        ):
            raise ValueError(
                "The trainable weights have changed since the trainer was built: some were frozen, added or replaced, "
                "or the adapter is off. Undo that before training, or build a new trainer."
            )

    def score(self, row: DeviceRow) -> tuple[Tensor, Tensor]:
        """The log-probs and entropies of the slots."""
        return self.score_program(row.row, self.vector([row.temperature]))

    def kept_log_mass(self, row: DeviceRow, filters: Filters) -> Tensor:
        """At each slot, the log of the probability that a sampler's filters keep."""
        if filters not in self.mass_programs:
            self.mass_programs[filters] = self.backend.program(partial(self.kept, filters))
        return self.mass_programs[filters](row.row, self.vector([row.temperature]))

    def accumulate(
        self, gradients: list[Tensor], row: DeviceRow, entropy_coef: float = 0.0
    ) -> tuple[list[Tensor], TokenValues]:
        """Use up `gradients`. Gives their sum with the row's."""
        config = self.config
        key = form_of(config, row.knows_sampler), row.most_completions
        if key not in self.gradient_programs:
            self.gradient_programs[key] = self.backend.program(partial(self.with_gradient_added, *key), donate=[0])
        credit = self.backend.upload(row.credit(loss_of(config).whole_completions))
        vector = self.vector(numbers_of(config, row.temperature, row.has_old, entropy_coef).values())
        gradients, values = self.gradient_programs[key](
            gradients, row.row, credit, row.old_log_probs_T, row.ref_log_probs_T, vector
        )
        if not row.has_old:
            row.old_log_probs_T, row.has_old = values.log_prob, True
        return gradients, values

    def measure(self, rows: list[DeviceRow], entropy_coef: float) -> list[TokenValues]:
        """The values of an update on fresh rows, worked out on the host from one read."""
        config = self.config
        numbers = {
            name: torch.tensor(float(value)) for name, value in numbers_of(config, 1, False, entropy_coef).items()
        }
        read = self.backend.download([(*self.score(row), row.old_log_probs_T, row.ref_log_probs_T) for row in rows])
        credits = [row.credit(loss_of(config).whole_completions) for row in rows]
        form = form_of(config, rows[0].knows_sampler)
        return [
            token_values(own_T, entropy_T, old_T, ref_T, credit, row.most_completions, form, numbers)
            for (own_T, entropy_T, old_T, ref_T), row, credit in zip(read, rows, credits, strict=True)
        ]

    def mix(self, values: list[Tensor], share: float) -> list[Tensor]:
        """Use up `values`. Gives them moved towards the weights by `share` of the way."""
        return self.mix_program(values, self.vector([share]))

    def vector(self, numbers: Any) -> Tensor:
        return self.backend.upload(torch.tensor([float(number) for number in numbers]))

    def scored(self, row: Row, temperature_1: Tensor) -> tuple[Tensor, Tensor]:
        with self.policy.running(), for_few_rows(self.backend.hardware, len(row.ids_N)):
            return self.policy(row, temperature_1)

    def kept(self, filters: Filters, row: Row, temperature_1: Tensor) -> Tensor:
        with self.policy.running():
            return self.policy.by_slot(row, lambda logits_TV, _: kept_log_mass(logits_TV, temperature_1, filters))

    @torch.no_grad()
    def mixed(self, values: list[Tensor], share_1: Tensor) -> list[Tensor]:
        pairs = zip(values, self.placement.pieces(), strict=True)
        return self.placement.like_weights([value + share_1[0] * (piece - value) for value, piece in pairs])

    def with_gradient_added(
        self,
        form: Form,
        completions: int,
        gradients: list[Tensor],
        row: Row,
        credit: Credit,
        old_T: Tensor,
        ref_T: Tensor,
        vector: Tensor,
    ) -> tuple[list[Tensor], TokenValues]:
        numbers = dict(zip(form.number_names, vector.unbind(), strict=True))
        with self.policy.running(gradients=True, checkpointing=form.checkpointing, offload=form.offload):
            log_probs_T, entropy_T = self.policy(row, numbers["temperature"], form.entropy_bonus, form.offload)
            values = token_values(log_probs_T, entropy_T, old_T, ref_T, credit, completions, form, numbers)
            found = self.placement.gradient_of(values.loss.sum())
        sums = [total + gradient for total, gradient in zip(gradients, found, strict=True)]
        return self.placement.like_weights(sums), tree_map(Tensor.detach, values)
