"""The programs that run over packed rows: one scores them, and one adds their gradient to a sum."""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..algorithm.losses import loss_of
from ..algorithm.objective import LossInputs, LossSpec, TokenValues, loss_scalars, loss_spec, token_values
from ..backends.base import Program
from ..kernels import kernels_for
from ..kernels.token_sampling import kept_log_mass
from ..model.policy import Policy
from ..options import NeuronOptions
from ..torch_private import tree_map
from ..types import PackedRow, SamplingFilters
from .device_batch import DeviceRow
from .router_loss import routing


class Scored(NamedTuple):
    log_probs_T: Tensor
    entropy_T: Tensor
    old_log_probs_T: Tensor
    ref_log_probs_T: Tensor


class Learner:
    def __init__(self, policy: Policy, config: NeuronOptions) -> None:
        self.policy, self.model, self.config, self.backend = policy, policy.model, config, policy.backend
        self.placement, self.weights = policy.placement, policy.placement.weights
        self.score_program = self.backend.program(self.scored)
        self.mix_program = self.backend.program(self.mixed, donate=[0])
        self.routing_program = self.backend.program(self.routed)
        self.mass_programs: dict[SamplingFilters, Program] = {}
        self.gradient_programs: dict[tuple[LossSpec, int], Program] = {}

    def follow_model(self) -> None:
        """Call it whenever a user's code may have changed the model."""
        self.backend.follow(self.policy)

    def check_trainable(self) -> None:
        trainable = [weight for weight in self.model.parameters() if weight.requires_grad]
        if list(map(id, trainable)) != list(map(id, self.weights)):
            raise ValueError(
                "The trainable weights have changed since the trainer was built: some were frozen, added or replaced, "
                "or the adapter is off. Undo that before training, or build a new trainer."
            )

    def score(self, row: DeviceRow) -> tuple[Tensor, Tensor]:
        """The log-probs and entropies of the targets."""
        return self.score_program(row.packed, self.vector([row.temperature]))

    def kept_log_mass(self, row: DeviceRow, filters: SamplingFilters) -> Tensor:
        """At each target, the log of the probability that a sampler's filters keep."""
        if filters not in self.mass_programs:
            self.mass_programs[filters] = self.backend.program(partial(self.kept, filters))
        return self.mass_programs[filters](row.packed, self.vector([row.temperature]))

    def accumulate(
        self, gradients: list[Tensor], row: DeviceRow, entropy_coef: float = 0.0, loss_scale: float = 1.0
    ) -> tuple[list[Tensor], TokenValues]:
        """`gradients` is donated. Gives their sum with the row's."""
        config = self.config
        key = loss_spec(config, row.has_sampler_log_probs), row.max_completions
        if key not in self.gradient_programs:
            self.gradient_programs[key] = self.backend.program(partial(self.with_gradient_added, *key), donate=[0])
        inputs = self.backend.upload(row.loss_inputs(loss_of(config).whole_completions))
        vector = self.vector(loss_scalars(config, row.temperature, row.has_old, entropy_coef, loss_scale).values())
        gradients, values = self.gradient_programs[key](
            gradients, row.packed, inputs, row.old_log_probs_T, row.ref_log_probs_T, vector, row.routers
        )
        row.keep_as_old(values.log_prob)
        return gradients, values

    def without_gradient(self, row: DeviceRow) -> Scored:
        log_probs_T, entropy_T = self.score(row)
        row.keep_as_old(log_probs_T)
        return Scored(log_probs_T, entropy_T, row.old_log_probs_T, row.ref_log_probs_T)

    def values_on_the_host(self, row: DeviceRow, read: Scored, entropy_coef: float) -> TokenValues:
        """Those that `accumulate` would give."""
        config = self.config
        scalars = loss_scalars(config, row.temperature, True, entropy_coef)
        numbers = {name: torch.tensor(float(value)) for name, value in scalars.items()}
        inputs, spec = row.loss_inputs(loss_of(config).whole_completions), loss_spec(config, row.has_sampler_log_probs)
        return token_values(*read, inputs, row.max_completions, spec, numbers)

    def measure(self, rows: list[DeviceRow], entropy_coef: float) -> list[TokenValues]:
        """The values of an update on fresh rows, from one read."""
        read = self.backend.download(list(map(self.without_gradient, rows)))
        return [self.values_on_the_host(*each, entropy_coef) for each in zip(rows, read, strict=True)]

    def routing_sums(self, row: DeviceRow) -> Tensor:
        """Of `routing`, over the row's part of each micro-batch: 2ME."""
        return self.routing_program(row.packed, row.routers[0])

    def routed(self, row: PackedRow, counts_MN: Tensor) -> Tensor:
        with self.policy.running(), self.policy.watching_routers() as logits:
            self.policy.read(row)
            return counts_MN @ routing(logits, self.model)

    def mix(self, values: list[Tensor], fraction: float) -> list[Tensor]:
        """`values` is donated. Gives it moved towards the weights by `fraction` of the way."""
        return self.mix_program(values, self.vector([fraction]))

    def vector(self, numbers: Iterable[float]) -> Tensor:
        return self.backend.upload(torch.tensor([float(number) for number in numbers]))

    def scored(self, row: PackedRow, temperature_1: Tensor) -> tuple[Tensor, Tensor]:
        with self.policy.running(), self.policy.for_few_rows(len(row.ids_N)):
            return self.policy(row, temperature_1)

    def kept(self, filters: SamplingFilters, row: PackedRow, temperature_1: Tensor) -> Tensor:
        def mass(logits_TV: Tensor, _: Tensor) -> Tensor:
            return kept_log_mass(logits_TV, temperature_1, filters, kernels_for(logits_TV.device).cut_offs)

        with self.policy.running():
            return self.policy.by_target(row, mass)

    @torch.no_grad()
    def mixed(self, values: list[Tensor], fraction_1: Tensor) -> list[Tensor]:
        pairs = zip(values, self.placement.shards(), strict=True)
        return self.placement.sharded_like_weights([value + fraction_1[0] * (shard - value) for value, shard in pairs])

    def with_gradient_added(
        self,
        spec: LossSpec,
        completions: int,
        gradients: list[Tensor],
        row: PackedRow,
        inputs: LossInputs,
        old_T: Tensor,
        ref_T: Tensor,
        vector: Tensor,
        routers: tuple[Tensor, ...],
    ) -> tuple[list[Tensor], TokenValues]:
        numbers, policy = dict(zip(spec.scalar_names, vector.unbind(), strict=True)), self.policy
        with policy.running(gradients=True, checkpointing=spec.checkpointing, offload=spec.offload):
            with policy.watching_routers(bool(routers)) as router_logits:
                log_probs_T, entropy_T = policy(row, numbers["temperature"], spec.entropy_bonus, spec.offload)
            values = token_values(log_probs_T, entropy_T, old_T, ref_T, inputs, completions, spec, numbers)
            loss = values.loss.sum()
            if routers:
                counts_MN, weights_ME = routers
                loss = loss + (counts_MN @ routing(router_logits, self.model)[1] * weights_ME).sum()
            if (scale := numbers.get("loss_scale")) is None:
                found = self.placement.gradient_of(loss)
            else:
                found = [gradient / scale for gradient in self.placement.gradient_of(loss * scale)]
        sums = [total + gradient for total, gradient in zip(gradients, found, strict=True)]
        return self.placement.sharded_like_weights(sums), tree_map(Tensor.detach, values)
