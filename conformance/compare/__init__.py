"""Comparing a subject's run with the oracle's."""
