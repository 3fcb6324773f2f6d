"""The records that several layers share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from .options import NeuronOptions

Example = dict[str, Any]  # A row of a dataset, with its "prompt"

# Takes prompt ids and a seed for each completion. Gives raw tokens, which may run on past a stop token.
# Tokens that come as a `Completion` bring the sampler's log-probs, and the loss is corrected for those.
Sampler = Callable[[list[list[int]], list[int]], list[list[int]]]


@dataclass
class Trajectory:
    """A prompt and one completion. Checkpoints and `last_update.samples` hold these, so the field names are frozen."""

    # Set when it is sampled
    prompt_ids: list[int]
    completion_ids: list[int]
    counted: list[bool]  # The loss mask: which tokens of the completion are trained on
    # Set when it is trained on
    advantage: float = 0.0
    token_weight: float = 0.0  # Of each token's loss. It carries the loss type's normalisation.
    chosen: list[bool] | None = None  # The entropy mask, if top_entropy_quantile leaves any token out
    bonus_weight: float = 0.0  # Of each token's entropy in the entropy bonus
    # Of the behaviour policy
    temperature: float = 1.0  # That it was sampled at, and so is scored at, whatever a callback sets later
    sampler_log_probs: list[float] | None = None

    @property
    def in_bonus(self) -> list[bool]:
        return [all(flags) for flags in zip(self.counted, self.chosen or self.counted, strict=True)]


class PackedRow(NamedTuple):
    """Trajectories packed into one sequence. A target is a completion token, and only targets get logits.

    Axes: N tokens, T targets, and K blocks of queries with H keys of history each.
    """

    ids_N: Tensor
    positions_N: Tensor
    segments_N: Tensor
    parents_N: Tensor  # The segment of a token's prompt
    history_KH: Tensor
    history_segments_KH: Tensor
    logit_indices_T: Tensor  # The position in the row that predicts each target
    targets_T: Tensor


@dataclass(frozen=True)
class SamplingFilters:
    """These are built into the graph. A filter that is off is left out of the graph."""

    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    @classmethod
    def of(cls, config: NeuronOptions) -> "SamplingFilters":
        return cls(config.top_k or 0, config.top_p, config.min_p or 0)


@dataclass(frozen=True)
class ModelFacts:
    """What the probe has found out about a model."""

    packed: bool  # Whether it takes packed rows and the static KV cache
    reason: str  # Why it does not
    bytes_per_token: int  # While sampling: of the KV cache if packed, and else of the logits
    position_limit: int | None
    vocabulary: int
    trained_positions: int | None = None  # Its max_position_embeddings
    state_bytes: int = 0  # Of one completion, in the layers that are recurrent or convolutional
    resumes_scan: bool = True  # Whether those layers take several tokens from a given state, and not only one
    own_cache_bytes: int = 0  # For each token, if it is not packed and eager mode can decode from the model's own cache
