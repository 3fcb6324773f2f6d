"""Finding the rows of a rollout in the dataset, so that their order can be judged."""

import json
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy
import torch

from ..trace.format import Row
from ..trace.values import as_data

MOST_COPIES = 100  # A row with more says nothing about the order.


class DatasetIndex:
    """It reads the dataset once, and keeps 8 bytes for each row."""

    def __init__(self, dataset: Any, columns: list[str]) -> None:
        self.columns = columns
        with generators_kept():  # A dataset's transform may draw from them.
            self.hashes = numpy.fromiter((self.hash_of(dataset[index]) for index in range(len(dataset))), numpy.int64)

    def hash_of(self, row: Row) -> int:
        return hash(json.dumps([as_data(row.get(name)) for name in self.columns], sort_keys=True))

    def places_of(self, row: Row) -> list[int]:
        places = numpy.flatnonzero(self.hashes == self.hash_of(row))
        return places.tolist() if len(places) <= MOST_COPIES else []


@contextmanager
def generators_kept() -> Iterator[None]:
    of_python, of_numpy = random.getstate(), numpy.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(of_python)
        numpy.random.set_state(of_numpy)
