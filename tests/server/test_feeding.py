"""Who is blamed for a lost worker, with stand-ins that die at a chosen moment."""

import asyncio

import msgspec
import pytest

from abreast_server.metrics import Metrics
from abreast_server.replies import Reply
from abreast_server.scheduler import Ticket
from abreast_server.settings import Settings
from abreast_server.workers.feeding import Feeder
from abreast_server.workers.interface import WorkerLost
from abreast_server.workers.messages import Outcome


class Line:
    cut_off = False

    def __init__(self, fate):
        self._fate = fate

    async def run(self, work):
        if self._fate == "dead already" or (work.bodies and self._fate == "dies"):
            raise WorkerLost
        return Outcome([Reply(b"{}")] * len(work.bodies))


async def answer_after(fates):
    """One request meets each of these workers in turn, and then a sound one."""
    feeder, caller = Feeder("served", Settings(), Metrics(), None), asyncio.Future()
    feeder.add("f", Ticket("json", b"", caller))
    for fate in fates:
        await feeder.feed(Line(fate))
    feeding = asyncio.create_task(feeder.feed(Line("lives")))
    reply = await caller
    feeding.cancel()
    return "ok" if reply.status == 200 else msgspec.json.decode(reply.body)["error"]["code"]


@pytest.mark.parametrize(
    ("fates", "answer"),
    [
        (["dies"], "ok"),
        (["dies", "dies"], "worker_died"),
        (["dies", "dead already", "dead already"], "ok"),
        (["dies", "dead already", "dies"], "worker_died"),
    ],
)
def test_a_request_is_not_blamed_for_a_worker_that_was_dead_before_it_came(fates, answer):
    assert asyncio.run(answer_after(fates)) == answer
