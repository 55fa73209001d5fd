"""Eager vmap: batched tensors, levels, and the plumbing around batch rules."""
