"""Batch rules, one file per family of ops. Importing this package fills the registry."""

from abreast_engine.rules import (  # noqa: F401
    allowed,
    along,
    attention,
    convolution,
    copies,
    decomposed,
    embedding,
    histograms,
    images,
    indexing,
    linalg,
    losses,
    matmul,
    normalization,
    pointwise,
    positions,
    recurrent,
    searching,
    views,
)
