"""Which examples each rollout takes. It follows from the rollout's number, so a run can resume anywhere."""

from itertools import islice
from typing import Any

import torch

from grpo_runtime.data import stream_batches

from ..types import Example


class DatasetOrder:
    """The order is TRL's: one generator, seeded once, shuffles each epoch in turn."""

    def __init__(self, dataset: Any, size: int, shuffle: bool, seed: int) -> None:
        self.dataset, self.size, self.shuffle, self.seed = dataset, size, shuffle, seed
        self.per_epoch = len(dataset) // size
        self.generator = torch.Generator().manual_seed(seed)
        self.epoch, self.order = -1, torch.arange(len(dataset))

    def examples(self, rollout: int) -> list[Example]:
        epoch, batch = divmod(rollout, self.per_epoch)
        if self.shuffle:
            self.shuffle_for(epoch)
        return [self.dataset[index] for index in self.order[batch * self.size : (batch + 1) * self.size].tolist()]

    def shuffle_for(self, epoch: int) -> None:
        if epoch < self.epoch:  # After a checkpoint is loaded, or a step is taken back
            self.epoch, self.generator = -1, torch.Generator().manual_seed(self.seed)
        while self.epoch < epoch:
            self.epoch, self.order = self.epoch + 1, torch.randperm(len(self.dataset), generator=self.generator)


class StreamOrder:
    """To go back, or on after an error, a stream is read again from its start."""

    def __init__(self, dataset: Any, size: int, shuffle: bool, seed: int) -> None:
        self.size = size
        self.open = lambda: stream_batches(dataset, size, shuffle, seed)
        self.batches, self.following = self.open(), 0
        self.latest: list[Example] = []  # Asked for twice, if a rollout is sampled ahead

    def examples(self, rollout: int) -> list[Example]:
        if rollout == self.following - 1:
            return self.latest
        if rollout != self.following:
            self.batches = islice(self.open(), rollout, None)
        self.following = -1
        self.latest = next(self.batches)
        self.following = rollout + 1
        return self.latest
