"""Scenarios that are generated from a description of the space: `axes` has it, and a case is a point in it."""
