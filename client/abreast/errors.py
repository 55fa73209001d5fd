"""The client's exception tree, and how a failure on the wire becomes an exception."""

import builtins
from collections.abc import Sequence

from abreast.wire.parts import Failure


class AbreastError(Exception):
    """Something that went wrong between you and the server, as opposed to an error of the function."""


class UnreachableError(AbreastError, ConnectionError):
    """No Abreast server answers at the URL."""


class ServerError(AbreastError):
    """The server refused a request or an example. `code` is one of those in the protocol's table."""

    def __init__(self, code: str, message: str, missing: Sequence[str] = ()) -> None:
        super().__init__(code, message)
        self.code, self.message, self.missing = code, message, missing

    def __str__(self) -> str:
        return self.message


class _Quoted(str):
    """KeyError prints the repr of its argument, and the server's text is that repr already."""

    def __repr__(self) -> str:
        return str(self)


def exception_for(failure: Failure) -> Exception:
    """The built-in exception that the failure names, or else a ServerError."""
    kind = getattr(builtins, failure.type or "", None)
    if isinstance(kind, type) and issubclass(kind, Exception):
        for base in kind.__mro__:
            try:
                error: Exception = base(_Quoted(failure.message) if base is KeyError else failure.message)
            except TypeError:  # such as UnicodeDecodeError, which takes more than a message
                continue
            return error
    return ServerError(failure.code, failure.message)
