"""Runs the scenarios on a subject and judges it. An adapter or a script needs only the names here."""

from .api.job import Job, Subject, TrainedSample, Unsupported
from .api.script import Script
from .recording import record

__all__ = ["Job", "Script", "Subject", "TrainedSample", "Unsupported", "record"]
