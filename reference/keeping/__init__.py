"""Keeping a run, for both trainers: its checkpoints, its log, and stopping it whole. None of this changes an update."""

from grpo_runtime.checkpoint.folders import CheckpointError, check_unused, find_checkpoint
from grpo_runtime.checkpoint.manager import CheckpointManager as Keeper
from grpo_runtime.monitor.health import SkippedSteps as Skips
from grpo_runtime.monitor.health import StallDetector as Symptoms
from grpo_runtime.monitor.progress import Progress

__all__ = ["CheckpointError", "Keeper", "Progress", "Skips", "Symptoms", "check_unused", "find_checkpoint"]
