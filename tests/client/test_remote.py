import asyncio
import random
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
from tests.oracle import assert_same, loop
from tests.server.apps import everyday as app
from tests.servers import serve

from abreast import AsyncClient, Client, ServerError, UnreachableError, submit
from abreast_engine.errors import CaptureError


def assert_obeys_the_law(server, fn, examples, name=None):
    assert_same(submit(name or fn, examples, server.url).result(return_exceptions=True), loop(fn, examples))


def test_by_name_results_are_tensors_if_the_inputs_held_one(server):
    xs = torch.randn(5000, 4)  # more than the server takes in one request
    assert_same(torch.stack(submit("classify", xs, server.url).result()), app.classify(xs))
    expected = [each.numpy() for each in loop(app.classify, xs[:9])]
    assert_same(submit("classify", xs[:9].double().numpy(), server.url).result(), expected)
    assert_same(submit("classify", xs[:9].tolist(), server.url).result(), expected)


def test_by_name_each_example_gets_its_own_result_or_error(server):
    xs = [torch.randn(3 if n % 41 == 40 else 4) for n in range(100)]
    assert_obeys_the_law(server, app.classify, xs, "classify")
    lookups = [(torch.randint(140, (n % 4,), dtype=torch.int32), n / 2) for n in range(40)]
    assert_obeys_the_law(server, app.look_up, lookups, "look_up")
    pairs = [{"a": torch.randn(2), "b": [torch.randn(2, 3)]} for _ in range(40)]
    assert_obeys_the_law(server, app.nested, pairs, "nested")
    texts = ["one", "", "three words here"]
    expected = loop(lambda text: app.embed(app.letters(text)).numpy(), texts)
    assert_same(submit("embed", texts, server.url).result(return_exceptions=True), expected)


def test_an_example_that_cannot_be_sent_or_accepted_fails_alone(server):
    examples = [np.ones(2), object(), np.ones((2, 2)), np.ones(1 << 19), np.ones(3)]
    outcomes = submit("logarithm", examples, server.url).result(return_exceptions=True)
    assert list(map(type, outcomes)) == [np.ndarray, TypeError, ValueError, ServerError, np.ndarray]
    with Client(server.url) as client, pytest.raises(ValueError, match="out of that range"):
        client.call("look_up", (torch.tensor([1 << 40]), 1.0))


def test_modules_lambdas_and_closures_run_as_programs(server):
    model, bias = torch.nn.Linear(5, 2).requires_grad_(False), torch.randn(2)
    before = server.metric("abreast_batch_size_sum", function="(submitted)")
    assert_obeys_the_law(server, model, torch.randn(100, 5))
    examples = [(torch.randn(2 + n % 3, 5), n / 3) for n in range(30)]
    assert_obeys_the_law(server, lambda x, k: {"y": model(x) * k + bias, "tag": "same"}, examples)
    assert server.metric("abreast_batch_size_sum", function="(submitted)") - before >= 130


def test_a_program_takes_arrays_text_and_an_example_that_cannot_travel(server):
    def shift(x, how="up"):
        return torch.from_numpy(x) + (1 if how == "up" else -1)

    assert_obeys_the_law(server, shift, np.random.rand(40, 3))
    assert_obeys_the_law(server, shift, [(np.random.rand(n), ["up", "down"][n % 2]) for n in range(2, 9)])
    first, error = submit(torch.neg, [torch.ones(2), object()], server.url).result(return_exceptions=True)
    assert (first.tolist(), type(error)) == ([-1, -1], TypeError)


def test_a_program_selects_by_a_mask(server):
    assert_obeys_the_law(server, lambda x: (x[x > 0], x[x < 0].sum()), torch.randn(100, 5))


def test_a_program_follows_branches_and_keeps_errors_apart(server):
    table = torch.randn(5, 2)

    def route(index, x):
        return table[index] * x.sum() if x.sum() > 0 else (table[index], x)

    assert_obeys_the_law(server, route, [(torch.tensor(n % 6), torch.randn(3)) for n in range(80)])


def test_a_programs_writes_reach_its_arguments(server):
    xs = torch.randn(40, 2)
    originals = xs.clone()
    assert_same(submit(lambda x: x.mul_(2) + 1, xs, server.url).result(), list(2 * originals + 1))
    assert_same(xs, 2 * originals)


def test_a_function_that_cannot_be_captured_fails_the_job(server):
    with pytest.raises(CaptureError, match=r"test_remote\.py"):
        submit(lambda x: x * random.random(), torch.ones(3), server.url).result()


def test_handles_and_the_async_client(server, monkeypatch):
    monkeypatch.setenv("ABREAST_URL", server.url)
    xs = torch.randn(50, 4)
    expected = loop(app.classify, xs)

    async def arriving():
        for x in xs:
            yield x

    async def use():
        async with AsyncClient() as client:
            assert_same(await asyncio.gather(*(client.call("classify", x) for x in xs)), expected)
            handle = await client.register(app.classify, xs[0])
            assert_same(await (await client.submit(handle, xs)).result(), expected)
            assert_same([result async for result in await client.submit("classify", xs)], expected)
            assert_same(await (await client.submit("classify", arriving())).result(), expected)

    asyncio.run(use())


def test_calling_by_name_with_numpy_loads_no_torch(server):
    script = (
        "import sys, numpy, abreast\n"
        f"assert abreast.submit('classify', numpy.ones((2, 4)), {server.url!r}).result()[1].shape == (3,)\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


def test_a_wrong_url_or_name_fails_at_once(server):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(UnreachableError, match="cannot reach"):
            submit("classify", [1], f"http://127.0.0.1:{closed.getsockname()[1]}").result(timeout=10)
    with pytest.raises(ServerError, match="no function is named 'absent'"):
        submit("absent", [1], server.url).result(timeout=10)
    with pytest.raises(ValueError, match="ABREAST_URL"):
        submit("classify", [1])


def test_a_job_outlives_its_server():
    xs = torch.randn(100, 4)
    with serve() as first, Client(first.url) as client:
        handle = client.register(app.classify, xs[0])
        first.process.kill()
        first.process.wait()
        job = client.submit(handle, xs)
        with serve(port=first.url.rpartition(":")[2]):
            assert_same(job.result(timeout=90), loop(app.classify, xs))
