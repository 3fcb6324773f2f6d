"""The model as a policy: from a row of tokens to the log-probs of its completions."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from grpo_runtime.pretrained import base_of

from ..kernels import kernels_for
from ..parallel.layout import Placement
from ..param_names import Wrappers
from ..types import PackedRow
from .activation_checkpoint import Recompute, with_fused_backward
from .attention import IMPLEMENTATION, Layout, PackedLayout, attention_in_fp32
from .lm_head import Head
from .offload import offloading
from .transformers_private import attention_set_to, eager_attention_wrapped


class Policy(torch.nn.Module):
    """Packed, or else plain: one sequence to a row, through the model's eager attention."""

    def __init__(
        self,
        model: Any,
        placement: Placement,
        packed: bool,
        bf16: bool,
        logit_chunk_tokens: int,
    ) -> None:
        super().__init__()
        self.placement = placement
        self.wrappers = Wrappers(model)  # Left out of every pass: the policy checkpoints and compiles by itself.
        self.model, self.backend, self.packed, self.bf16 = model, placement.backend, packed, bf16
        self.logit_chunk_tokens = logit_chunk_tokens
        self.recompute = Recompute(self.precision)
        if packed:
            with self.wrappers.left_out():
                causal_lm = base_of(model)
                self.decoder, self.head = causal_lm.get_decoder(), Head(causal_lm)

    def precision(self) -> AbstractContextManager[Any]:
        # The cache of cast weights would make a recomputed layer save other tensors than its first run did.
        return torch.autocast(self.backend.device.type, torch.bfloat16, enabled=self.bf16, cache_enabled=False)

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
            if offload and not self.recomputes_for_offload:
                stack.enter_context(offloading(self.model, self.bf16))
            if checkpointing or (offload and self.recomputes_for_offload):
                stack.enter_context(self.recompute.layers_of(self.model))
            yield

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

    def scores(self, row: PackedRow, measure: Callable[[Tensor, Tensor], Tensor], fused_backward: bool) -> Tensor:
        to_logits: Callable[[Tensor], Tensor]
        if self.packed:
            states, to_logits = self.hidden(row.ids_N[None], row.positions_N[None], PackedLayout(row)), self.logits
        else:
            states, to_logits = self.plain_logits(row.ids_N[None]), Tensor.float
        states_TD = states[0].index_select(0, row.logit_indices_T)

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
        with self.precision():
            return self.decoder(**inputs, use_cache=False, static_layout=layout)[0]

    def logits(self, hidden_TD: Tensor) -> Tensor:
        with self.precision():
            return self.head(hidden_TD).float()

    def plain_logits(self, ids_BL: Tensor) -> Tensor:
        """Padding is on the right, where a causal model cannot see it."""
        with self.precision():
            return self.model(input_ids=ids_BL, attention_mask=torch.ones_like(ids_BL), use_cache=False).logits
