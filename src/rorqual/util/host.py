"""Finds what this process may use of the machine, inside a container too."""

import ctypes
import errno
import fcntl
import math
import mmap
import os
import resource
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MADV_POPULATE_READ = 22


def usable_cores(root: Path = Path("/")) -> int:
    """Count the physical cores within the CPU affinity, up to the control group's quota."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    # Two threads of one core share its arithmetic units, so they count once.
    cores = sum(map(len, cores_by_node(root)))
    for group in _control_groups(root, "cpu"):
        quota = _read(group / "cpu.max").split() or [
            _read(group / "cpu.cfs_quota_us"),
            _read(group / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2 and all(number.isdigit() for number in quota):
            # Rounded down: a thread that is throttled in mid-step holds up the others.
            cores = min(cores, max(1, math.floor(int(quota[0]) / int(quota[1]))))
    return cores


def cores_by_node(root: Path = Path("/")) -> list[list[list[int]]]:
    """List the CPUs within the affinity, by NUMA node and physical core. Empty if unknown."""
    nodes: dict[str, dict[str | int, list[int]]] = {}
    for cpu in sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else ():
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        node = next((each.name for each in folder.glob("node[0-9]*")), "")
        core = _read(folder / "topology/thread_siblings_list") or cpu
        nodes.setdefault(node, {}).setdefault(core, []).append(cpu)
    return [list(cores.values()) for cores in nodes.values()]


def has_gpu(root: Path = Path("/")) -> bool:
    """Say whether this process is given an NVIDIA GPU. Asking PyTorch would take seconds."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and any(root.glob("dev/nvidia[0-9]*"))


def allow_many_connections() -> None:
    """Raise the limit on open files, which on most systems starts at only 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def return_free_memory() -> None:
    """Where the allocator is glibc's, have it give back what is no longer in use."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def prefer_huge_pages(memory: mmap.mmap) -> None:
    if sys.platform == "linux":
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)


def populate(memory: mmap.mmap) -> None:
    """Map all of a file's pages at once. Before Linux 5.14 they come as they are read."""
    if sys.platform == "linux":
        with suppress(OSError):
            memory.madvise(_MADV_POPULATE_READ)


def evict(path: Path, start: int, size: int) -> None:
    """Drop a stretch of a file from the page cache, but for pages that are mapped or unwritten."""
    if sys.platform == "linux":
        with suppress(OSError), path.open("rb") as file:
            os.posix_fadvise(file.fileno(), start, size, os.POSIX_FADV_DONTNEED)


def map_briefly(path: Path, start: int, size: int) -> mmap.mmap:
    """Map a stretch of a file for one pass. To read beyond a file's end would kill the process.

    So the mapping holds a lease, which makes a writer wait for it. If one is there already, the
    stretch is copied. Linux grants leases only on a user's own files. Raises `ValueError` if the
    file is too short.
    """
    with path.open("rb") as file:
        try:
            if sys.platform == "linux":
                fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # Unlike SIGIO, it is ignored.
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except BlockingIOError:
            file.seek(start)
            if file.readinto(copy := mmap.mmap(-1, size, mmap.MAP_PRIVATE)) < size:
                raise ValueError("it was truncated while it was being read") from None
            return copy
        except OSError:
            pass
        return mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY, offset=start)


def reserve(descriptor: int, size: int) -> None:
    """Give a new file its room on disk. Writes then cost less, and a full disk shows at once."""
    if sys.platform == "linux":
        try:
            os.posix_fallocate(descriptor, 0, size)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                raise


def available_memory(root: Path = Path("/")) -> int:
    """Give the bytes that can be taken without swapping or passing the group's limit."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    available = _fields(root / "proc/meminfo").get("MemAvailable:", total // 1024) * 1024
    for group in _control_groups(root, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdigit():
            usage = _fields(group / "memory.stat")  # Cached files give way, so they are not used.
            available = min(available, int(limit) - usage.get("anon", usage.get("total_rss", 0)))
    return max(available, 0)


def cache_folder() -> Path:
    """Give the folder for what Rorqual can make again."""
    if chosen := os.environ.get("RORQUAL_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rorqual"


def state_folder() -> Path:
    """Give the folder for what Rorqual cannot make again."""
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser() / "rorqual"


def short_temporary_folder() -> str:
    """Give a folder for socket files, whose whole paths may have only about 100 bytes."""
    usual = tempfile.gettempdir()
    return usual if len(usual) < 20 else "/tmp"


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """Yield this process's group and all above it, since a limit at any level applies."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # Version 2, or version 1.
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / level for level in (group, *group.parents))


def _fields(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
