"""Laying ragged trajectories out in rows of a fixed shape, on the host."""
