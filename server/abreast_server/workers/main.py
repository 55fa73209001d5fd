"""A worker process's entry point: load, say hello, then run one batch after another."""

import contextlib
import mmap
import os
import resource
import select
import signal
import socket
import sys
import threading
import time
import traceback
from io import BufferedReader
from pathlib import Path

import msgspec

from abreast_server import machine
from abreast_server.scheduler import LARGEST_BUDGET
from abreast_server.workers.messages import LENGTH, Assignment, Hello, Work, frame

# Waking a sleeping core takes longer than a small batch does, and the next batch is often this near.
_AWAKE_SECONDS = 0.0002
_IDLE_MILLISECONDS = 1000
_SPARE_BYTES = 8 * LARGEST_BUDGET  # kept between releases: a batch's bodies are copied several times


def main(channel_fd: int, tray_fd: int, lifeline_fd: int) -> None:
    # Ctrl+C must reach the front alone, which then drains. Not a session: Linux shares the cores between
    # sessions first, which would give this worker's compiler as much as the front.
    os.setpgid(0, 0)
    _outlast_sigterm()
    for fd in (channel_fd, tray_fd, lifeline_fd):
        os.set_inheritable(fd, False)
    threading.Thread(target=_end_with_front, args=(lifeline_fd,), daemon=True).start()
    channel, tray = socket.socket(fileno=channel_fd), mmap.mmap(tray_fd, 0)
    incoming = channel.makefile("rb")
    assignment = msgspec.msgpack.decode(_read_message(incoming), type=Assignment)
    _limit_memory(assignment)
    try:
        # Slow, since it imports torch: the lifeline is watched by now.
        from abreast_server.execution.executor import Executor

        executor = Executor(assignment)
        hello = frame(executor.hello)
    except BaseException as error:
        explained = isinstance(error, SystemExit) and isinstance(error.code, str) and error.code
        channel.sendall(frame(Hello(error=explained or traceback.format_exc())))
        return
    machine.reuse_large_buffers(_SPARE_BYTES)
    channel.sendall(hello)
    decode = msgspec.msgpack.Decoder(Work).decode
    arrivals = select.poll()
    arrivals.register(channel, select.POLLIN)
    while True:
        work = decode(_read_message(incoming))
        if work.on_tray:
            work.bodies = _take(tray, work.on_tray)
        channel.sendall(frame(executor.run(work)))
        del work
        awake_until = time.perf_counter() + _AWAKE_SECONDS
        while not arrivals.poll(0) and time.perf_counter() < awake_until:
            os.sched_yield()
        if not arrivals.poll(_IDLE_MILLISECONDS):
            machine.release_free_memory()


def _outlast_sigterm() -> None:
    """systemd sends it to all of a service's processes, and the drain needs its workers."""
    signal.signal(signal.SIGTERM, lambda *_: None)  # unlike SIG_IGN, this does not pass to other programs
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))


def _limit_memory(assignment: Assignment) -> None:
    """If the machine runs out, the kernel must pick a worker and not the front. Only Linux can be asked."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    if assignment.app is None and sys.platform == "linux":
        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        most = assignment.program_bytes if hard < 0 else min(assignment.program_bytes, hard)
        resource.setrlimit(resource.RLIMIT_DATA, (most, most))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a caller who crashes it must not fill the disk


def _take(tray: mmap.mmap, sizes: list[int]) -> list[bytes]:
    tray.seek(0)
    bodies = list(map(tray.read, sizes))
    if tray.tell() > LARGEST_BUDGET and sys.platform == "linux":
        tray.madvise(mmap.MADV_REMOVE, LARGEST_BUDGET)  # one huge body must not hold memory for good
    return bodies


def _read_message(incoming: BufferedReader) -> bytes:
    return _read(incoming, LENGTH.unpack(_read(incoming, LENGTH.size))[0])


def _read(incoming: BufferedReader, size: int) -> bytes:
    if len(data := incoming.read(size)) < size:
        _end()
    return data


def _end_with_front(lifeline_fd: int) -> None:
    with contextlib.suppress(OSError):
        os.read(lifeline_fd, 1)
    _end()


def _end() -> None:
    os.killpg(os.getpid(), signal.SIGKILL)  # the worker leads its own group


if __name__ == "__main__":
    try:
        main(*map(int, sys.argv[1:]))
    except BaseException:
        traceback.print_exc()
    os._exit(1)  # the app's threads must not keep a broken worker alive
