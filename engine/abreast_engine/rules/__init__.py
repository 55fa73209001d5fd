"""Batch rules, one file per family of ops. Importing this package fills the registry."""
