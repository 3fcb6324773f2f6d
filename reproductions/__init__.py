"""Each known fault of another trainer, in that trainer's own API. An assertion states the fault, so it holds today.

python -m reproductions verl [FAULT ...]
"""
