"""Measuring padding from outside, by the ids that the model's embedding layer is given in passes with a gradient.

A compiled graph runs without its Python. So off XLA the count is a part of the graph, and on XLA the ids are picked
from the inputs of each replay. Nothing is read from the device until the run is over.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, pairwise
from typing import Any

import torch
from torch import Tensor

from ..fixtures.observation import Sequences
from ..private.xla import buffer_handles, graph_inputs, replays_watched


class IdsCountedOnTheDevice:
    def __init__(self, vocabulary: int, device: str) -> None:
        self.counts_V = torch.zeros(vocabulary).to(device)
        self.totals = [torch.zeros(vocabulary)]  # After each step

    def watching(self) -> AbstractContextManager[None]:
        return nullcontext()

    def add(self, ids: Tensor) -> None:
        if ids.device == self.counts_V.device:
            self.counts_V.add_((ids.reshape(-1, 1) == torch.arange(len(self.counts_V), device=ids.device)).sum(0))

    def end_step(self) -> None:
        self.totals.append(self.counts_V.clone())

    def by_step(self) -> list[Counter[int]]:
        totals = (each.cpu().long() for each in self.totals)
        return [Counter(dict(enumerate((after - before).tolist()))) for before, after in pairwise(totals)]


class IdsKeptOnXla:
    def __init__(self) -> None:
        self.kept: list[list[Tensor]] = [[]]  # In each step
        self.traced: list[Tensor] = []  # Those that Python has given since a graph was last made for replay
        self.places: dict[bytes, list[int]] = {}  # Of the ids among the inputs of each such graph

    def watching(self) -> AbstractContextManager[None]:
        return replays_watched(self.on_trace, self.on_replay)

    def add(self, ids: Tensor) -> None:
        if torch.compiler.is_dynamo_compiling() or ids.device.type != "xla":  # It would break Dynamo's graph.
            return
        sources = graph_inputs([ids])  # A view that stayed alive would be computed at the next sync.
        self.traced.append(sources[0] if [each.numel() for each in sources] == [ids.numel()] else ids)

    def on_trace(self, graph: bytes, outputs: list[Tensor]) -> None:
        if self.traced:
            sources = graph_inputs(self.traced)
            handles, given = buffer_handles(graph_inputs(outputs)), buffer_handles(sources)
            is_as_given = [each.numel() for each in sources] == [each.numel() for each in self.traced]
            self.places[graph] = [handles.index(each) for each in given if each in handles and is_as_given]
            self.traced = []

    def on_replay(self, graph: bytes, inputs: list[Tensor]) -> None:
        self.kept[-1] += [inputs[place] for place in self.places.get(graph, ())]

    def end_step(self) -> None:
        self.kept[-1:], self.traced = [self.kept[-1] + self.traced, []], []

    def by_step(self) -> list[Counter[int]]:
        return [Counter(chain.from_iterable(ids.cpu().flatten().tolist() for ids in each)) for each in self.kept[:-1]]


def watch_embedding(model: Any, ids: IdsCountedOnTheDevice | IdsKeptOnXla) -> None:
    def hook(module: Any, inputs: tuple[Tensor, ...]) -> None:
        if torch.is_grad_enabled():
            ids.add(inputs[0])

    model.get_input_embeddings().register_forward_pre_hook(hook)


def padding_by_step(embedded: Iterable[Counter[int]], rewarded: Iterable[Sequence[Sequences]]) -> list[float | None]:
    """Padding is what the model was given beyond the step's prompts and completions: of any one id, or in all."""
    shares, real = list[float | None](), Counter[int]()
    for given, sequences in zip(embedded, rewarded, strict=False):
        # A step that rewards nothing reuses the last rollout.
        real = Counter(token for sequence in sequences for token in chain(*sequence)) or real
        padding = max(0, given.total() - real.total(), *(given - real).values())
        shares.append(padding / given.total() if given.total() else None)
    return shares
