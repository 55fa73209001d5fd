"""`Service`: where an app declares its functions."""

import contextlib
import functools
import re
import sys
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeVar, get_args

from abreast_server.workers.messages import AppModule, AppSource

if TYPE_CHECKING:
    from abreast_server.http.app import HttpApp

F = TypeVar("F", bound=Callable[..., Any])
Tier = Literal["auto", "plan", "vmap", "loop"]

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}")


@dataclass(frozen=True)
class Declaration:
    fn: Callable[..., Any]
    example: Any
    preprocess: Callable[..., Any] | None
    postprocess: Callable[..., Any] | None
    tier: Tier


class Service:
    """Run it with `abreast serve FILE`, or mount `app` in a FastAPI app that uses `lifespan`."""

    def __init__(self) -> None:
        self.declarations: dict[str, Declaration] = {}
        # Workers rebuild the service by importing every module that has had a hand in it.
        self._modules = [sys._getframe(1).f_globals]

    def function(
        self,
        *,
        example: Any,
        name: str | None = None,
        preprocess: Callable[..., Any] | None = None,
        postprocess: Callable[..., Any] | None = None,
        tier: Tier = "auto",
    ) -> Callable[[F], F]:
        """Serves a function of one example, and returns it unchanged.

        `example` fixes the structure, dtypes and ranks of what callers send, never sizes; several
        parameters take a tuple. With `preprocess`, it is that function's input.
        """
        if tier not in get_args(Tier):
            raise ValueError(f"tier must be one of {get_args(Tier)}, but it is {tier!r}")
        module = sys._getframe(1).f_globals

        def declare(fn: F) -> F:
            served = name or getattr(fn, "__name__", "")
            if not _NAME.fullmatch(served):
                raise ValueError(f"cannot serve {served!r}: pass name=, of letters, digits, _, - and .")
            if served in self.declarations:
                raise ValueError(f"two functions are named {served!r}: pass name= to one")
            self.declarations[served] = Declaration(fn, example, preprocess, postprocess, tier)
            if not any(module is known for known in self._modules):
                self._modules.append(module)
            return fn

        return declare

    @functools.cached_property
    def app(self) -> "HttpApp":
        """The ASGI app. Its settings come from ABREAST_* variables."""
        # Imported here, since workers load this module and have no use for HTTP.
        from abreast_server.front import Front
        from abreast_server.http.app import HttpApp
        from abreast_server.settings import Settings

        return HttpApp(Front(Settings()))

    @contextlib.asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """Starts the workers, waits until they are ready, and stops them at the end."""
        async with self.app.front.running(self._source()):
            await self.app.front.started()
            yield

    def _source(self) -> AppSource:
        variables = [name for name, value in self._modules[0].items() if value is self]
        if not variables or not all("__file__" in module for module in self._modules):
            raise RuntimeError("workers import the service: make it a top-level variable of a Python file")
        modules = [
            AppModule(getattr(module["__spec__"], "name", module["__name__"]), module["__file__"])
            for module in self._modules
        ]
        return AppSource(modules, variables[0], list(map(str, sys.path)), sys.argv)
