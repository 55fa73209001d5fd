"""Serves functions written for one example, in batches."""
