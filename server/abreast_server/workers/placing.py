"""Chooses between this machine and a Ray cluster. Ray is imported only when it is asked for."""

import contextlib
import importlib.util
from collections.abc import AsyncIterator

from abreast_server.settings import Settings
from abreast_server.workers.channel import Channel
from abreast_server.workers.interface import Address, Line, Placement
from abreast_server.workers.messages import AppSource
from abreast_server.workers.pool import StartError
from abreast_server.workers.process import LocalPlacement


@contextlib.asynccontextmanager
async def connected(settings: Settings) -> AsyncIterator[None]:
    """Lines to workers can be made inside this."""
    if settings.ray is None:
        yield
        return
    if importlib.util.find_spec("ray") is None:
        raise StartError('--ray needs the ray extra: run pip install ".[ray]" in a clone of Abreast')
    from abreast_server.cluster.joining import joined

    async with joined(settings.ray, settings):
        yield


@contextlib.asynccontextmanager
async def placing(settings: Settings, app: AppSource | None) -> AsyncIterator[Placement]:
    async with connected(settings):
        if settings.ray is None:
            yield LocalPlacement(settings)
            return
        from abreast_server.cluster.placement import RayPlacement

        with contextlib.closing(RayPlacement(settings, app)) as placement:
            yield placement


def line_to(address: Address) -> Line:
    if isinstance(address, list):
        return Channel(*address)
    from abreast_server.cluster.line import ActorLine

    return ActorLine(address)
