"""Timing for a noisy machine: contenders take turns, and each is judged by its median."""

import statistics
import time


def alternate(contenders, rounds=5):
    """Calls each of `{name: measure}` once a round (A B A B), and returns `{name: median of its figures}`."""
    figures = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            figures[name].append(measure())
    return {name: statistics.median(values) for name, values in figures.items()}


def seconds(run, calls=1):
    """The mean time of `calls` calls of `run()`."""
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls


def median_seconds(contenders, rounds=5, calls=1, warm_up=True):
    """`{name: median seconds a call}` for `{name: run}`, after one untimed call of each."""
    if warm_up:
        for run in contenders.values():
            run()
    return alternate({name: lambda run=run: seconds(run, calls) for name, run in contenders.items()}, rounds)
