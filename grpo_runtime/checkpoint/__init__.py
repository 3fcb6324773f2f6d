"""Checkpoints: their format, their folders, and when one is written."""
