"""The cores and memory that this process may use, container limits included."""

import ctypes
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

CORES_PER_WORKER = 8  # past this, a second process does more than more threads
_CORES_PER_FRONT = 16
_MOST_FRONTS = 4  # each one more makes batches smaller
_LARGEST_REUSED = 32 << 20  # the most that glibc takes
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def cores(root: Path = Path("/")) -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [*_limits(root, "", "cpu.max"), *_limits(root, "cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([usable, *(math.ceil(quota / period) for quota, period in quotas)])


def memory(root: Path = Path("/")) -> int:
    limits = [*_limits(root, "", "memory.max"), *_limits(root, "memory", "memory.limit_in_bytes")]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *(limit for (limit,) in limits)])


def cpu_workers(among: int | None = None) -> int:
    """For so many cores, or else for this machine's."""
    return max((among or cores()) // CORES_PER_WORKER, 1)


def fronts() -> int:
    return min(max(cores() // _CORES_PER_FRONT, 1), _MOST_FRONTS) if sys.platform == "linux" else 1


def reuse_large_buffers(spare_bytes: int) -> None:
    """glibc gets fresh pages for each large buffer, such as an image, which costs more than filling it."""
    if sys.platform == "linux" and (option := getattr(ctypes.CDLL(None), "mallopt", None)):
        option(_M_MMAP_THRESHOLD, _LARGEST_REUSED)
        option(_M_TRIM_THRESHOLD, spare_bytes)


def release_free_memory() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc keeps it otherwise
        trim(0)


def _limits(root: Path, controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in `files`, for our control group and each one above it. Version 2 has no controller."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for folder in (root / "sys/fs/cgroup" / controller / each for each in (group, *group.parents)):
                if (folder / files[0]).exists():
                    words = [word for file in files for word in (folder / file).read_text().split()]
                    if all(map(str.isdigit, words)):  # no limit is "max" or -1
                        yield list(map(int, words))
