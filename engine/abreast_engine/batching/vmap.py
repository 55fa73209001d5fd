"""The public `vmap`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from abreast_engine.batching.level import Call, Fallback, Randomness
from abreast_engine.batching.parts import Runner
from abreast_engine.torch_private.nests import spread, tree_flatten, tree_unflatten


def vmap(
    fn: Callable[..., Any],
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: Randomness = "error",
    *,
    chunk_size: int | None = None,
    fallback: Fallback = "loop",
) -> Callable[..., Any]:
    def batched(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = tree_flatten(args)
        dims = [None if d is None else d % x.dim() for x, d in zip(leaves, spread(in_dims, structure))]
        size = next(x.shape[d] for x, d in zip(leaves, dims) if d is not None)
        call = Call(size, randomness, fallback)
        parts = list(
            Runner(call, lambda l: fn(*tree_unflatten(l, structure), **kwargs), leaves, dims).parts(
                chunk_size
            )
        )
        for part in parts:
            if part.error:
                raise part.error
        outs = []
        for i, d in enumerate(spread(out_dims, parts[0].structure)):
            ps = [
                p.leaves[i]
                if p.batched[i]
                else p.leaves[i].expand(size if p.rows is None else len(p.rows), *p.leaves[i].shape)
                for p in parts
            ]
            out = (
                ps[0]
                if len(ps) == 1
                else torch.cat(ps)[torch.from_numpy(np.argsort(np.concatenate([p.rows for p in parts])))]
            )
            outs.append(out.movedim(0, d) if d else out)
        return tree_unflatten(outs, parts[0].structure)

    return batched
