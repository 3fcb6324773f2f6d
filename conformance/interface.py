"""A released import path."""

from .api.job import Job, Subject, TrainedSample, Unsupported

__all__ = ["Job", "Subject", "TrainedSample", "Unsupported"]
