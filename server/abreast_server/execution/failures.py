"""Turns an exception into what its caller may see. The log gets the rest."""

import builtins
import logging
import os
import re
import traceback

import torch

from abreast.wire.parts import Failure
from abreast_engine.errors import GuardMiss
from abreast_server.execution.schema import BadInput

log = logging.getLogger("abreast")

_LONGEST_MESSAGE = 2000
_TOP_FOLDERS = "|".join(map(re.escape, os.listdir("/")))
_PATH = re.compile(rf"(?<![\w/.])/(?:{_TOP_FOLDERS})/[^\s'\"]*")
_INTERNALS = re.compile(
    r"(?s)\s*(?:Traceback \(most recent call last\)|Exception raised from ).*| at 0x\w+(?=>)"
)
_logged: set[tuple[type, str, int | None]] = set()


def public_text(error: BaseException) -> str:
    text = str(error)[:_LONGEST_MESSAGE].encode(errors="replace").decode()
    return _PATH.sub("<path>", _INTERNALS.sub("", text)) or type(error).__name__


def failure_of(error: Exception) -> Failure:
    if isinstance(error, GuardMiss):
        return Failure("guard_miss", "the example takes another path through the function")
    if isinstance(error, BadInput):
        return Failure("bad_input", public_text(error), "ValueError")
    _log_once(error)
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
        return Failure("out_of_memory", "the example ran out of memory")
    built_in = next(kind for kind in type(error).__mro__ if getattr(builtins, kind.__name__, None) is kind)
    return Failure("function_error", public_text(error), built_in.__name__)


def _log_once(error: Exception) -> None:
    """Once per kind and place, so that callers cannot flood the log."""
    frames = list(traceback.walk_tb(error.__traceback__))
    key = (type(error), frames[-1][0].f_code.co_name, frames[-1][1]) if frames else (type(error), "", None)
    if key not in _logged:
        _logged.add(key)
        stack = "".join(traceback.format_tb(error.__traceback__)).rstrip()
        log.warning(
            "an example raised %s: %r\n%s", type(error).__name__, str(error)[:_LONGEST_MESSAGE], stack
        )
