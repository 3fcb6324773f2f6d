"""Unsloth as a subject."""
