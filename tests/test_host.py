import os

import pytest

from rorqual.util import host

GIB = 2**30


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Eight CPUs in the affinity mask and 16 GiB available, under the given files."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)

    def write(files):
        for name, text in ({"proc/meminfo": f"MemAvailable: {16 * 2**20} kB"} | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tmp_path

    return write


V2 = {"proc/self/cgroup": "0::/pod/box"}
V1 = {"proc/self/cgroup": "4:cpu,cpuacct:/box\n3:memory:/box"}
SIBLINGS = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({SIBLINGS.format(cpu): f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)}, 4),
        (V2 | {"sys/fs/cgroup/pod/box/cpu.max": "max 100000"}, 8),
        (V2 | {"sys/fs/cgroup/pod/box/cpu.max": "50000 100000"}, 1),
        (V2 | {"sys/fs/cgroup/pod/cpu.max": "350000 100000"}, 3),
        (
            V1
            | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": 2, "sys/fs/cgroup/cpu/cpu.cfs_period_us": 1},
            2,
        ),
        (
            V1
            | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": -1, "sys/fs/cgroup/cpu/cpu.cfs_period_us": 1},
            8,
        ),
    ],
)
def test_usable_cores(machine, files, cores):
    assert host.usable_cores(machine(files)) == cores


@pytest.mark.parametrize(
    ("files", "gibibytes"),
    [
        (V2 | {"sys/fs/cgroup/pod/memory.max": "max"}, 16),
        (
            V2
            | {
                "sys/fs/cgroup/pod/memory.max": 4 * GIB,
                "sys/fs/cgroup/pod/memory.stat": f"anon {GIB}\nfile {2 * GIB}",
            },
            3,
        ),
        (V1 | {"sys/fs/cgroup/memory/box/memory.limit_in_bytes": 2 * GIB}, 2),
    ],
)
def test_available_memory(machine, files, gibibytes):
    assert host.available_memory(machine(files)) == gibibytes * GIB


@pytest.mark.parametrize(
    ("device", "visible", "found"),
    [
        ("nvidia3", None, True),
        ("nvidia0", "0", True),
        ("nvidia0", "", False),
        ("nvidiactl", None, False),
    ],
)
def test_a_gpu_is_found_by_its_device_file(machine, monkeypatch, device, visible, found):
    monkeypatch.setattr(os, "environ", {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
    assert host.has_gpu(machine({f"dev/{device}": ""})) == found
