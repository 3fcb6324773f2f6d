"""Calling reward functions and reward models, and some ready-made rewards."""
