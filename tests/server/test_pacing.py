from collections import Counter

import pytest

from abreast_server.execution.pacing import Pace


def threads_chosen(pace, seconds_an_example):
    chosen = Counter()
    for _ in range(80):
        chosen[threads := pace.threads_for(4096)] += 1
        pace.record(4096, threads, 4096 * seconds_an_example[threads])
    return chosen


def test_threads_are_used_only_while_they_pay():
    pace = Pace(4)
    assert threads_chosen(pace, {1: 4e-6, 4: 1e-6})[4] > 60
    assert threads_chosen(pace, {1: 4e-6, 4: 5e-6})[1] > 60
    assert threads_chosen(pace, {1: 4e-6, 4: 1e-6})[4] > 50


def test_heavy_examples_never_try_one_thread():
    assert threads_chosen(Pace(4), {4: 1e-3}) == {4: 80}


@pytest.mark.parametrize(("left", "size"), [(0, 0), (1, 1), (70, 70), (130, 65), (640, 64)])
def test_slices_leave_no_small_remainder(left, size):
    assert Pace(1).next_slice(left) == size
