"""The command `python -m conformance.sync`."""
