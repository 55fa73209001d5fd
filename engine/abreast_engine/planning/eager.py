"""The "vmap" tier: the function's own Python, run under eager vmap on each block of equal shapes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from abreast_engine.batching.parts import run_in_parts
from abreast_engine.errors import CaptureError
from abreast_engine.planning.blocks import Block
from abreast_engine.programs import nests
from abreast_engine.programs.standins import StandIns
from abreast_engine.torch_private.tensors import version_of


@dataclass(frozen=True, slots=True)
class Results:
    """The stacked leaves of some examples' results."""

    outline: nests.Outline
    block: Block


class _Unbatched:
    """Carries a value out of vmap without its being taken for a nest."""

    def __init__(self, value: Any) -> None:
        self.value = value


def run_under_vmap(
    fn: Callable[..., Any], outline: nests.Outline, block: Block, uses_autograd: bool
) -> tuple[list[Results], list[int]]:
    """The results, and the rows for which the function raised. Raises if the function cannot run this way."""
    kinds = nests.leaf_kinds(outline)
    stand_ins = StandIns(lazy_numbers=True)

    def example(*tensors: Tensor) -> tuple[_Unbatched, list[Tensor]]:
        arguments = nests.rebuild(outline, map(stand_ins.for_leaf, tensors, kinds))
        with stand_ins:
            result = fn(*arguments)
        leaves: list[Any] = []
        if nests.flatten(arguments, [], StandIns.claim) != outline:
            stand_ins.refusals.append(CaptureError("it changes its arguments"))
        return _Unbatched(nests.flatten(result, leaves, StandIns.claim)), list(map(nests.as_tensor, leaves))

    inputs = [tensor.detach().clone() for tensor in block.tensors]
    versions = list(map(version_of, inputs))
    with torch.enable_grad() if uses_autograd else torch.no_grad():
        parts = run_in_parts(example, tuple(inputs))
    for refusal in stand_ins.refusals:
        raise refusal
    if versions != list(map(version_of, inputs)):
        raise CaptureError("it changes its arguments")
    results, failed = [], []
    for part in parts:
        rows = block.rows if part.rows is None else block.rows[part.rows]
        if part.error is not None:
            failed += rows.tolist()
            continue
        pairs = zip(part.leaves[1:], part.batched[1:], strict=True)
        tensors = [(x if batched else x.expand(len(rows), *x.shape)).detach() for x, batched in pairs]
        results.append(Results(part.leaves[0].value, Block(rows, tensors)))
    return results, failed
