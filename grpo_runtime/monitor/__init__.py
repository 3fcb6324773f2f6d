"""Watching a run: its log, its progress and its health."""
