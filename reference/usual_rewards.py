"""Reward functions that most runs need."""

from grpo_runtime.rewards.builtin import answers_in, exact_match, length_penalty, math_answer, text_of, think_format

__all__ = ["answers_in", "exact_match", "length_penalty", "math_answer", "text_of", "think_format"]
