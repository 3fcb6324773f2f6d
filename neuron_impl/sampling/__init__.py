"""Sampling from the policy with a static KV cache."""
