"""The weights of each policy that a step needs: its own, the reference policy's, and those of earlier steps."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from ..trace.folder import Tensors, Trace
from ..trace.format import Step
from .ledger import CannotJudge
from .model import RecordedModel
from .scoring import Scorer

TOO_LARGE = (
    "The trace has only a sample of the weights. Give those that the step began with as --checkpoint, or record with a "
    "larger weights_bytes."
)


@dataclass
class Policies:
    trace: Trace
    model: RecordedModel

    @cached_property
    def scorer(self) -> Scorer:
        header, module = self.trace.header, self.model.module
        config, coef = module.config.get_text_config(), header.options.get("router_aux_loss_coef")
        coef = getattr(config, "router_aux_loss_coef", 0.0) if coef is None else coef
        return Scorer(
            module, header, coef if header.adds_router_loss and hasattr(config, "output_router_logits") else 0
        )

    @cached_property
    def start(self) -> Tensors | None:
        return self.model.weights(self.trace.start("start"), self.trace.header.model.start)

    def before(self, number: int) -> Tensors | None:
        if number not in self.trace.steps:
            return None
        return self.model.weights(self.trace.tensors(number, "before"), self.trace.step(number).weights)

    def reference(self, number: int, config: Any) -> Tensors | None:
        """The model as it arrived, moved towards the policy at each sync."""
        found, every = self.start, config.ref_model_sync_steps
        for synced_after in range(every, number, every) if config.sync_ref_model else ():
            if found is None or (policy := self.before(synced_after + 1)) is None:
                return None
            found = {
                name: torch.lerp(found[name].to(each), each, config.ref_model_mixup_alpha)
                for name, each in policy.items()
            }
        return found

    def scorer_for(self, step: Step, config: Any, sampled_at: int | None) -> Scorer:
        """`sampled_at` is the step whose weights should have sampled."""
        if any(row.get("image") or row.get("images") for draw in step.draws for row in draw.rows):
            raise CannotJudge("log-probs", "The oracle takes no images.")
        if (current := self.before(step.step)) is None:
            raise CannotJudge("log-probs", TOO_LARGE)
        since = step.step if sampled_at is None else sampled_at
        versions = {
            "reference": self.reference(step.step, config) if config.beta else None,
            "sampler": self.before(since) if since != step.step else None,
            "start": self.start if since > 1 else None,
            "previous": self.before(since - 1) if since > 2 else None,
        }
        found = {"current": current} | {name: each for name, each in versions.items() if each is not None}
        self.scorer.begin(step.step, found, config.temperature, step.dropout)
        return self.scorer
