"""Judging the trace of a real run, and saying why it may not be learning."""
