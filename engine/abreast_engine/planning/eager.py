"""The "vmap" tier: the function's own Python, run under eager vmap on each block of equal shapes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from abreast_engine.batching.parts import run_in_parts
from abreast_engine.errors import CaptureError
from abreast_engine.planning.blocks import Block, block_of
from abreast_engine.programs import nests
from abreast_engine.programs.capture import Path
from abreast_engine.programs.indices import sparing_the_gpu
from abreast_engine.programs.purity import Trial
from abreast_engine.programs.standins import StandIns
from abreast_engine.torch_private.tensors import version_of

_FEWEST = 8  # examples that are worth running the function again for, rather than calling it on each


@dataclass(frozen=True, slots=True)
class Results:
    """The stacked leaves of some examples' results."""

    outline: nests.Outline
    block: Block
    path: Path | None = None  # that gave them, on the "plan" tier


class _Unbatched:
    """Carries a value out of vmap without its being taken for a nest."""

    def __init__(self, value: Any) -> None:
        self.value = value


def run_under_vmap(
    fn: Callable[..., Any], outline: nests.Outline, block: Block, trial: Trial
) -> tuple[list[Results], list[int]]:
    """The results, and the rows left to be called directly. Raises if the function cannot run this way."""
    kinds = nests.leaf_kinds(outline)
    stand_ins = StandIns(lazy_numbers=True)

    def example(*tensors: Tensor) -> tuple[_Unbatched, list[Tensor]]:
        arguments = nests.rebuild(outline, map(stand_ins.for_leaf, tensors, kinds))
        identity = nests.identity_of(arguments, StandIns.claim)
        with stand_ins:
            result = fn(*arguments)
        leaves: list[Any] = []
        if nests.identity_of(arguments, StandIns.claim) != identity:
            stand_ins.refusals.append(CaptureError("it changes its arguments"))
        return _Unbatched(nests.flatten(result, leaves, StandIns.claim)), list(map(nests.as_tensor, leaves))

    with torch.inference_mode(False), torch.set_grad_enabled(trial.uses_autograd), sparing_the_gpu():
        inputs = [tensor.detach().clone() for tensor in block.tensors]
        versions = list(map(version_of, inputs))
        parts = run_in_parts(example, tuple(inputs), _FEWEST)
    stand_ins.check(trial.uses_numpy)
    if versions != list(map(version_of, inputs)):
        raise CaptureError("it changes its arguments")
    results = [
        Results(part.leaves[0].value, block_of(part, block.rows, first=1))
        for part in parts
        if part.error is None
    ]
    done = np.concatenate([block.rows[:0], *(each.block.rows for each in results)])
    return results, np.setdiff1d(block.rows, done).tolist()
