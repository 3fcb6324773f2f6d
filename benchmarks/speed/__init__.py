"""A step of TRL, of the reference and of each back end, on the same work."""
