import math
import sys

import pytest

from precision_guard._model.memory import free_bytes

MACHINE = {"proc/meminfo": "MemTotal:  4000 kB\nMemFree:  10 kB\nMemAvailable:  1000 kB\nHugePages_Total:  0\n"}
SYSTEMS = {
    "no limit": (
        {
            "proc/self/cgroup": "0::/\n",
            "sys/fs/cgroup/memory.max": "max\n",
            "sys/fs/cgroup/memory.stat": "anon 100\n",
        },
        1024000,
    ),
    "no control groups": ({}, 1024000),
    "a job above its task": (
        {
            "proc/self/cgroup": "0::/job/task\n",
            "sys/fs/cgroup/job/memory.max": "5000\n",
            "sys/fs/cgroup/job/memory.stat": "anon 1000\nfile 3500\nshmem 500\n",
            "sys/fs/cgroup/job/task/memory.max": "max\n",
            "sys/fs/cgroup/job/task/memory.stat": "anon 100\n",
        },
        3500,
    ),
    "an older container": (
        {
            "proc/self/cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000\n",
            "sys/fs/cgroup/memory/memory.stat": "rss 10\ntotal_cache 3000\ntotal_rss 1000\n",
        },
        4000,
    ),
}


@pytest.mark.parametrize(("files", "expected"), SYSTEMS.values(), ids=SYSTEMS)
def test_the_tightest_limit_counts(files, expected, tmp_path):
    for name, text in (MACHINE | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_bytes(tmp_path) == expected


def test_a_system_that_does_not_tell_sets_no_limit(tmp_path):
    assert free_bytes(tmp_path) == math.inf


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_this_system_tells():
    assert 2**20 < free_bytes() < 2**50
