"""The model as a policy: from a row of tokens to the log-probs of its completions."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from grpo_runtime.pretrained import base_of

from ..kernels import kernels_for, onednn
from ..kernels.small_matmul import for_few_rows
from ..kernels.static_top_k import StaticTopK
from ..parallel.layout import Placement
from ..param_names import Wrappers
from ..torch_private import attribute_set_to
from ..types import PackedRow
from . import experts
from .activation_checkpoint import Recompute, with_fused_backward
from .attention import IMPLEMENTATION, Layout, PackedLayout, attention_in_fp32
from .linear_layers import Forwards, LinearLayers
from .lm_head import Head
from .offload import offloading
from .recurrent import as_mixer, mixers_of
from .transformers_private import attention_set_to, eager_attention_wrapped, experts_set_to
from .wrapping import forwards_replaced, forwards_wrapped


class Policy(torch.nn.Module):
    """Packed, or else plain: one sequence to a row, through the model's eager attention.

    `half` is the type that it computes in under autocast, if any.
    """

    def __init__(
        self,
        model: Any,
        placement: Placement,
        packed: bool,
        half: torch.dtype | None,
        logit_chunk_tokens: int,
        resumes_scan: bool = True,
    ) -> None:
        super().__init__()
        self.placement = placement
        self.wrappers = Wrappers(model)  # Left out of every pass: the policy checkpoints and compiles by itself.
        self.model, self.backend, self.packed, self.half_type = model, placement.backend, packed, half
        self.logit_chunk_tokens = logit_chunk_tokens
        self.recompute = Recompute(self.precision)
        self.has_static_experts = self.backend.name != "eager" and experts.has_experts(model)
        self.mixers = mixers_of(model) if packed else []
        # Packing for a mixer takes shapes from the data, and starts each completion from its prompt's state.
        self.one_per_row = not packed or (bool(self.mixers) and not (self.backend.name == "eager" and resumes_scan))
        self.layouts: list[Layout] = []  # The latest, which a layer that is recomputed needs again
        self.router_logits: list[Tensor] | None = None
        self.has_own_linears = self.backend.name == "eager" and not placement.topology.splits_weights
        self.decoding_forwards: Forwards | None = None
        if packed:
            with self.wrappers.left_out():
                causal_lm = base_of(model)
                self.decoder, self.head = causal_lm.get_decoder(), Head(causal_lm)

    @contextmanager
    def precision(self) -> Iterator[None]:
        """Around each forward pass, and each that is recomputed."""
        device, half = self.backend.device.type, self.half_type
        # The cache of cast weights would make a recomputed layer save other tensors than its first run did.
        with (
            torch.autocast(device, half or torch.bfloat16, enabled=bool(half), cache_enabled=False),
            StaticTopK() if self.has_static_experts and device == "xla" else nullcontext(),
        ):
            yield

    @property
    def recomputes_for_offload(self) -> bool:
        """A copy to the host would cut a graph. XLA's `place_to_host` compiles for neither a CPU nor Neuron."""
        return self.backend.name != "eager"

    @contextmanager
    def running(self, gradients: bool = False, checkpointing: bool = False, offload: bool = False) -> Iterator[None]:
        """Wraps every use of the policy, with its backward pass."""
        if self.model.training:
            self.model.eval()  # A callback may have turned dropout on.
        with ExitStack() as stack:
            stack.enter_context(self.wrappers.left_out())
            stack.enter_context(torch.set_grad_enabled(gradients))
            stack.enter_context(attention_set_to(IMPLEMENTATION if self.packed else "eager", self.model.config))
            if not self.packed:
                stack.enter_context(eager_attention_wrapped(attention_in_fp32, self.model))
            if self.has_static_experts:
                stack.enter_context(experts_set_to(experts.IMPLEMENTATION, self.model.config))
            stack.enter_context(forwards_wrapped(self.mixers, self.mix))
            if self.has_own_linears:
                forwards = self.decoding_forwards or LinearLayers(self.model, self.half_type).for_training()
                stack.enter_context(forwards_replaced(forwards))
            stack.callback(self.layouts.clear)
            if offload and not self.recomputes_for_offload:
                stack.enter_context(offloading(self.model, bool(self.half_type)))
            if checkpointing or (offload and self.recomputes_for_offload):
                stack.enter_context(self.recompute.layers_of(self.model))
            yield

    @contextmanager
    def decoding(self, most_copied_bytes: int) -> Iterator[list[Tensor]]:
        """Around many passes with the same weights and no gradient. Gives any copies of weights that those use.

        Between two passes the model is as it was, for a tool that calls it.
        """
        if not self.has_own_linears:
            yield []
            return
        layers = LinearLayers(self.model, self.half_type)
        forwards, made = layers.for_decoding(layers.bytes_to_decode() <= most_copied_bytes)
        with attribute_set_to(self, "decoding_forwards", forwards):
            yield made

    def for_few_rows(self, rows: int) -> AbstractContextManager[Any]:
        takes_onednn = self.has_own_linears and not self.half_type and onednn.is_usable(self.backend.device)
        return nullcontext() if takes_onednn else for_few_rows(self.backend.hardware, rows)

    def forward(
        self, row: PackedRow, temperature: Tensor, entropy_gradient: bool = False, offload: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The log-prob and the entropy of each target. A packed policy holds one chunk of logits at a time."""

        def score(logits_TV: Tensor, targets_T: Tensor) -> Tensor:
            return kernels_for(logits_TV.device).log_probs_and_entropy(
                logits_TV / temperature, targets_T, entropy_gradient
            )

        # With the weights of the head frozen, a token's log-prob depends on nothing else that has a gradient.
        can_fuse = self.packed and not (entropy_gradient or offload) and self.head.is_frozen()
        scores_2T = self.by_target(row, score, can_fuse and torch.is_grad_enabled())
        return scores_2T[0], scores_2T[1] if entropy_gradient else scores_2T[1].detach()

    def by_target(
        self, row: PackedRow, measure: Callable[[Tensor, Tensor], Tensor], fused_backward: bool = False
    ) -> Tensor:
        """`measure` takes some targets' logits and ids, and gives a tensor whose last axis is theirs."""
        scores = partial(self.scores, row, measure, fused_backward)
        return self.placement.with_weights(scores) if self.packed else scores()

    def read(self, row: PackedRow) -> None:
        """The forward pass alone, for what watches it."""
        self.placement.with_weights(partial(self.states, row)) if self.packed else self.states(row)

    def states(self, row: PackedRow) -> Tensor:
        """The last hidden states, or the logits of a plain policy."""
        if self.packed:
            return self.hidden(row.ids_N[None], row.positions_N[None], PackedLayout(row, self.one_per_row))
        return self.plain_logits(row.ids_N[None])

    def scores(self, row: PackedRow, measure: Callable[[Tensor, Tensor], Tensor], fused_backward: bool) -> Tensor:
        to_logits = self.logits if self.packed else Tensor.float
        states_TD = self.states(row)[0].index_select(0, row.logit_indices_T)

        def score(states_TD: Tensor, targets_T: Tensor) -> Tensor:
            return measure(to_logits(self.placement.shard_batch(states_TD)), targets_T)

        size = self.logit_chunk_tokens
        if len(states_TD) <= size:
            return score(states_TD, row.targets_T)
        chunks = zip(states_TD.split(size), row.targets_T.split(size), strict=True)
        return torch.cat((with_fused_backward if fused_backward else self.recompute.one_at_a_time)(score, chunks), -1)

    def hidden(self, ids_BL: Tensor, positions_BL: Tensor, layout: Layout) -> Tensor:
        # Without a mask, transformers reads the positions on the host to look for packed sequences.
        inputs = {"input_ids": ids_BL, "position_ids": positions_BL, "attention_mask": torch.ones_like(ids_BL)}
        self.layouts[:] = [layout]
        with self.precision():
            return self.run(self.decoder, **inputs, static_layout=layout)[0]

    def mix(self, forward: Callable[..., Tensor], hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        return self.layouts[0].mix(as_mixer(forward), hidden_states)

    def logits(self, hidden_TD: Tensor) -> Tensor:
        with self.precision():
            return self.head(hidden_TD).float()

    def plain_logits(self, ids_BL: Tensor) -> Tensor:
        """Padding is on the right, where a causal model cannot see it."""
        with self.precision():
            return self.run(self.model, input_ids=ids_BL, attention_mask=torch.ones_like(ids_BL)).logits

    def run(self, module: torch.nn.Module, **inputs: Any) -> Any:
        if self.router_logits is None:
            return module(**inputs, use_cache=False)
        output = module(**inputs, use_cache=False, output_router_logits=True)
        self.router_logits += output.router_logits
        return output

    @contextmanager
    def watching_routers(self, is_wanted: bool = True) -> Iterator[list[Tensor]]:
        """Gives a list, which a forward pass fills with the logits of each layer's router."""
        logits = list[Tensor]()
        self.router_logits = logits if is_wanted else None
        try:
            yield logits
        finally:
            self.router_logits = None
