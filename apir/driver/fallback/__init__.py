"""Eager fallback: a call with a graph break runs as the model's own Python, on sharded tensors."""
