"""Follows the user's bytecode as it runs.

A stand-in is not quite the real thing: `type(n) is int` tells them apart. If the traced run and the direct
call went the same way through the user's code, no such question changed what was recorded.
"""

import gc
import sys
import types
from typing import Any

from abreast_engine.errors import UNKNOWN_LINE, is_user_file, user_line
from abreast_engine.torch_private.tracing import is_float_arithmetic_on_a_size, is_inside_an_op


class Route:
    """A context for a thread of its own: it takes over the thread's trace hook."""

    def __init__(self) -> None:
        self.digest = 0
        self.start = UNKNOWN_LINE  # of the first of the user's functions to run
        self.rearranges_floats = False  # sympy would rewrite `n * 0.1 * 3`, which then rounds differently

    def __enter__(self) -> "Route":
        self._collecting = gc.isenabled()
        gc.disable()  # what a collection's callbacks and finalizers do is not the function's doing
        sys._getframe().f_trace_opcodes = True  # Python 3.12 reports opcodes only if a frame has asked before
        sys.settrace(self._on_call)
        return self

    def __exit__(self, *error: object) -> None:
        sys.settrace(None)
        if self._collecting:
            gc.enable()

    def _on_call(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        file = frame.f_code.co_filename
        if file.startswith("<") or not is_user_file(file):  # libraries generate code too
            self.rearranges_floats |= is_float_arithmetic_on_a_size(frame)
            return None
        if is_inside_an_op(frame):  # a custom op has one body for real tensors and another for fake ones
            return None
        if not self.digest:
            self.start = user_line(frame)
        frame.f_trace = self._on_step
        frame.f_trace_lines, frame.f_trace_opcodes = False, True
        return self._on_step

    def _on_step(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        if event == "opcode":
            self.digest = hash((self.digest, frame.f_code.co_firstlineno, frame.f_lasti))
        return self._on_step
