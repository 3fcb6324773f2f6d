"""Layers that mix tokens through a state, and not by attention: short convolutions, Mamba, gated delta nets.

Such a mixer cannot take a packed row, since no mask keeps its sequences apart. So a layout gives it one sequence to a
row. The prompts go first, and each completion then starts from its prompt's state. The rest of the model stays packed.

Axes: P prompts of W tokens, S completions of C tokens, N tokens of a packed row, D features.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..types import PackedRow

State = tuple[Tensor, ...]  # Of one mixer, with a row for each sequence
# From hidden states, the state before them or None, and a mask of left padding. Gives the output and the new state.
Mixer = Callable[[Tensor, State | None, Tensor | None], tuple[Tensor, State]]


def mixers_of(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Each of these has a convolution of its own, and keeps its state in transformers' cache."""
    return [
        module
        for module in model.modules()
        if "cache" in inspect.signature(type(module).forward).parameters
        and any(isinstance(getattr(child, "base_layer", child), torch.nn.Conv1d) for child in module.children())
    ]


class StateCache:
    """What one call of a mixer asks of transformers' cache. Nothing is written in place, so gradients pass through."""

    def __init__(self, before: State | None) -> None:
        self.before, self.after = before, list[Tensor]()

    def update_conv_state(self, inputs_BDL: Tensor, *_: Any, conv_kernel_size: int, **__: Any) -> Tensor:
        """A mixer writes its states in the same order at every call."""
        shape = *inputs_BDL.shape[:2], conv_kernel_size
        earlier = self.before[len(self.after)] if self.before else inputs_BDL.new_zeros(shape)
        joined_BDL = torch.cat([earlier.to(inputs_BDL.dtype), inputs_BDL], -1)
        self.after.append(joined_BDL[..., -conv_kernel_size:].contiguous())
        return joined_BDL

    def get_recurrent_state(self, *_: Any, **__: Any) -> Tensor | None:
        """It is the last to be written. A copy, since some kernels update it in place."""
        return self.before[-1].clone() if self.before else None

    def update_recurrent_state(self, state: Tensor, *_: Any, **__: Any) -> Tensor:
        self.after.append(state)
        return state

    def get_conv_state(self, *_: Any, **__: Any) -> None:
        """Given one, the mixer would write to it in place."""

    def get_recurrent_states_to_keep(self, *_: Any) -> int:
        return 0


def as_mixer(forward: Callable[..., Tensor]) -> Mixer:
    def mixer(hidden_BLD: Tensor, state: State | None, mask_BL: Tensor | None) -> tuple[Tensor, State]:
        cache = StateCache(state)
        return forward(hidden_BLD, cache=cache, attention_mask=mask_BL), tuple(cache.after)

    return mixer


class Sequences(NamedTuple):
    """Where a packed row has the tokens of each of its prompts and completions."""

    prompts_PW: Tensor  # Padded on the left, where the mask leaves a state at zero
    mask_PW: Tensor
    completions_SC: Tensor  # Padded on the right, where nothing looks
    parents_S: Tensor
    places_N: Tensor  # Of each token of the row, among those of the prompts and then the completions

    @classmethod
    def of(cls, row: PackedRow) -> "Sequences":
        """Its shapes follow from the data, so this is for eager mode."""
        segments, parents = torch.stack([row.segments_N, row.parents_N]).tolist()
        tokens = defaultdict[int, list[int]](list)
        for index, segment in enumerate(segments):
            tokens[segment].append(index)
        completions = [tokens[each] for each in tokens if parents[tokens[each][0]] != each] or [[0]]  # A row of padding
        roots = list(dict.fromkeys(parents[each[0]] for each in completions))
        prompts = [tokens[root] for root in roots]
        # With a single token, a mixer would take its path for decoding.
        width, length = (max(2, *map(len, each)) for each in (prompts, completions))
        prompts = [[-1] * (width - len(each)) + each for each in prompts]
        completions = [each + [-1] * (length - len(each)) for each in completions]
        place_of = {index: place for place, index in enumerate(n for each in prompts + completions for n in each)}
        lists = prompts, completions, [roots.index(parents[each[0]]) for each in completions]
        prompts_PW, completions_SC, parents_S, places_N = (
            torch.tensor(each).to(row.ids_N.device)
            for each in (*lists, [place_of.get(index, 0) for index in range(len(segments))])
        )
        return cls(prompts_PW.clamp(min=0), prompts_PW >= 0, completions_SC.clamp(min=0), parents_S, places_N)

    def mix(self, mixer: Mixer, hidden_1ND: Tensor) -> Tensor:
        def taken(indices: Tensor) -> Tensor:
            return hidden_1ND[0].index_select(0, indices.flatten()).unflatten(0, indices.shape)

        prompts_PWD, state = mixer(taken(self.prompts_PW), None, self.mask_PW)
        starts = tuple(each.index_select(0, self.parents_S) for each in state)
        completions_SCD, _ = mixer(taken(self.completions_SC), starts, None)
        return torch.cat([prompts_PWD.flatten(0, 1), completions_SCD.flatten(0, 1)]).index_select(0, self.places_N)[
            None
        ]
