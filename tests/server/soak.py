"""Mixed requests and disconnects, each reply checked: `python -m tests.server.soak [REQUESTS [FLAGS]]`.

Every request holds a number of its own, so a reply that reaches the wrong caller is a wrong reply.
"""

import asyncio
import gzip
import itertools
import random
import re
import sys
import time
from collections import Counter
from typing import NamedTuple

import msgspec
import numpy as np
import torch
import uvloop
from tests.servers import ROOT, post, serve

from abreast import submit
from abreast.wire import parts as wire
from abreast_engine.programs.paths import Paths

APP = ROOT / "tests/server/apps/exact.py"
CONNECTIONS = 48
MOST_GROWTH_MIB = 20


class Case(NamedTuple):
    request: bytes
    status: int
    expected: object  # the result; for an error, text that its body holds


def doubled(x):
    return 2 * x


def upload(server):
    submit(doubled, torch.ones(2, 3, dtype=torch.int64), server.url).result()
    return Paths(doubled).route(torch.ones(3, dtype=torch.int64))[0].program.digest


def case(kind, n, rng, digest):
    def named(name, *headers, pack=bytes, **arguments):
        return post(f"/v1/functions/{name}", pack(msgspec.json.encode(arguments)), *headers)

    x = list(range(n, n + rng.randint(1, 6)))
    result = [3 * each + 1 for each in x]
    match kind:
        case "json":
            return Case(named("affine", x=x), 200, result)
        case "deadline":
            return Case(named("affine", f"Abreast-Timeout: {rng.randint(1, 20)}e-3", x=x), 200, result)
        case "gzip":
            return Case(named("affine", "Content-Encoding: gzip", pack=gzip.compress, x=x), 200, result)
        case "look up":
            return Case(named("look_up", index=n % 1000, tag=n), 200, (n % 1000) ** 2 + n)
        case "raises":
            return Case(named("look_up", index=n + 1000, tag=0), 422, b"index %d " % (n + 1000))
        case "text":
            return Case(named("negate", text=str(n)), 200, str(-n))
        case "bad text":
            return Case(named("negate", text=f"x{n}"), 422, b"'x%d'" % n)
        case "malformed":
            return Case(post("/v1/functions/affine", b'{"x": [%d' % n), 400, b"bad_request")
    rows = n + np.arange(3 * rng.choice([1, 5, 300])).reshape(-1, 3)
    body = wire.encode([wire.pack_stacked((rows,), len(rows))])
    if kind == "bulk":
        return Case(post("/v1/batches/affine", body), 200, 3 * rows + 1)
    return Case(post(f"/v1/programs/{digest}", body), 200, 2 * rows)


KINDS = {"json": 50, "look up": 15, "text": 15, "deadline": 5, "gzip": 3, "bulk": 3, "program": 3}
KINDS |= {"bad text": 2, "malformed": 2, "raises": 0.5}
MANNERS = {"whole": 85, "in two": 8, "pipelined": 4, "leaves": 2, "leaves early": 1}


async def check(reader, kind, expected):
    head = await reader.readuntil(b"\r\n\r\n")
    body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
    status = int(head[9:12])
    if kind == "deadline" and status == 504:
        return
    assert status == expected.status, (expected, body)
    if status != 200:
        assert expected.expected in body, (expected, body)
    elif isinstance(expected.expected, np.ndarray):
        rows = np.concatenate([each.columns[0].numpy() for each in wire.decode(body)])
        assert np.array_equal(rows, expected.expected), (expected, body)
    else:
        assert msgspec.json.decode(body) == {"result": expected.expected}, (expected, body)


async def caller(server, digest, numbers, tally):
    rng, writer = random.Random(next(numbers, 0)), None
    for n in numbers:
        if writer is None:
            reader, writer = await asyncio.open_connection(*server.address)
        (manner,) = rng.choices(list(MANNERS), MANNERS.values())
        kinds = rng.choices(list(KINDS), KINDS.values(), k=3 if manner == "pipelined" else 1)
        cases = [case(kind, 4 * n + place, rng, digest) for place, kind in enumerate(kinds)]
        data = b"".join(each.request for each in cases)
        cut = rng.randrange(1, len(data)) if manner in ("in two", "leaves early") else len(data)
        writer.write(data[:cut])
        tally.update([manner, *kinds])
        if manner.startswith("leaves"):
            await asyncio.sleep(rng.random() / 1000)
            writer.transport.abort()
            writer = None
            continue
        if manner == "in two":
            await asyncio.sleep(0.001)
            writer.write(data[cut:])
        for kind, each in zip(kinds, cases, strict=True):
            await asyncio.wait_for(check(reader, kind, each), 90)
    if writer:
        writer.close()


def soak(server, requests, stages):
    """Returns how many requests were of each kind, and the server's memory in MiB after each stage."""
    digest, tally, memory, numbers = upload(server), Counter(), [], itertools.count(1)

    async def stage():
        own = itertools.islice(numbers, requests // stages + CONNECTIONS)
        await asyncio.gather(*(caller(server, digest, own, tally) for _ in range(CONNECTIONS)))

    for _ in range(stages):
        uvloop.run(stage())
        memory.append(server.private_memory())
    return tally, memory


if __name__ == "__main__":
    with serve(APP, *sys.argv[2:]) as running:
        began = time.monotonic()
        counts, sizes = soak(running, int(sys.argv[1]) if sys.argv[1:] else 1_000_000, stages=10)
        assert running.metric("abreast_worker_restarts_total") == 0
    print(f"Every reply was right, in {time.monotonic() - began:.0f} s: {dict(counts)}")
    print("MiB after each tenth:", *(f"{size:.0f}" for size in sizes))
    assert sizes[-1] - sizes[2] < MOST_GROWTH_MIB, "memory has grown"
