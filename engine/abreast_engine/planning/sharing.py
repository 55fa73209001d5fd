"""Compiled programs, shared within the process by digest."""

import threading
from collections import OrderedDict
from collections.abc import Hashable

import torch

from abreast_engine.planning.runner import Runner
from abreast_engine.programs.capture import Path
from abreast_engine.torch_private.tensors import version_of

# These bound what is kept for functions that nothing uses any more; a plan holds its own runners.
MAX_RUNNERS = 32
MAX_WEIGHT_BYTES = 2**30

_runners: OrderedDict[Hashable, tuple[Runner, list[tuple[torch.Tensor, int | None]]]] = OrderedDict()
_lock = threading.Lock()


def runner_for(path: Path, device: torch.device) -> Runner:
    key = path.program.digest, path.program.lines, device
    with _lock:
        runner, weights = _runners.pop(key, (None, []))
        # A function that proved impure may have written to the weights that an earlier runner holds.
        if runner is None or any(version_of(weight) != version for weight, version in weights):
            runner = Runner(path.program, path.weights, device)
            weights = [(weight, version_of(weight)) for weight in path.weights.values()]
        _runners[key] = runner, weights
        while len(_runners) > MAX_RUNNERS or _weight_bytes() > MAX_WEIGHT_BYTES:
            _runners.popitem(last=False)
        return runner


def _weight_bytes() -> int:
    return sum(weight.nbytes for _, weights in _runners.values() for weight, _ in weights)
