import collections
import gc
import itertools
import math
import pty
import sys
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tests.oracle import assert_same, loop
from tests.servers import wait_until

from abreast import Client, submit
from abreast.jobs.inputs import CHUNK_BYTES, source_of
from abreast.jobs.pipeline import CHUNKS_AHEAD, LARGEST_CHUNK
from abreast.jobs.progress import ProgressBar
from abreast.targets.local import LocalPlan
from abreast_engine import Plan

weight = torch.randn(6, 3)


def project(x):
    return (x @ weight).tanh()


def pick(index):
    return weight[index]


@pytest.mark.parametrize("container", [lambda xs: xs, list, iter], ids=["tensor", "list", "iterator"])
def test_a_job_runs_in_process_without_a_url(container):
    xs = torch.randn(200, 6)
    assert_same(submit(project, container(xs)).result(), loop(project, xs))


def test_tuples_are_argument_lists_and_arrays_stay_arrays():
    def scale(x, by):
        return torch.from_numpy(x) * by

    examples = list(zip(np.random.rand(5, 2), range(5), strict=True))
    assert_same(submit(scale, iter(examples)).result(), loop(scale, examples))


@pytest.mark.parametrize(
    ("inputs", "remedy"),
    [
        ("text", r"\[inputs\]"),
        (b"bytes", r"\[inputs\]"),
        ({"x": [1]}, "dict of columns"),
        ((torch.ones(3), torch.ones(3)), r"zip\(X, Y\)"),
        (torch.tensor(1), "no first dim"),
        (SimpleNamespace(columns=["text"], shape=(9, 1)), "a table"),
        (7, "not an iterable"),
    ],
)
def test_ambiguous_inputs_are_refused_with_the_remedy(inputs, remedy):
    with pytest.raises(TypeError, match=remedy):
        submit(project, inputs)


def test_an_error_keeps_its_type_and_says_which_example():
    indices = torch.tensor([0, 5, 6, 1])
    job = submit(pick, indices)
    with pytest.raises(IndexError, match="example 2"):
        job.result()
    assert_same(job.result(return_exceptions=True), loop(pick, indices))


def test_results_stream_in_order_or_as_completed():
    xs = torch.randn(100, 6)
    assert_same(list(submit(project, xs)), loop(project, xs))
    job = submit(project, xs)
    assert_same(dict(sorted(job.as_completed())), dict(enumerate(loop(project, xs))))
    with pytest.raises(RuntimeError, match="consumed"):
        job.result()


def test_an_endless_job_runs_a_bounded_way_ahead_until_cancelled():
    counter = itertools.count()
    job = submit(torch.neg, map(torch.tensor, counter))
    assert [int(x) for x in itertools.islice(job, 50)] == [-n for n in range(50)]
    wait_until(lambda: not job._pipeline._has_room())
    assert job.cancel()
    with pytest.raises(CancelledError):
        next(iter(job))
    assert next(counter) <= (CHUNKS_AHEAD + 3) * LARGEST_CHUNK


def test_an_iterator_that_pauses_holds_nothing_back_and_a_timeout_loses_nothing():
    go_on = threading.Event()

    def slow():
        yield from torch.arange(3)
        go_on.wait()
        yield torch.tensor(3)

    job = submit(torch.neg, slow())
    with pytest.raises(TimeoutError):
        job.result(timeout=0.05)
    results = iter(job)
    assert [next(results) for _ in range(3)] == [0, -1, -2]
    go_on.set()
    assert list(results) == [-3]


def test_an_iterator_may_reuse_its_buffer_or_fail():
    def refill():
        buffer = torch.zeros(1)
        for _ in range(100):
            yield buffer.add_(1)
        raise OSError("disk")

    results = []
    with pytest.raises(OSError, match="disk"):
        results.extend(submit(torch.neg, refill()))
    assert results == [-n for n in range(1, 101)]


Boxed = collections.namedtuple("Boxed", "x")


@pytest.mark.parametrize("box", [Boxed, SimpleNamespace, collections.UserDict, collections.OrderedDict])
def test_a_reused_buffer_is_copied_inside_any_nest(box):
    buffer = torch.zeros(())
    job = submit(
        lambda boxed: -(boxed.x if hasattr(boxed, "x") else boxed["x"]),
        (box(x=buffer.add_(1)) for _ in range(100)),
        tier="loop",
    )
    assert job.result() == [-n for n in range(1, 101)]


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("tag", [(), ("text",)], ids=["by columns", "one by one"])
def test_a_sparse_example_fails_no_dense_one_of_its_shape(tag):
    xs = torch.randn(12, 2, 2)
    forms = itertools.cycle([torch.clone, torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
    examples = [(next(forms)(x), *tag) for x in xs]
    assert_same(submit(lambda x, *_: x.to_dense() * 2, examples).result(), list(2 * xs))


def test_a_dataset_ends_at_its_length():
    class Squares(torch.utils.data.Dataset):
        def __len__(self):
            return 5

        def __getitem__(self, index):
            return torch.tensor(index**2)

    assert submit(torch.neg, Squares()).result(timeout=60) == [0, -1, -4, -9, -16]


def test_zip_gives_every_example_before_its_own_error():
    xs, ys = torch.randn(100, 2), np.arange(99)
    assert_same(
        submit(torch.mul, zip(xs, range(99), strict=False)).result(),
        list(xs[:99] * torch.tensor(ys)[:, None]),
    )
    results = []
    with pytest.raises(ValueError, match="shorter"):
        results.extend(submit(torch.mul, zip(xs, ys.tolist(), strict=True)))
    assert len(results) == 99


@pytest.mark.parametrize(
    "container", [list, iter, lambda xs: (x for x in xs)], ids=["list", "stored", "generator"]
)
def test_a_chunk_stays_small_when_the_examples_grow(container):
    source = source_of(container([b"."] * 100 + [bytes(CHUNK_BYTES)] * 900))
    chunks = list(itertools.takewhile(len, (source.take(LARGEST_CHUNK, CHUNK_BYTES) for _ in range(1001))))
    assert sum(map(len, chunks)) == 1000
    assert max(sum(map(len, chunk)) for chunk in chunks) <= 65 * CHUNK_BYTES


def test_large_results_come_in_small_chunks(monkeypatch):
    sizes, run = [], LocalPlan.run
    monkeypatch.setattr(LocalPlan, "run", lambda *given: sizes.append(len(given[1])) or run(*given))
    job = submit(lambda x: x.expand(CHUNK_BYTES // 8) + 1, torch.arange(40.0))
    assert [result[-1] + 0 for result in job] == list(range(1, 41))
    assert max(sizes) <= 4


def test_a_timeout_holds_while_another_thread_waits_and_the_collector_runs_afterwards():
    go_on = threading.Event()
    job = submit(torch.neg, (torch.tensor(n) for n in range(3) if go_on.wait()))
    with ThreadPoolExecutor() as threads:
        patient = threads.submit(job.result)
        wait_until(lambda: not job._pipeline.bounded)
        try:
            with pytest.raises(TimeoutError):
                job.result(timeout=0.01)
        finally:
            go_on.set()
    assert patient.result() == [0, -1, -2]
    assert gc.isenabled()


def test_a_job_and_a_handle_are_snapshots():
    model, xs = torch.nn.Linear(6, 2).requires_grad_(False), torch.randn(100, 6)
    expected = loop(model, xs)
    with Client() as client:
        handle, job = client.register(model, xs[0]), client.submit(model, xs)
        model.weight.zero_()
        assert_same(client.submit(handle, xs).result(), expected)
    assert_same(job.result(), expected)


def test_a_job_of_known_length_finishes_unread():
    job = submit(torch.neg, torch.arange(CHUNKS_AHEAD * LARGEST_CHUNK))
    wait_until(job.done)
    assert not job.cancel()
    assert torch.equal(torch.stack(job.result()), -torch.arange(CHUNKS_AHEAD * LARGEST_CHUNK))


def halvings(x):
    count = 0
    while x.max() > 1:
        x, count = x / 2, count + 1
    return count, x.max()


@pytest.mark.parametrize(
    ("fn", "second_chunk"),
    [
        (halvings, 116),
        (lambda x: halvings(x + torch.zeros(1 << 17)), 32),
        (lambda x: halvings(x * math.cos(x / 1e4)), 32),
    ],
    ids=["small tensors", "large tensors", "splits to single examples"],
)
def test_a_loop_that_stops_on_its_data_gets_large_chunks_where_they_are_cheap(monkeypatch, fn, second_chunk):
    sizes, run = [], LocalPlan.run
    monkeypatch.setattr(LocalPlan, "run", lambda *given: sizes.append(len(given[1])) or run(*given))
    xs = torch.tensor([100.0, 300, 900, 2700]).repeat(30) + torch.rand(120)
    assert_same(submit(fn, xs, tier="vmap").result(), loop(fn, xs))
    assert sizes[:2] == [4, second_chunk]


def test_a_sweep_gets_large_chunks_though_its_first_examples_stop_at_once(monkeypatch):
    sizes, run = [], LocalPlan.run
    monkeypatch.setattr(LocalPlan, "run", lambda *given: sizes.append(len(given[1])) or run(*given))
    xs = torch.cat([torch.zeros(4), torch.tensor([100.0, 300]).repeat(200)])
    assert_same(submit(halvings, xs).result(), loop(halvings, xs))
    assert sizes == [4, 32, 368]


@pytest.mark.parametrize("container", [torch.clone, torch.Tensor.tolist], ids=["tensor", "lists"])
def test_a_sweep_is_not_cut_by_the_size_of_its_parameters(monkeypatch, container):
    sizes, run = [], Plan.map
    monkeypatch.setattr(Plan, "map", lambda *given, **how: sizes.append(len(given[1])) or run(*given, **how))
    xs = torch.tensor([[1.0], [3]]).repeat(45_000, 3)
    submit(lambda x: halvings(torch.as_tensor(x[0]))[0], container(xs), tier="vmap").result()
    assert max(sizes) == len(xs) - 4


def test_no_inputs_and_progress(capsys):
    assert submit(project, []).result() == []
    submit(project, torch.randn(40, 6), progress=True).result()
    assert "40/40" in capsys.readouterr().err


def test_in_a_notebook_bars_show_unasked_and_never_move_the_cursor(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", SimpleNamespace())
    monkeypatch.setattr("abreast.jobs.progress._QUIET_SECONDS", 0)
    go_on = threading.Event()
    first = submit(torch.neg, (torch.tensor(n) for n in range(7) if go_on.wait()))
    submit(project, torch.randn(40, 6)).result()
    go_on.set()
    first.result()
    shown = capsys.readouterr().err
    assert ("40/40" in shown, "7 examples" in shown, "\x1b" in shown) == (True, True, False)


def test_a_terminal_of_no_size_shows_bars_that_never_move_the_cursor(monkeypatch):
    screen, terminal = pty.openpty()
    with open(screen, "rb", 0) as shown, open(terminal, "w") as stderr:
        monkeypatch.setattr(sys, "stderr", stderr)
        for bar in [ProgressBar(7, True), ProgressBar(8, True)]:
            bar.close()
        print("end", file=stderr, flush=True)
        text = b""
        while b"end" not in text:
            text += shown.read(4096)
    assert (b"0/7" in text, b"0/8" in text, b"\x1b" in text) == (True, True, False)
