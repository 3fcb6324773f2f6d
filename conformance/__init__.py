"""Runs the scenarios on a subject and judges it. An adapter needs only the names here."""

from .api.job import Job, Subject, TrainedSample, Unsupported

__all__ = ["Job", "Subject", "TrainedSample", "Unsupported"]
