"""Runs long runs of alike examples stacked, and all the others together in one list."""

from collections.abc import Callable
from typing import Any

from abreast.wire import parts as wire
from abreast.wire.arrays import as_tensors, collector_paused
from abreast.wire.parts import Failure, Part, Rows
from abreast_server.execution.failures import failure_of

# A shorter run does better in the list, packed with its neighbours, than in a call of its own.
LONG_RUN = 32


def run_parts(
    parts: list[Part],
    run_stacked: Callable[[Rows], list[Part] | None],
    run_each: Callable[[list[Any]], list[Any]],
) -> list[Part]:
    """`run_stacked` may decline or raise, and then `run_each` gives each example its result or exception."""
    runs = [part for part in parts if isinstance(part, Rows)]
    stacked = [
        _attempt(run_stacked, rows) if len(runs) == 1 or rows.count >= LONG_RUN else None for rows in runs
    ]
    loose = [_examples(rows) for rows, outcomes in zip(runs, stacked, strict=True) if outcomes is None]
    examples = [example for run in loose for example in run]
    results = map_good(lambda good: _contained(run_each, good), examples) if examples else []
    packed = wire.pack(failure_of(each) if isinstance(each, Exception) else each for each in results)
    pieces = iter(wire.cut(packed, map(len, loose)))
    by_run = (outcomes or next(pieces) for outcomes in stacked)
    return [each for part in parts for each in ([part] if isinstance(part, Failure) else next(by_run))]


def map_good(step: Callable[[list[Any]], list[Any]], values: list[Any]) -> list[Any]:
    """Applies the step to the values that are not exceptions, and leaves the others in their places."""
    results = iter(step([value for value in values if not isinstance(value, Exception)]))
    return [value if isinstance(value, Exception) else next(results) for value in values]


def _attempt(run_stacked: Callable[[Rows], list[Part] | None], rows: Rows) -> list[Part] | None:
    try:
        return run_stacked(rows)
    except Exception:
        return None


def _contained(run_each: Callable[[list[Any]], list[Any]], examples: list[Any]) -> list[Any]:
    """If the list fails as a whole, as when it does not fit in memory, each example runs alone."""
    try:
        return run_each(examples)
    except Exception as error:
        if len(examples) == 1:
            return [error]
    return [outcome for example in examples for outcome in _contained(run_each, [example])]


def _examples(rows: Rows) -> list[Any]:
    try:
        with collector_paused():
            return list(rows.values(as_tensors))
    except Exception as error:  # a shape that torch cannot hold
        return [error] * rows.count
