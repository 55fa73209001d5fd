"""The engine's exception tree, and how an error finds the user's line."""

import functools
import os
import sys
import sysconfig
from types import FrameType

UNKNOWN_LINE = "an unknown line"
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
_LIBRARY_PREFIXES = (
    os.path.dirname(__file__) + os.sep,
    sysconfig.get_path("stdlib") + os.sep,
    "<frozen",
    "<eval_with_key",
)


class EngineError(RuntimeError):
    """Something that the engine refuses, as opposed to an error of the user's function."""


class VmapError(EngineError):
    """vmap cannot give each example what it would get alone."""


class NoRuleError(VmapError):
    """An op would have to loop, and the caller asked for `fallback="error"`."""


class CaptureError(EngineError):
    """A function cannot be turned into a program."""


class LoopError(CaptureError):
    """A function loops on its data for more rounds than are worth a path each."""


class ImpureError(CaptureError):
    """A function depends on more than its arguments, or changes more than its result."""


class ChangedStateError(ImpureError):
    """A function changed something that it can reach. It may do so only on its first call."""


class ProgramError(EngineError):
    """A received program is malformed, too large, or uses an op that is not allowed."""


class GuardMiss(EngineError):
    """An example takes another path through the function than the one that a program recorded."""


def first_line(error: BaseException) -> str:
    """The error in brief, for an explanation."""
    text = str(error).partition("\n")[0][:300]
    return text if isinstance(error, EngineError) else f"{type(error).__name__}: {text}"


@functools.lru_cache(maxsize=4096)
def is_user_file(filename: str) -> bool:
    return not filename.startswith(_LIBRARY_PREFIXES) and _PACKAGE_FOLDERS.isdisjoint(filename.split(os.sep))


def user_line(frame: FrameType | None = None) -> str:
    """The innermost line on the stack outside Python, installed packages and the engine."""
    frame = frame or sys._getframe()
    while frame is not None and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else UNKNOWN_LINE
