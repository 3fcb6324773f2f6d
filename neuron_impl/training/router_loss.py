"""The load-balancing loss of a mixture of experts (arXiv:2101.03961), over each micro-batch as TRL takes it.

It is E times the sum, over the experts, of the share of tokens that are sent to one and the mean probability that it
gets. Both are over a whole micro-batch, which may span rows and ranks. The share has no gradient. So one pass measures
it, and the loss of each row is then a weighted sum of its own probabilities.

Axes: M micro-batches, N tokens of a row, E experts.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.static_top_k import top_k
from ..options import NeuronOptions
from ..types import PackedRow

TOLERANCE = 1e-3


def router_coefficient(model: Any, config: NeuronOptions) -> float:
    sizes = model.config.get_text_config()
    coefficient = config.router_aux_loss_coef
    coefficient = getattr(sizes, "router_aux_loss_coef", 0) if coefficient is None else coefficient
    return coefficient if coefficient and hasattr(sizes, "output_router_logits") else 0.0


def routing(logits_by_layer: Sequence[Tensor], model: Any) -> Tensor:
    """For each token, whether it is sent to each expert and the probability of each, as means over the layers: 2NE."""
    chosen = model.config.get_text_config().num_experts_per_tok
    layers = []
    for logits in logits_by_layer:
        probs_NE = logits.reshape(-1, logits.shape[-1]).float().softmax(-1)
        least_N1 = top_k(probs_NE.detach(), chosen).values[:, -1:]
        layers.append(torch.stack([(probs_NE >= least_N1).float(), probs_NE]))
    return torch.stack(layers).mean(0)


def check_formula(model: Any) -> None:
    """A model may have a balancing loss of another form."""
    ids_BL = torch.arange(16).view(2, -1) % model.get_input_embeddings().weight.shape[0]
    advice = "Set router_aux_loss_coef=0 to train it without one."
    try:
        with torch.no_grad():
            own = model(input_ids=ids_BL, attention_mask=torch.ones_like(ids_BL), output_router_logits=True)
        shares_E, probs_E = routing(own.router_logits, model).mean(1)
        gap = abs((shares_E @ probs_E * len(probs_E) / own.aux_loss).item() - 1)
    except (AttributeError, TypeError) as error:
        raise ValueError(f"This model gives no balancing loss for its routers ({error}). {advice}") from error
    if not gap < max(TOLERANCE, 8 * torch.finfo(own.router_logits[0].dtype).eps):
        raise ValueError(f"This model's balancing loss is not the usual one, which is {gap:.1%} from it. {advice}")


def occurrences(row: PackedRow, micro_batch_of: dict[int, int], micro_batches: int) -> Tensor:
    """How often each token of a row on the host stands in each micro-batch: MN. A prompt does for each completion.

    `micro_batch_of` takes the index of a completion among those that were packed.
    """
    counts_MN = torch.zeros(micro_batches, len(row.ids_N))
    for index, micro_batch in micro_batch_of.items():
        is_own_N = row.segments_N == 2 * index + 1
        counts_MN[micro_batch] += is_own_N | (row.segments_N == row.parents_N[is_own_N][0])
    return counts_MN


def balance(sums_2ME: Tensor, tokens_M: Tensor) -> tuple[Tensor, Tensor]:
    """From the sums of `routing`: each micro-batch's loss, and the weight in it of a token's probabilities."""
    shares_ME, probs_ME = sums_2ME / tokens_M[:, None]
    experts = shares_ME.shape[1]
    return experts * (shares_ME * probs_ME).sum(1), experts * shares_ME / tokens_M[:, None]
