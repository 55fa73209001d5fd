"""Turns an exception into what its caller may see. The log gets the rest."""

import builtins
import functools
import os
import re
import traceback

import torch

from abreast.wire.parts import Failure
from abreast_engine.errors import GuardMiss
from abreast_server.execution.fields import BadInput

_Stack = tuple[tuple[str, int, str, None], ...]

_LONGEST_MESSAGE = 2000
_TOP_FOLDERS = "|".join(map(re.escape, os.listdir("/")))
_PATH = re.compile(rf"(?<![\w/.])/(?:{_TOP_FOLDERS})/[^\s'\"]*")
_INTERNALS = re.compile(
    r"(?s)\s*(?:Traceback \(most recent call last\)|Exception raised from ).*| at 0x\w+(?=>)"
)
_TRACES_A_BATCH = 3
_traces: dict[tuple[type, _Stack], str] = {}


def public_text(error: BaseException) -> str:
    text = str(error)[:_LONGEST_MESSAGE].encode(errors="replace").decode()
    return _PATH.sub("<path>", _INTERNALS.sub("", text)) or type(error).__name__


def failure_of(error: Exception) -> Failure:
    if isinstance(error, GuardMiss):
        return Failure("guard_miss", "the example takes another path through the function")
    if isinstance(error, BadInput):
        return Failure("bad_input", public_text(error), "ValueError")
    _keep_trace(error)
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
        return Failure("out_of_memory", "the example ran out of memory")
    built_in = next(kind for kind in type(error).__mro__ if getattr(builtins, kind.__name__, None) is kind)
    return Failure("function_error", public_text(error), built_in.__name__)


def take_traces() -> list[str]:
    """The tracebacks behind the failures made since the last call."""
    traces = list(_traces.values())
    _traces.clear()
    return traces


def _keep_trace(error: Exception) -> None:
    if len(_traces) < _TRACES_A_BATCH:
        frames = traceback.walk_tb(error.__traceback__)
        stack = tuple((each.f_code.co_filename, line, each.f_code.co_name, None) for each, line in frames)
        # A repr, since the text may be the caller's and must not pass for lines of the log.
        last = f"{type(error).__name__}: {str(error)[:_LONGEST_MESSAGE]!r}"
        _traces.setdefault((type(error), stack), f"Traceback (most recent call last):\n{_text(stack)}{last}")


@functools.lru_cache(256)
def _text(stack: _Stack) -> str:
    return "".join(traceback.format_list(stack))
