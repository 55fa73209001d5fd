"""Calls a function directly, and watches for anything that a replay of its ops would not reproduce."""

import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from abreast_engine.errors import ImpureError, is_user_file, user_line
from abreast_engine.programs import nests
from abreast_engine.programs.indices import sparing_the_gpu
from abreast_engine.programs.reachable import is_consumable, names_in
from abreast_engine.programs.routes import Route
from abreast_engine.programs.state import State, legacy_numpy_state

_EFFECT_MODULES = {
    "time": "reads the clock",
    "posix": "calls the operating system",
    "nt": "calls the operating system",
    "_socket": "uses the network",
    "io": "does I/O",
    "_io": "does I/O",
}
_EFFECT_CALLS = {
    "print": "prints",
    "input": "reads input",
    "datetime.now": "reads the clock",
    "datetime.utcnow": "reads the clock",
    "date.today": "reads the clock",
    "Random.random": "draws from Python's `random`",
    "Random.getrandbits": "draws from Python's `random`",
    "Generator.manual_seed": "seeds a torch generator",
    "Generator.set_state": "seeds a torch generator",
    "Generator.seed": "seeds a torch generator",
}
_EFFECT_TYPES = ("TextIOWrapper", "Buffered", "FileIO", "StringIO", "socket", "SimpleQueue")
_EFFECT_FILES = ("/queue.py", "/subprocess.py")
_ONE_OFF_FILES = ("<frozen importlib", "/warnings.py")  # what happens under these is not the function's doing
_IMPURE_MODULES = {"random", "secrets", "time", "datetime", "uuid", "os", "numpy.random", "logging"}
_IMPURE_NAMES = {"random", "time", "print", "open", "manual_seed"}


@dataclass
class Trial:
    """What a direct call gave, and what it used that changes how it is captured."""

    result: Any = None
    error: Exception | None = None
    arguments: tuple[Any, ...] = ()  # as the call left them
    route: int = 0  # through the user's code
    uses_autograd: bool = False
    uses_numpy: bool = False
    uses_higher_order_ops: bool = False  # such as torch.cond, which a dispatch mode breaks for good
    draws: bool = False  # from torch's generator


class Watch:
    """Call on a thread of its own: it takes over the thread's profile hook."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn
        self._warmed = False
        self.note_state()

    def note_state(self) -> None:
        """Call before the function runs: since it last did, others may have changed what it shares."""
        self.state = State(self.fn)

    @property
    def may_have_effects(self) -> bool:
        """Whether the code so much as names a source of chance, time or output, on any path."""
        reached = self.state.reached
        modules = {
            item.__name__ if isinstance(item, types.ModuleType) else _module_of(item) for item in reached
        }
        code = [item.__code__ for item in reached if isinstance(item, types.FunctionType)]
        own = (each for each in code if is_user_file(each.co_filename))
        names = {
            name for each in own for name in names_in(each, "_GLOBAL", "_ATTR", "_METHOD", "IMPORT_NAME")
        }
        return bool(modules & _IMPURE_MODULES or names & _IMPURE_NAMES)

    def trial(self, make_arguments: Callable[[], tuple[Any, ...]]) -> Trial:
        """Raises ImpureError, and where it can, before the effect has happened."""
        self.note_state()
        if any(map(is_consumable, self.state.reached)):
            raise ImpureError("it holds an iterator, which a call may advance")
        if not self._warmed:  # libraries log once, and fill their caches
            self._warmed = self._call(make_arguments(), users_only=True).error is None
        return self._call(make_arguments(), users_only=False)

    def _call(self, arguments: tuple[Any, ...], *, users_only: bool) -> Trial:
        trial = Trial(arguments=arguments)
        effects: list[str] = []
        names: set[str] = set()

        def on_event(frame: types.FrameType, event: str, callee: Any) -> None:
            if event == "c_call":
                module = _module_of(callee)
                trial.uses_autograd |= callee.__name__ == "run_backward"
                trial.uses_numpy |= module.startswith("numpy")
                effect = _effect_of(callee, module)
            elif event == "call":
                names.update(frame.f_code.co_names)
                trial.uses_higher_order_ops |= "/_higher_order_ops/" in frame.f_code.co_filename
                effect = "does I/O" if frame.f_code.co_filename.endswith(_EFFECT_FILES) else None
            else:
                return
            if effect and _is_own_doing(frame, users_only):
                effects.append(f"it {effect} at {user_line(frame)}")
                raise _Stop

        numpy_before, numpy_mark, torch_before = (
            np.random.get_state(),
            legacy_numpy_state(),
            _torch_generators(),
        )
        identity = nests.identity_of(arguments)
        with Route() as route:
            sys.setprofile(on_event)
            try:
                with torch.enable_grad(), sparing_the_gpu():
                    trial.result = self.fn(*arguments)
            except Exception as error:
                trial.error = error
            except _Stop:
                pass
            finally:
                sys.setprofile(None)
        trial.route, trial.draws = route.digest, _torch_generators() != torch_before
        # NumPy's draws make no event, and another thread may have made them.
        if "random" in names and legacy_numpy_state() != numpy_mark:
            np.random.set_state(numpy_before)
            effects.append("it draws from `numpy.random`")
        if nests.identity_of(arguments) != identity:
            effects.append("it rearranges its arguments")
        if effects:
            raise ImpureError(effects[0])
        self.state.check()
        return trial


def _torch_generators() -> list[bytes]:
    on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return [state.numpy().tobytes() for state in (torch.get_rng_state(), *on_gpus)]


class _Stop(BaseException):
    pass


def _module_of(item: Any) -> str:
    owner = getattr(item, "__self__", None) if isinstance(item, types.BuiltinMethodType) else None
    if owner is not None and not isinstance(owner, types.ModuleType):
        item = owner
    named = isinstance(item, type | types.BuiltinFunctionType | types.FunctionType)
    return str((item if named else type(item)).__module__)


def _effect_of(callee: Any, module: str) -> str | None:
    owner, _, name = callee.__qualname__.rpartition(".")
    if owner.startswith(_EFFECT_TYPES):
        return "does I/O"
    if not owner and name != "fspath" and module in _EFFECT_MODULES:
        return _EFFECT_MODULES[module]
    return _EFFECT_CALLS.get(callee.__qualname__)


def _is_own_doing(frame: types.FrameType | None, users_only: bool) -> bool:
    files = []
    while frame is not None and frame.f_code is not Watch._call.__code__:
        files.append(frame.f_code.co_filename)
        frame = frame.f_back
    if any(part in file for file in files for part in _ONE_OFF_FILES):
        return False
    return not (users_only and any("-packages" in file for file in _up_to_user(files)))


def _up_to_user(files: list[str]) -> list[str]:
    return files[: next((index for index, file in enumerate(files) if is_user_file(file)), len(files))]
