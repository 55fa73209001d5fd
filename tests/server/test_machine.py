import os
import sys

import pytest

from abreast_server import machine


def root_with(tmp_path, membership, files):
    for name, text in {
        "proc/self/cgroup": membership,
        **{f"sys/fs/cgroup/{k}": v for k, v in files.items()},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/pod/app", {"pod/cpu.max": "400000 100000", "pod/app/cpu.max": "max 100000"}, 4),
        ("1:cpu,cpuacct:/host/path", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_cores_follow_a_containers_quota(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    assert machine.cores(root_with(tmp_path, membership, files)) == cores


@pytest.mark.parametrize(
    ("membership", "file"), [("0::/", "memory.max"), ("4:memory:/", "memory/memory.limit_in_bytes")]
)
def test_memory_follows_a_containers_limit(tmp_path, membership, file):
    assert machine.memory(root_with(tmp_path, membership, {file: "1000000\n"})) == 1_000_000


@pytest.mark.parametrize(("cores", "fronts"), [(2, 1), (31, 1), (32, 2), (192, 4)])
def test_fronts_suit_the_cores(monkeypatch, cores, fronts):
    monkeypatch.setattr(machine, "cores", lambda: cores)
    assert machine.fronts() == (fronts if sys.platform == "linux" else 1)
