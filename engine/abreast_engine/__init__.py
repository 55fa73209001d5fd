"""Batches functions written for one example."""
