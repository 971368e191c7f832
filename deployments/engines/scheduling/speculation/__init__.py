"""Guessing several tokens ahead, without a second model and without tensors."""
