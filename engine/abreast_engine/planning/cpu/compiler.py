"""Compiles programs with Inductor, one at a time, in a process of low priority that can be killed.

Run as a module, this is that process.
"""

import contextlib
import fcntl
import functools
import hashlib
import logging
import os
import platform
import queue
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

import msgspec
import torch

from abreast_engine.programs.codegen import compile_graph
from abreast_engine.programs.graph import Sizes
from abreast_engine.programs.program import Contents, Program
from abreast_engine.programs.sizes import Formula, Symbol, evaluate
from abreast_engine.torch_private.inductor import compile_library, load_library
from abreast_engine.torch_private.tracing import FakeWorld

CPU_SECONDS = 90  # for each process of one compilation
WALL_SECONDS = 900  # longer, since a busy machine leaves it little time
MAX_CACHED = 256
MOST_HELD_SECONDS = 60
_POLL_SECONDS = 0.1

_log = logging.getLogger("abreast")
_LIBRARY, _GUARDS, _JOB = "stage.so", "stage.guards", "job"


@dataclass(frozen=True)
class Library:
    run: Callable[[list[torch.Tensor]], list[torch.Tensor]]
    guards: list[Formula]  # what Inductor assumed of the sizes


class _Job(msgspec.Struct):
    contents: Contents
    hints: list[tuple[Symbol, int]]
    threaded: bool
    awaited: bool  # by a caller, so that it is not work for the background


class _Interrupted(Exception):
    """The cores are wanted for requests."""


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "abreast"
    return Path(os.environ.get("ABREAST_CACHE_DIR") or default)


class Compiler:
    def __init__(self) -> None:
        self._libraries: dict[str, Future[Library | None]] = {}
        self._queue: queue.SimpleQueue[tuple[str, _Job, Future[Library | None]]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self.held_until = 0.0  # by `time.monotonic`; a server keeps it ahead while requests come
        threading.Thread(target=self._work, name="abreast-compiler", daemon=True).start()

    def request(
        self, program: Program, hints: Sizes, threaded: bool, awaited: bool
    ) -> Future[Library | None]:
        """None if it cannot be compiled. `hints` are typical sizes."""
        key = hashlib.sha256(f"{program.digest} {threaded} {_machine()}".encode()).hexdigest()[:32]
        with self._lock:
            if key not in self._libraries:
                if len(self._libraries) >= MAX_CACHED:
                    del self._libraries[next(iter(self._libraries))]
                self._libraries[key] = Future()
                job = _Job(program.contents, list(hints.items()), threaded, awaited)
                self._queue.put((key, job, self._libraries[key]))
            return self._libraries[key]

    def _work(self) -> None:
        while True:
            key, job, future = self._queue.get()
            try:
                future.set_result(self._in_a_lull(key, job))
            except Exception as error:
                _log.info("A stage runs without fusion: %s", error)
                future.set_result(None)

    def _in_a_lull(self, key: str, job: _Job) -> Library:
        """One that is interrupted starts again. A paused one would stay for good if we were killed."""
        latest = time.monotonic() + MOST_HELD_SECONDS

        def is_held() -> bool:
            return time.monotonic() < min(self.held_until, latest)

        while True:
            while is_held() and not _folder_for(key).exists():
                time.sleep(_POLL_SECONDS)
            with contextlib.suppress(_Interrupted):
                return _library(key, job, is_held)


@functools.cache
def compiler() -> Compiler:
    return Compiler()


os.register_at_fork(after_in_child=compiler.cache_clear)


@functools.cache
def _machine() -> str:
    """A library is built for this torch and this processor."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return f"{torch.__version__} {platform.machine()} {features}"


def _folder_for(key: str) -> Path:
    return cache_folder() / "stages" / key


def _library(key: str, job: _Job, is_held: Callable[[], bool]) -> Library:
    folder = _folder_for(key)
    stages = folder.parent
    stages.mkdir(0o700, parents=True, exist_ok=True)
    if not folder.exists():
        with open(cache_folder() / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # several workers often want the same stage
            if not folder.exists():
                _build(job, folder, is_held)
                for old in sorted(stages.iterdir(), key=os.path.getmtime)[:-MAX_CACHED]:
                    shutil.rmtree(old)
    guards = msgspec.msgpack.decode((folder / _GUARDS).read_bytes(), type=list[Formula])
    return Library(load_library(folder / _LIBRARY), guards)


def _build(job: _Job, folder: Path, is_held: Callable[[], bool]) -> None:
    if not shutil.which(os.environ.get("CXX", "g++")):
        raise RuntimeError("no C++ compiler was found")
    environment = {"TORCHINDUCTOR_CACHE_DIR": str(cache_folder() / "inductor")} | dict(os.environ)
    environment["OMP_WAIT_POLICY"] = "PASSIVE"
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch, tempfile.TemporaryFile() as output:
        built = Path(scratch)
        (built / _JOB).write_bytes(msgspec.msgpack.encode(job))
        command = [sys.executable, "-P", "-m", __name__, str(built)]
        with subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=environment,
            start_new_session=True,
        ) as process:
            try:
                if not job.awaited:
                    _yield_to_everything(process.pid)
                _wait_for(process, is_held)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        if process.returncode:
            output.seek(0)
            raise RuntimeError(f"the compiler ended with {process.returncode}: {output.read()[-1000:]!r}")
        kept = Path(scratch, "kept")
        kept.mkdir()
        for file in built.glob("stage.*"):
            file.rename(kept / file.name)
        kept.rename(folder)


def _wait_for(process: subprocess.Popen[bytes], is_held: Callable[[], bool]) -> None:
    deadline = time.monotonic() + WALL_SECONDS
    while process.poll() is None:
        if is_held():
            raise _Interrupted
        if time.monotonic() > deadline:
            raise TimeoutError(f"the compiler has run for {WALL_SECONDS} s")
        time.sleep(_POLL_SECONDS)


def _yield_to_everything(pid: int) -> None:
    os.setpriority(os.PRIO_PROCESS, pid, 19)
    # On Linux, niceness counts only within a session, and even a nice task makes its core look busy.
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(pid, os.SCHED_IDLE, os.sched_param(0))
        Path(f"/proc/{pid}/autogroup").write_text("19")


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGKILL)


def _compile(folder: Path) -> None:
    data = (folder / _JOB).read_bytes()
    job = msgspec.msgpack.decode(data, type=_Job)
    cpu = torch.device("cpu")
    graph = Program(job.contents, data).graph({}, cpu)
    world = FakeWorld()
    world.merges_symbols = False
    sizes = {symbol: world.new_size(symbol, max(size, 2)) for symbol, size in job.hints}
    fakes = [world.tensor([evaluate(size, sizes) for size in x.shape], x.dtype, cpu) for x in graph.inputs]
    given = world.assumptions()
    run = compile_graph(graph, cpu)

    def stage(*inputs: torch.Tensor) -> object:
        dims = [
            pair
            for x, fake in zip(graph.inputs, inputs, strict=True)
            for pair in zip(x.shape, fake.shape, strict=True)
        ]
        return run({size: actual for size, actual in reversed(dims) if isinstance(size, Symbol)}, *inputs)

    compile_library(stage, fakes, folder / _LIBRARY, job.threaded)
    guards = [guard for guard in world.assumptions() if guard not in given]
    (folder / _GUARDS).write_bytes(msgspec.msgpack.encode(guards))


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    threading.Thread(target=_end_with_parent, daemon=True).start()
    _compile(Path(sys.argv[1]))
