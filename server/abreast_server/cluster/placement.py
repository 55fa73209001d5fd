"""Reserves a place on the cluster for each worker, and starts its actor there."""

import asyncio
import contextlib
import logging
import uuid
from importlib.metadata import version
from typing import Any

import msgspec
import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from abreast_server.cluster.actor import AbreastWorker
from abreast_server.cluster.joining import NAMESPACE
from abreast_server.cluster.line import ActorLine
from abreast_server.cluster.packing import pack
from abreast_server.cluster.sizing import shares_of
from abreast_server.settings import Settings
from abreast_server.workers.assigning import assignment_for
from abreast_server.workers.interface import WorkerLost
from abreast_server.workers.messages import AppSource, Assignment, Hello
from abreast_server.workers.pool import CutOff

log = logging.getLogger("abreast")

_PATIENCE_SECONDS = 10
_STOP_SECONDS = 2
_Actor: Any = ray.remote(AbreastWorker)


class RayPlacement:
    """As on one host, a served and a submitted worker of the same index share their cores and their GPU.

    So the reservation is a placement group, which Ray moves to another node if its own is lost.
    """

    def __init__(self, settings: Settings, app: AppSource | None) -> None:
        self._settings = settings
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self._shares = shares_of(nodes, ray.available_resources(), settings)
        self._groups: dict[int, PlacementGroup] = {}
        secrets = filter(None, (settings.api_key_file, settings.ssl_keyfile, settings.ssl_certfile))
        # Packed once, so that a replacement runs the same code whatever has become of the files.
        self._package = ray.put(msgspec.msgpack.encode(pack(app, list(secrets)))) if app else None

    def count(self, hello: Hello | None) -> int:
        return self._shares.workers

    def worker(self, app: AppSource | None, index: int) -> "RayWorker":
        _, cores, gpu, memory = self._shares
        if index not in self._groups:
            needs = {name: amount for name, amount in (("CPU", cores), ("GPU", gpu)) if amount}
            self._groups[index] = placement_group([needs])
        if app:
            app = msgspec.structs.replace(app, argv=app.argv[:1])  # the rest may hold a key
        assignment = assignment_for(self._settings, app, index, cores or 1, memory)
        assignment.device = assignment.device if gpu else "cpu"
        name = uuid.uuid4().hex
        actor = _Actor.options(
            name=name,
            namespace=NAMESPACE,
            num_cpus=0,
            num_gpus=gpu / 2,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._groups[index], 0),
        ).remote(self._settings.cache_bytes)
        return RayWorker(name, actor, self._groups[index], assignment, self._package if app else None)

    def close(self) -> None:
        for group in self._groups.values():
            remove_placement_group(group)


class RayWorker:
    def __init__(
        self, name: str, actor: Any, group: PlacementGroup, assignment: Assignment, package: Any
    ) -> None:
        self.address, self.line = name, ActorLine(name, actor)
        self._actor, self._group, self._assignment, self._package = actor, group, assignment, package

    async def start(self) -> Hello:
        waiting = asyncio.get_running_loop().call_later(_PATIENCE_SECONDS, self._report_wait)
        try:
            try:
                await self.line.call("ping", watched=False)
            finally:
                waiting.cancel()
            assignment = msgspec.msgpack.encode(self._assignment)
            hello = await self.line.call(
                "start", version("abreast"), assignment, self._package, watched=False
            )
        except WorkerLost:
            raise CutOff(f"Ray cannot run a worker's actor: {self.line.last_error}") from None
        if hello is None:
            raise WorkerLost
        return msgspec.msgpack.decode(hello, type=Hello)

    async def ended(self) -> str:
        try:
            return str(await self.line.call("ended", watched=False))
        except WorkerLost:
            return "its actor or its node was lost"

    async def stop(self) -> None:
        try:
            if not self.line.cut_off:  # it deletes its files
                with contextlib.suppress(WorkerLost, TimeoutError):
                    await asyncio.wait_for(self.line.call("stop", watched=False), _STOP_SECONDS)
        finally:
            ray.kill(self._actor)

    def _report_wait(self) -> None:
        needs = self._group.bundle_specs[0]
        log.warning("worker %d is waiting for a Ray node with room for %s", self._assignment.index, needs)
