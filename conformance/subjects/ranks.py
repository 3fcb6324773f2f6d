"""Reporting from a trainer that runs on several ranks."""

import torch.distributed as dist

from ..api.job import TrainedSample


def of_all_ranks(micro_batches: list[list[TrainedSample]]) -> list[TrainedSample]:
    """A step's samples, in the order that one device would take them: each micro-batch has every rank's rows."""
    by_rank = [micro_batches] * (dist.get_world_size() if dist.is_initialized() else 1)
    if len(by_rank) > 1:
        dist.all_gather_object(by_rank, micro_batches)
    return [sample for parts in zip(*by_rank, strict=False) for part in parts for sample in part]
