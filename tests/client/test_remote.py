import asyncio
import random
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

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


def test_one_tensor_anywhere_in_a_list_makes_every_result_a_tensor(server):
    examples = [np.ones(4)] * 1000 + [torch.ones(4)]
    assert set(map(type, submit("classify", examples, server.url).result())) == {torch.Tensor}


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


def test_a_python_number_stays_one_whatever_else_is_in_the_batch(server):
    for xs in (-1 - torch.rand(40), torch.randn(40)):
        results = submit("floored", xs, server.url).result()
        assert [type(each) for each in results] == [torch.Tensor if x >= 0 else float for x in xs]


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


def test_a_program_loops_on_its_data(server):
    def halve(x):
        rounds = 0
        while x.abs().sum() > 1:
            x, rounds = x / 2, rounds + 1
        return x, rounds

    assert_obeys_the_law(server, halve, torch.randn(300, 3) * torch.rand(300, 1) * 6)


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


def test_calls_made_at_once_travel_together_and_each_gets_its_own(server):
    xs = [torch.randn(3 if n % 41 == 40 else 4) for n in range(300)]
    expected = loop(app.classify, xs)
    mixed = [x.numpy() if n % 2 else x for n, x in enumerate(xs)]
    requests = []

    async def call_all():
        async with AsyncClient(server.url) as client:
            client._client._connection._http.event_hooks["request"] = [requests.append]
            return await asyncio.gather(*(client.call("classify", x) for x in mixed), return_exceptions=True)

    as_given = [y.numpy() if n % 2 and torch.is_tensor(y) else y for n, y in enumerate(expected)]
    assert_same(asyncio.run(call_all()), as_given)
    assert len(requests) < len(xs)
    with Client(server.url) as client, ThreadPoolExecutor(32) as threads:
        calls = [threads.submit(client.call, "classify", x) for x in xs]
        assert_same([call.exception() or call.result() for call in calls], expected)


def test_a_call_that_cannot_be_captured_fails_none_that_travel_with_it(server):
    def mostly_plain(x):
        return x * float(x.sum()) if x[0] > 100 else -x

    xs = torch.randn(100, 2)
    xs[60, 0] = 200

    async def call_all():
        async with AsyncClient(server.url) as client:
            handle = await client.register(mostly_plain, xs[0])
            return await asyncio.gather(*(client.call(handle, x) for x in xs), return_exceptions=True)

    outcomes = asyncio.run(call_all())
    assert type(outcomes.pop(60)) is CaptureError
    assert_same(outcomes, [*-xs[:60], *-xs[61:]])


def test_the_async_client_reports_stop_iteration_and_an_error_of_its_inputs(server):
    async def failing():
        yield "one"
        raise OSError("disk")

    async def use():
        async with AsyncClient(server.url) as client, asyncio.timeout(60):
            with pytest.raises(RuntimeError, match="StopIteration"):
                await client.call("first_length", "")
            with pytest.raises(RuntimeError, match="StopIteration"):
                await (await client.submit("first_length", [""])).result()
            results = aiter(await client.submit("first_length", failing()))
            assert await anext(results) == 3
            with pytest.raises(OSError, match="disk"):
                await anext(results)

    asyncio.run(use())


def test_a_malformed_url_or_key_is_refused_without_showing_the_key():
    with pytest.raises(ValueError, match="is not a URL"):
        Client("http://127.0.0.1:port")
    with pytest.raises(ValueError, match=r"^the API key holds a line break or another control character$"):
        Client("http://127.0.0.1:1", api_key="two\nlines")


def test_calling_by_name_with_numpy_loads_no_torch(server):
    script = (
        "import sys, numpy, abreast\n"
        "assert 'httpx' not in sys.modules\n"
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
    with pytest.raises(ServerError, match=r"no route '/docs/v1/.*check the URL"):
        submit("classify", [1], f"{server.url}/docs").result(timeout=10)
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
