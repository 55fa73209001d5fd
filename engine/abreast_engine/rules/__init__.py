"""Batch rules, one file per family of ops. Importing this package fills the registry."""

from abreast_engine.rules import (  # noqa: F401
    along,
    attention,
    convolution,
    copies,
    decomposed,
    embedding,
    images,
    indexing,
    matmul,
    normalization,
    pointwise,
    views,
)
