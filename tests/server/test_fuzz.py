"""Damaged bodies and programs get a refusal or a result, and never harm a worker or a batch-mate."""

import hashlib
import random

import msgspec
import pytest
import torch
from tests.server.fuzzing import damaged
from tests.servers import ROOT, serve

from abreast import ServerError, submit
from abreast.wire import parts as wire
from abreast.wire.arrays import Array, as_tensors
from abreast_engine.programs.paths import Paths
from abreast_server.execution.executor import Executor
from abreast_server.workers.messages import AppModule, AppSource, Assignment, Work

APP = ROOT / "tests/server/apps/exact.py"


@pytest.fixture(scope="module")
def capped():
    with serve(
        "--workers", 1, "--threads", 1, "--program-bytes", 2 << 30, "--reply-bytes", 1 << 20
    ) as server:
        yield server


@pytest.fixture(scope="module")
def executor():
    app = AppSource([AppModule("exact", str(APP))], None, [], [])
    with pytest.MonkeyPatch.context() as patch, torch.random.fork_rng():
        patch.setattr("gc.freeze", lambda: None)
        patch.setattr("sys.argv", [])  # which loading replaces
        return Executor(Assignment(app, 0, "cpu", torch.get_num_threads(), 1000, 1 << 20, 1 << 30))


def replies(executor, codec, bodies):
    work = Work(0, "affine", [codec] * len(bodies), bodies)
    while (outcome := executor.run(work)).progress is not None:
        pass
    return outcome.replies


@pytest.mark.parametrize("codec", ["json", "binary"])
def test_a_damaged_body_harms_no_other(executor, codec):
    rng, x = random.Random(0), torch.arange(6).view(2, 3)
    good = b'{"x": [1, 2, 3]}' if codec == "json" else wire.encode(wire.pack([(x[0],), {"x": [x]}, x[1]]))
    (expected,) = replies(executor, codec, [good])
    statuses = set()
    for _ in range(600):
        body = damaged(good, rng, msgspec.json if codec == "json" else msgspec.msgpack)
        before, reply, after = replies(executor, codec, [good, body, good])
        assert expected == before == after, body
        statuses.add(reply.status)
    assert {200, 400} <= statuses <= {200, 400, 413, 422}


def test_an_empty_array_cannot_stand_for_a_huge_one(executor):
    rows = wire.Rows(1, None, [Array("int64", (1, 1 << 31, 0), memoryview(b""))])
    (failure,) = wire.decode(replies(executor, "binary", [wire.encode([rows])])[0].body)
    assert "empty array" in failure.message


def test_damaged_programs_leave_the_worker_sound(capped):
    weight, rng, xs = torch.randn(4, 4), random.Random(0), torch.randn(3, 4)

    def fn(x):
        return torch.cat([x @ weight, x[1:].flip(0)]).softmax(0).topk(2).values.sum(0, keepdim=True)

    expected = submit(fn, xs, capped.url).result()
    source, body = Paths(fn).route(xs[0])[0].program.to_bytes(), wire.encode(wire.pack((x,) for x in xs))

    def run(program):
        digest = hashlib.sha256(program).hexdigest()
        capped.http.put(f"/v1/blobs/{digest}", content=program).raise_for_status()
        return capped.http.post(f"/v1/programs/{digest}", content=body)

    answers = [run(damaged(source, rng, msgspec.msgpack)) for _ in range(400)]
    assert {200, 422} <= {reply.status_code for reply in answers} <= {200, 409, 413, 422}
    assert not [reply.text for reply in answers if "site-packages" in reply.text or "Traceback" in reply.text]
    assert capped.metric("abreast_worker_restarts_total") == 0
    results = wire.unpack(wire.decode(run(source).content), as_tensors)
    torch.testing.assert_close([result for (result,) in results], expected)


def test_a_programs_memory_and_reply_are_capped(capped):
    def fill(count):
        return torch.ones(3).repeat_interleave(count)

    counts = torch.tensor([[1, 2, 3], [1, 1, 1 << 30], [1, 1, 1 << 20], [3, 2, 1]])
    first, greedy, wordy, last = submit(fill, counts, capped.url).result(return_exceptions=True)
    assert first.tolist() == last.tolist() == [1] * 6
    assert [(type(each), each.code) for each in (greedy, wordy)] == [
        (ServerError, "out_of_memory"),
        (ServerError, "too_large"),
    ]


def test_a_large_weight_is_mapped_and_not_held_by_the_front(capped):
    table = torch.randn(1 << 20, 32)  # 128 MiB
    before = capped.memory()[capped.process.pid]
    results = submit(lambda index: table[index], torch.tensor([5, 1_000_000]), capped.url).result()
    assert torch.equal(torch.stack(results), table[[5, 1_000_000]])
    assert capped.memory()[capped.process.pid] < before + 64
