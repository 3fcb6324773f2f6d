"""Checking that what the back end computes on its device is the model that the user gave.

The model's own forward and backward pass on the CPU is the truth. Both sides run in fp32 on the model's first layers,
so the check is sharp, and its one graph compiles quickly.
"""

import warnings
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import Backend, NotStaticError, extracts_graphs_only
from ..model.policy import Policy
from ..model.reduced import first_layers, narrow_windows, trial_weights
from ..model.transformers_private import attention_set_to
from ..parallel.layout import Placement
from ..parallel.process_group import Ranks
from ..param_names import Wrappers
from ..topology import Topology
from ..types import ModelFacts
from ..upcast import ROUNDING_MARGIN, Upcast
from .probe import class_name_of, unpacked, vocabulary_of
from .probe_batch import PREDICTING, SHAPE, ProbeBatch, decoded_logits, log_probs_from, probe_batch, scored_log_probs

# An accelerator may round the inputs of an fp32 matmul to TF32 or bf16.
CPU_TOLERANCE, ACCELERATOR_TOLERANCE = 1e-3, 0.1
# Of the largest gradient. One that should be 0, such as that of a bias on the keys, is all rounding.
LEAST_GRADIENT_SCALE = 0.01


class WrongOnDeviceError(ValueError):
    pass


class Outputs(NamedTuple):
    log_probs_N: Tensor
    logits_GTV: Tensor
    gradients: dict[str, Tensor]


def verify_on_device(model: Any, facts: ModelFacts, backend: Backend, checkpointing: bool) -> ModelFacts:
    """`model` must be on the CPU, and stays there. A model that is right only when unpacked gets facts that say so."""
    with narrow_windows(model.config), Wrappers(model).left_out(), ExitStack() as fewer_layers:
        fewer_layers.enter_context(first_layers(model))
        try:
            expected = own_outputs(model)
        except Exception:  # A model may count on all its layers in any way.
            fewer_layers.close()
            expected = own_outputs(model)
        if not any(gradient.any() for gradient in expected.gradients.values()):
            warnings.warn("The gradient is not checked: on the probe's random tokens it is 0.", stacklevel=2)

        difference = difference_on_device(model, backend, facts, checkpointing, expected)
        if not difference or extracts_graphs_only():
            return facts
        plain = unpacked(facts, f"when packed, {difference}", expected.logits_GTV.shape[-1])
        if facts.packed and not difference_on_device(model, backend, plain, checkpointing, expected):
            return plain
    advice = "" if backend.name == "eager" else "Set backend='eager' to train it. "
    raise WrongOnDeviceError(
        f"{class_name_of(model)} would be trained wrongly by backend={backend.name!r} on {backend.hardware}: "
        f"{difference}. {advice}If its forward pass is random on purpose, set verify_model=False."
    )


def objective(log_probs_N: Tensor) -> Tensor:
    """Each token has a weight of its own, so that no two can be swapped unseen."""
    return (log_probs_N * (torch.arange(len(log_probs_N), device=log_probs_N.device) - 1.5)).sum()


def own_outputs(model: Any, dtype: torch.dtype = torch.float32) -> Outputs:
    """Through the outermost forward pass, with PEFT's hooks and the user's."""
    batch = probe_batch(vocabulary_of(model))
    with trial_weights(model, dtype), attention_set_to("eager", model.config), torch.enable_grad():
        weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        inputs = {"input_ids": batch.ids_GL, "attention_mask": torch.ones_like(batch.ids_GL), "use_cache": False}
        logits_GTV = model(**inputs).logits[:, PREDICTING]
        log_probs_N = log_probs_from(logits_GTV, batch)
        if not log_probs_N.requires_grad:
            raise ValueError(f"No trainable weight of {class_name_of(model)} affects its logits for text.")
        gradients = torch.autograd.grad(objective(log_probs_N), list(weights.values()), materialize_grads=True)
    return Outputs(log_probs_N.detach(), logits_GTV.detach(), dict(zip(weights, gradients, strict=True)))


def difference_on_device(
    model: Any, backend: Backend, facts: ModelFacts, checkpointing: bool, expected: Outputs
) -> str:
    """In words, or empty if there is none."""
    placement = Placement(Ranks(Topology()), backend)
    with trial_weights(model):
        policy = Policy(model, placement, facts.packed, None, SHAPE.targets // 2, facts.resumes_scan)
        batch = probe_batch(vocabulary_of(model), policy.one_per_row)
        placement.place(model, {})
        check_static(policy)
        backend.follow(policy)
        found = backend.download(
            backend.probe_program(partial(policy_outputs, policy, checkpointing))(backend.upload(batch))
        )
        backend.follow(torch.nn.Module())  # Frees the trial weights

    gaps = relative_gaps(found, expected)
    tolerance = CPU_TOLERANCE if backend.hardware == "CPU" else ACCELERATOR_TOLERANCE
    if max(gaps.values()) > tolerance:
        tolerance = max(tolerance, ROUNDING_MARGIN * rounding_of(model, expected))
    what = next((what for what, gap in gaps.items() if not gap <= tolerance), None)
    return f"{what} off by {gaps[what]:.1%} from the model's own forward pass on the CPU" if what else ""


def rounding_of(model: Any, expected: Outputs) -> float:
    """How far the model's own results are from those in fp64. Very sharp attention can make that a few percent."""
    with suppress(RuntimeError), Upcast(torch.float64):  # Some operators have no fp64 form.
        log_probs_N, logits_GTV, gradients = own_outputs(model, torch.float64)
        return max(relative_gaps((log_probs_N, end_to_end(gradients.values()), logits_GTV), expected).values())
    return 0.0


def end_to_end(gradients: Iterable[Tensor]) -> Tensor:
    return torch.cat([gradient.flatten() for gradient in gradients])


def policy_outputs(policy: Policy, checkpointing: bool, batch: ProbeBatch) -> tuple[Tensor, ...]:
    """The log-probs, the gradients end to end, and if it is packed the logits from the KV cache."""
    with policy.running(gradients=True, checkpointing=checkpointing):
        log_probs_N = scored_log_probs(policy, batch)
        gradients = policy.placement.gradient_of(objective(log_probs_N))
    decoded = [decoded_logits(policy, batch)[0]] if policy.packed else []
    return log_probs_N.detach(), end_to_end(gradients), *decoded


def relative_gaps(found: tuple[Tensor, ...], expected: Outputs) -> dict[str, float]:
    log_probs_N, flat_gradients, *decoded = found
    spread = expected.logits_GTV.std()
    gaps = {"its log-probs are": (log_probs_N - expected.log_probs_N).abs().max() / spread}
    for logits_GTV in decoded:
        gaps["its logits from the KV cache are"] = (logits_GTV - expected.logits_GTV).std() / spread
    right = expected.gradients
    least = max(LEAST_GRADIENT_SCALE * max(each.norm().item() for each in right.values()), torch.finfo().tiny)
    for name, gradient in zip(right, flat_gradients.split([each.numel() for each in right.values()]), strict=True):
        gaps[f"the gradient of {name} is"] = (gradient - right[name].flatten()).norm() / max(right[name].norm(), least)
    return {what: gap.item() for what, gap in gaps.items()}


def check_static(policy: Policy) -> None:
    """Refuse now, and not at the first step, a model that the back end cannot make a program of."""
    batch = policy.backend.upload(probe_batch(vocabulary=1, one_per_row=policy.one_per_row))

    def score() -> None:
        with policy.running():
            policy(batch.rows[0], batch.wave.temperature_1)

    try:
        policy.backend.check_static(score)
    except NotStaticError as error:
        raise NotStaticError(f"{class_name_of(policy.model)} cannot be trained on this back end. {error}") from error
