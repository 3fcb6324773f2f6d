"""Tunix as a subject."""
