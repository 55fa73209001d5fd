"""Runs parts of a batch side by side, each on its own share of the cores.

A batch of many lengths has many small ops, and Python between them, during which all cores but one are idle.
"""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import torch

from abreast_engine.torch_private.tracing import replaying

Result = TypeVar("Result")

_MOST_LANES = 4  # more would queue for the interpreter's lock
_LARGEST_REUSED = 31 << 20


def lane_count() -> int:
    threads = torch.get_num_threads()
    return next(count for count in range(_MOST_LANES, 0, -1) if threads % count == 0)


def side_by_side(run: Callable[[list[int]], list[Result]], costs: Sequence[float]) -> list[Result]:
    """Calls `run` in each lane, with indices into `costs` that add up to about as much as the others'."""
    count = lane_count()
    lanes: list[list[int]] = [[] for _ in range(count)]
    loads = [0.0] * count
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        lightest = loads.index(min(loads))
        lanes[lightest].append(index)
        loads[lightest] += costs[index]

    def run_lane(indices: list[int]) -> list[Result]:
        with replaying():
            return run(indices)

    pool = _pool(count, torch.get_num_threads())
    futures = [pool.submit(run_lane, indices) for indices in lanes if indices]
    wait(futures)  # for all, even if one has failed
    return [result for future in futures for result in future.result()]


@functools.lru_cache(maxsize=2)
def _pool(count: int, threads: int) -> ThreadPoolExecutor:
    bytes(_LARGEST_REUSED)  # once it has freed this, glibc keeps a lane's buffers from one layer to the next
    pool, together = ThreadPoolExecutor(count, "abreast-lane"), threading.Barrier(count)

    def take_share(_: int) -> None:
        torch.get_num_threads()  # a thread's first use of torch would reset its share
        torch.set_num_threads(threads // count)
        together.wait()

    list(pool.map(take_share, range(count)))
    torch.set_num_threads(threads)  # the number last set is also what any new thread starts with
    return pool


os.register_at_fork(after_in_child=_pool.cache_clear)
