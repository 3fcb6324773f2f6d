"""Clipping and the SGD or AdamW step, as one program.

PyTorch's optimizers keep the learning rate and the step count in Python, which a traced graph would freeze.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..parallel.layout import Placement


class Numbers(NamedTuple):
    learning_rate: Tensor
    weight_decay: Tensor
    max_norm: Tensor
    beta1: Tensor
    beta2: Tensor
    one_minus_beta1: Tensor  # From the host, since 1 - 0.999 loses three digits in fp32
    one_minus_beta2: Tensor
    first_correction: Tensor
    second_correction: Tensor
    epsilon: Tensor


class StaticOptimizer(torch.optim.Optimizer):
    """An `Optimizer`, so that schedules and callbacks can set `param_groups[0]["lr"]`."""

    def __init__(self, placement: Placement, config: Any) -> None:
        self.placement, self.weights = placement, placement.weights
        super().__init__(self.weights, {"lr": config.learning_rate})
        self.config, self.backend = config, placement.backend
        self.steps_taken = 0
        # Made now: state that appeared during the first step would give the second another graph.
        self.moments = [] if config.optim == "sgd" else [self.zero_moments(), self.zero_moments()]
        self.program = self.backend.program(self.updated, donate=[0])

    # ZeRO-1 keeps less than the placement's whole piece of each weight, and replaces these five.

    def own_part(self, piece: Tensor) -> Tensor:
        return piece

    def zero_moments(self) -> list[Tensor]:
        return self.placement.zeros()

    def from_host(self, wholes: list[Tensor]) -> list[Tensor]:
        return self.placement.upload(wholes)

    def to_host(self, moments: list[Tensor]) -> list[Tensor]:
        return self.placement.download(moments)

    def store(self, values: list[Tensor]) -> None:
        self.placement.store(values)

    def step(self, gradients: list[Tensor]) -> tuple[Tensor, list[Tensor]]:  # type: ignore[override]
        """Gives the norm of the gradient, and zeros to sum the next in. A gradient that is not finite moves nothing."""
        config, count = self.config, self.steps_taken + 1
        beta1, beta2 = config.adam_beta1, config.adam_beta2
        numbers = [self.param_groups[0]["lr"], config.weight_decay, config.max_grad_norm or math.inf, beta1, beta2]
        numbers += [1 - beta1, 1 - beta2, 1 - beta1**count, math.sqrt(1 - beta2**count), config.adam_epsilon]
        vector = self.backend.upload(torch.tensor(numbers, dtype=torch.float32))
        self.moments, values, norm_1, zeros = self.program(self.moments, gradients, vector)
        self.store(values)
        self.steps_taken = count
        return norm_1, zeros

    def state_dict(self) -> dict[str, Any]:
        """On the host, in the layout of `torch.optim.AdamW`."""
        state = {
            index: {"step": torch.tensor(float(self.steps_taken)), "exp_avg": mean, "exp_avg_sq": square}
            for index, (mean, square) in enumerate(zip(*map(self.to_host, self.moments), strict=True))
        }
        return super().state_dict() | {"state": state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict | {"state": {}})
        if self.moments:
            saved = [state_dict["state"][index] for index in range(len(self.weights))]
            self.moments = [self.from_host([each[kind] for each in saved]) for kind in ("exp_avg", "exp_avg_sq")]
            self.steps_taken = int(saved[0]["step"])

    @torch.no_grad()
    def updated(
        self, moments: list[list[Tensor]], gradients: list[Tensor], vector: Tensor
    ) -> tuple[list[list[Tensor]], list[Tensor], Tensor, list[Tensor]]:
        numbers = Numbers(*vector.unbind())
        norm = self.placement.norm(gradients)
        finite, scale = norm < math.inf, (numbers.max_norm / (norm + 1e-6)).clamp(max=1)
        values, new_moments = [], []
        for piece, summed, *own in zip(self.placement.pieces(), gradients, *moments, strict=True):
            weight, gradient = self.own_part(piece), self.own_part(summed) * scale
            direction, new = adam_direction(gradient, own, numbers) if own else (gradient, ())
            if piece.ndim > 1:  # Biases and norms do not decay.
                direction = direction + numbers.weight_decay * weight
            values.append(torch.where(finite, weight - numbers.learning_rate * direction, weight))
            new_moments.append([torch.where(finite, *pair) for pair in zip(new, own, strict=True)])
        zeros, laid_out = [torch.zeros_like(gradient) for gradient in gradients], self.placement.like_weights
        moments = [laid_out(list(kind)) for kind in zip(*new_moments, strict=True)]
        return moments, laid_out(values), norm[None], laid_out(zeros)


def adam_direction(gradient: Tensor, moments: list[Tensor], numbers: Numbers) -> tuple[Tensor, tuple[Tensor, ...]]:
    mean, square = moments
    mean = numbers.beta1 * mean + numbers.one_minus_beta1 * gradient
    square = numbers.beta2 * square + numbers.one_minus_beta2 * gradient * gradient
    return mean / numbers.first_correction / (square.sqrt() / numbers.second_correction + numbers.epsilon), (
        mean,
        square,
    )
