import os

import pytest

from gpuemu_core.base import cores

GIB = 1 << 30
SECOND = {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000", "a/b/memory.max": "max"}
SECOND |= {"a/memory.max": 4 * GIB, "a/memory.stat": f"anon {GIB}\nfile {2 * GIB}\nanon_thp 0"}
# A container sees its own group at the top, whatever its path is said to be.
FIRST = {"cpu,cpuacct/cpu.cfs_quota_us": 250000, "cpu,cpuacct/cpu.cfs_period_us": 100000}
FIRST |= {"memory/memory.limit_in_bytes": 4 * GIB, "memory/memory.stat": f"rss 5\ntotal_rss {GIB}"}
UNLIMITED = {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/a/b", SECOND, (3, 3 * GIB)),
        ("4:memory:/docker/1\n1:cpu,cpuacct:/docker/1", FIRST, (3, 3 * GIB)),
        ("1:cpu:/", UNLIMITED, (16, 8 * GIB)),
    ],
)
def test_a_containers_limits_count(tmp_path, monkeypatch, groups, files, expected):
    for name, text in {**files, "self/cgroup": groups, "meminfo": f"MemAvailable:  {8 << 20} kB"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cores, "_PROC", tmp_path)
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16), raising=False)
    assert (cores.cores(), cores.free_memory()) == expected
    monkeypatch.setenv("PYTEST_XDIST_WORKER_COUNT", "4")
    assert cores.own_cores() == max(1, expected[0] // 4)
