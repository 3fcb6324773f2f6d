"""Keeping a run, for both trainers: its checkpoints, its log, and stopping it whole. None of this changes an update."""

from .checkpoints import CheckpointError, check_unused, find_checkpoint
from .keeper import Keeper
from .progress import Progress
from .symptoms import Skips, Symptoms

__all__ = ["CheckpointError", "Keeper", "Progress", "Skips", "Symptoms", "check_unused", "find_checkpoint"]
