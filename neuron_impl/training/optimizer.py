"""Gradient clipping and the SGD or AdamW step.

PyTorch's optimizers keep the learning rate and the step count in Python, which a traced graph would freeze. So
PyTorch's fused AdamW runs outside any graph, on a device that needs none.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import reduce
from itertools import chain, compress
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..kernels import kernels_for
from ..layers import LEAST_REPEATS
from ..options import NeuronOptions
from ..parallel.layout import Placement
from ..torch_private import scaled_copies

T = TypeVar("T")
ByKind = list[list[Tensor]]  # For each kind of tensor, one for each weight


class Hyperparameters(NamedTuple):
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

    def __init__(self, placement: Placement, config: NeuronOptions) -> None:
        self.placement, self.weights = placement, placement.weights
        super().__init__(self.weights, {"lr": config.learning_rate})
        self.config, self.backend = config, placement.backend
        self.steps_taken = 0
        # Biases and norms do not decay. Nor does a weight that gets no gradient, as in PyTorch.
        self.decays = [weight.ndim > 1 and weight not in placement.unused_by_text for weight in self.weights]
        # Made now: state that appeared during the first step would give the second another graph.
        self.moments = [] if config.optim == "sgd" else [self.zero_moments(), self.zero_moments()]
        self.alike = [] if self.backend.name == "eager" else alike_layers(placement, self.decays)
        self.others = sorted(set(range(len(self.weights))).difference(*self.alike))
        self.program = self.backend.program(self.updated, donate=[0])
        self.layer_program = self.backend.program(self.layer_updated, donate=[0])
        needs_graph = self.backend.name == "compile" and self.backend.hardware == "NEURON"
        self.fused_adamw = kernels_for(self.backend.device).adamw if self.moments and not needs_graph else None

    # ZeRO-1 keeps less than the placement's shard of each weight, and replaces these five.

    def local_slice(self, shard: Tensor) -> Tensor:
        return shard

    def zero_moments(self) -> list[Tensor]:
        return self.placement.zeros()

    def from_host(self, full_tensors: list[Tensor]) -> list[Tensor]:
        return self.placement.shards_from_host(full_tensors)

    def to_host(self, moments: list[Tensor]) -> list[Tensor]:
        return self.placement.gather_to_host(moments)

    def store(self, values: list[Tensor]) -> None:
        self.placement.store(values)

    def step_and_read(self, gradients: list[Tensor], values: Any) -> tuple[float, Any, list[Tensor]]:
        """Gives the norm of the gradient and `values` in one read of the device, and any zeros that `step` gives."""
        if self.fused_adamw:  # It is up to the host to skip the step, so the read comes first.
            norm_1, values = self.backend.download((self.placement.norm(gradients)[None], values))
            _, zeros = self.step(gradients, norm_1)
        else:
            norm_1, zeros = self.step(gradients)
            norm_1, values = self.backend.download((norm_1, values))
        self.steps_taken -= not norm_1.isfinite()
        return norm_1.item(), values, zeros

    def step(self, gradients: list[Tensor], read_norm_1: Tensor | None = None) -> tuple[Tensor, list[Tensor]]:  # type: ignore[override]
        """Gives the gradient's norm, and any zeros to sum the next in. A gradient that is not finite moves nothing."""
        if self.fused_adamw and read_norm_1 is not None:
            result: tuple[Tensor, list[Tensor]] = read_norm_1, []
            if read_norm_1.isfinite():
                self.fused_step(self.fused_adamw, gradients, read_norm_1[0])
        else:
            result = self.static_step(gradients)
        self.steps_taken += 1
        return result

    def static_step(self, gradients: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        config, count = self.config, self.steps_taken + 1
        beta1, beta2 = config.adam_beta1, config.adam_beta2
        numbers = [self.param_groups[0]["lr"], config.weight_decay, config.max_grad_norm or math.inf, beta1, beta2]
        numbers += [1 - beta1, 1 - beta2, 1 - beta1**count, math.sqrt(1 - beta2**count), config.adam_epsilon]
        vector = self.backend.upload(torch.tensor(numbers, dtype=torch.float32))
        results, norm_1 = self.program([at(self.others, kind) for kind in self.moments], gradients, vector)
        for layer in self.alike:
            moments, weights = [at(layer, kind) for kind in self.moments], at(layer, self.weights)
            found = self.layer_program(moments, weights, at(layer, gradients), vector, norm_1)
            results = [before + new for before, new in zip(results, found, strict=True)]
        order = list(chain(self.others, *self.alike))
        values, zeros, *self.moments = (at(sorted(range(len(order)), key=order.__getitem__), kind) for kind in results)
        self.store(values)
        return norm_1, zeros

    @torch.no_grad()
    def fused_step(self, adamw: Callable[..., None], gradients: list[Tensor], norm: Tensor) -> None:
        # The kernel takes each tensor for a flat array.
        gradients = [self.local_slice(gradient).contiguous() for gradient in gradients]
        if (scale := (self.config.max_grad_norm or math.inf) / (norm + 1e-6)) < 1:
            gradients = scaled_copies(gradients, self.backend.upload(scale))
        self.apply(adamw, gradients)

    def apply(self, adamw: Callable[..., None], gradients: list[Tensor]) -> None:
        config = self.config
        self.moments = [[each.contiguous() for each in kind] for kind in self.moments]
        weights = [self.local_slice(shard.detach()).contiguous() for shard in self.placement.shards()]
        numbers = {"beta1": config.adam_beta1, "beta2": config.adam_beta2, "eps": config.adam_epsilon}
        for decays in set(self.decays):
            chosen = [each == decays for each in self.decays]
            tensors = (list(compress(kind, chosen)) for kind in (weights, gradients, *self.moments))
            numbers |= {"lr": self.param_groups[0]["lr"], "weight_decay": config.weight_decay * decays}
            adamw(*tensors, self.steps_taken, **numbers)
        self.store(weights)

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
            if not all("exp_avg" in each for each in state_dict["state"].values()):
                raise ValueError("The checkpoint has bitsandbytes' moments. Resume it in eager mode, without sharding.")
            saved = [state_dict["state"][index] for index in range(len(self.weights))]
            self.moments = [self.from_host([each[kind] for each in saved]) for kind in ("exp_avg", "exp_avg_sq")]
            self.steps_taken = int(saved[0]["step"])

    @torch.no_grad()
    def updated(self, moments: ByKind, gradients: list[Tensor], vector: Tensor) -> tuple[ByKind, Tensor]:
        """Of the weights that are in no layer like the others. Also gives the norm of the whole gradient."""
        # The same weight of all like layers is one term, since each reduction is a kernel to compile.
        across = [root_of_squares(at(list(places), gradients)) for places in zip(*self.alike, strict=True)]
        norm = self.placement.norm(at(self.others, gradients) + across)
        weights, gradients, decays = (
            at(self.others, each) for each in (self.placement.shards(), gradients, self.decays)
        )
        results = self.stepped(moments, weights, gradients, decays, vector, norm)
        return list(map(self.placement.sharded_like_weights, results)), norm[None]

    @torch.no_grad()
    def layer_updated(
        self, moments: ByKind, weights: list[Tensor], gradients: list[Tensor], vector: Tensor, norm_1: Tensor
    ) -> ByKind:
        return self.stepped(moments, weights, gradients, at(self.alike[0], self.decays), vector, norm_1[0])

    def stepped(
        self,
        moments: ByKind,
        shards: list[Tensor],
        gradients: list[Tensor],
        all_decays: list[bool],
        vector: Tensor,
        norm: Tensor,
    ) -> ByKind:
        """The new weights, zeros to sum the next gradient in, and each kind of moment."""
        scalars = Hyperparameters(*vector.unbind())
        finite, scale = norm < math.inf, (scalars.max_norm / (norm + 1e-6)).clamp(max=1)
        results: ByKind = [[] for _ in range(2 + len(moments))]
        for shard, decays, summed, *state in zip(shards, all_decays, gradients, *moments, strict=True):
            weight, gradient = self.local_slice(shard), self.local_slice(summed) * scale
            direction, new = adam_direction(gradient, state, scalars) if state else (gradient, ())
            if decays:
                direction = direction + scalars.weight_decay * weight
            value = torch.where(finite, weight - scalars.learning_rate * direction, weight)
            kept = [torch.where(finite, *pair) for pair in zip(new, state, strict=True)]
            for kind, each in zip(results, (value, torch.zeros_like(summed), *kept), strict=True):
                kind.append(each)
        return results


def at(places: list[int], items: list[T]) -> list[T]:
    return [items[place] for place in places]


def root_of_squares(tensors: list[Tensor]) -> Tensor:
    return reduce(torch.add, (each * each for each in tensors)).sqrt()


def alike_layers(placement: Placement, decays: list[bool]) -> list[list[int]]:
    """The places of the weights of each layer of the commonest kind. One small graph updates each in turn."""
    by_layer, by_kind = defaultdict[int, list[int]](list), defaultdict[Hashable, list[list[int]]](list)
    for place, layer in enumerate(placement.layers):
        by_layer[layer].append(place)
    for places in by_layer.values():
        by_kind[tuple((placement.weights[n].shape, placement.weights[n].dtype, decays[n]) for n in places)] += [places]
    most = max(by_kind.values(), key=len, default=[])
    # torch-xla folds a weight with no axes into the graph, and a sharded one has a layout of its own.
    suits = all(weight.ndim for weight in placement.weights) and not placement.topology.splits_weights
    return most if len(most) >= LEAST_REPEATS and suits and not placement.topology.is_spmd else []


def adam_direction(
    gradient: Tensor, moments: list[Tensor], scalars: Hyperparameters
) -> tuple[Tensor, tuple[Tensor, ...]]:
    mean, square = moments
    mean = scalars.beta1 * mean + scalars.one_minus_beta1 * gradient
    square = scalars.beta2 * square + scalars.one_minus_beta2 * gradient * gradient
    return mean / scalars.first_correction / (square.sqrt() / scalars.second_correction + scalars.epsilon), (
        mean,
        square,
    )
