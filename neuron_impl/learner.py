"""The two programs that run over packed rows: one scores them, and one adds their gradient to a sum."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .batches import DeviceRow
from .objective import Credit, Settings, settings_vector, token_values
from .packing import Row
from .policy import Policy


class Learner:
    def __init__(self, policy: Policy, config: Any) -> None:
        self.policy, self.config, self.backend = policy, config, policy.backend
        self.weights = [weight for weight in policy.parameters() if weight.requires_grad]
        self.score_program = self.backend.program(self.scored)
        self.gradient_program = self.backend.program(self.with_gradient_added, donate=[0])

    def follow_model(self) -> None:
        self.backend.follow(self.policy)

    def check_trainable(self) -> None:
        if [id(weight) for weight in self.policy.parameters() if weight.requires_grad] != list(map(id, self.weights)):
            raise ValueError(
                "The trainable weights have changed since the trainer was built: some were frozen, added or replaced, "
                "or the adapter is off. Undo that before training, or build a new trainer."
            )

    def score(self, row: DeviceRow) -> tuple[Tensor, Tensor]:
        """The log-probs and entropies of the slots."""
        return self.score_program(row.row, self.backend.upload(torch.tensor([float(self.config.temperature)])))

    def accumulate(self, gradients: list[Tensor], row: DeviceRow) -> tuple[list[Tensor], Tensor]:
        """Use up `gradients`. Gives their sum with the row's, and the row's stacked `TokenValues`."""
        vector = self.backend.upload(settings_vector(self.config, row.has_old))
        gradients, values_xT, log_probs_T = self.gradient_program(
            gradients, row.row, row.credit, row.old_log_probs_T, row.ref_log_probs_T, vector
        )
        if not row.has_old:
            row.old_log_probs_T, row.has_old = log_probs_T, True
        return gradients, values_xT

    @contextmanager
    def weights_set_to(self, values: list[Tensor]) -> Iterator[None]:
        """Run another policy through the same graphs, with no second model."""
        own = [weight.data for weight in self.weights]
        try:
            for weight, value in zip(self.weights, values, strict=True):
                weight.data = value
            yield
        finally:
            for weight, value in zip(self.weights, own, strict=True):
                weight.data = value

    def scored(self, row: Row, temperature_1: Tensor) -> tuple[Tensor, Tensor]:
        with self.policy.running():
            return self.policy(row, temperature_1)

    def with_gradient_added(
        self, gradients: list[Tensor], row: Row, credit: Credit, old_T: Tensor, ref_T: Tensor, vector: Tensor
    ) -> tuple[list[Tensor], Tensor, Tensor]:
        settings = Settings(*vector.unbind())
        with self.policy.running(gradients=True, checkpointing=self.config.activation_checkpointing):
            log_probs_T, entropy_T = self.policy(row, settings.temperature)
            values = token_values(log_probs_T, entropy_T, old_T, ref_T, credit, settings)
            found = torch.autograd.grad(values.loss.sum(), self.weights, materialize_grads=True)
        sums = [total + gradient for total, gradient in zip(gradients, found, strict=True)]
        return sums, torch.stack(values).detach(), values.log_prob.detach()
