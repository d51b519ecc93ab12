import errno
import fcntl
import os
import random
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from benchmarks.memory_tier import MemoryTier
from rorqual.core.errors import StartupError
from rorqual.store.tiers import direct, open_tier
from tests.seaweedfs import environment, free_ports


@pytest.fixture(params=["memory", "directory", pytest.param("s3", marks=pytest.mark.slow)])
def tier(request, tmp_path):
    if request.param == "memory":
        return MemoryTier()
    return open_tier(request.getfixturevalue("bucket") if request.param == "s3" else str(tmp_path))


def test_objects_are_put_read_and_deleted(tier):
    assert tier.get("a/b") is tier.get("a/b", 2) is None
    assert tier.put("a/b", [b"one", memoryview(b"two")])
    assert not tier.put("a/b", [b"other"])
    assert [tier.get("a/b", limit) for limit in (None, 2, 99)] == [b"onetwo", b"on", b"onetwo"]
    assert [tier.get("a/b", 2, start) for start in (1, 5, 6)] == [b"ne", b"o", b""]
    tier.delete("a/b")
    tier.delete("a/b")
    assert tier.get("a/b") is None


def test_an_empty_object_is_not_a_missing_one(tier):
    tier.put("empty", [])
    assert tier.get("empty") == tier.get("empty", 9) == b""


def test_a_listing_gives_all_and_only_the_objects_under_a_prefix(tier):
    for name in ("a/1", "a/b/22", "ab/3"):
        tier.put(name, [name.encode()])
    listed = sorted(tier.list("a/"))
    assert [found[:2] for found in listed] == [("a/1", 3), ("a/b/22", 6)]
    assert listed[0].modified == pytest.approx(time.time(), abs=600)
    assert not list(tier.list("none/"))


def test_one_of_several_writers_wins(tier):
    with ThreadPoolExecutor(8) as writers:
        won = list(writers.map(lambda i: tier.put("a/b", [bytes([i]) * 100_000]), range(8)))
    assert sum(won) == 1
    assert tier.get("a/b") == bytes([won.index(True)]) * 100_000


def test_files_are_private_whatever_the_umask(tmp_path):
    before = os.umask(0)
    try:
        open_tier(str(tmp_path / "new" / "store")).put("a/b/c", [b"secret"])
    finally:
        os.umask(before)
    modes = {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
    assert modes == {0o700, 0o600}


@pytest.mark.slow
def test_s3_failures_are_os_errors(bucket, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(PermissionError):
        open_tier(bucket).put("a", [b"x"])
    for name, value in environment(f"http://127.0.0.1:{free_ports(1)[0]}").items():
        monkeypatch.setenv(name, value)
    tier = open_tier(bucket)
    for call in (lambda: tier.get("a", 9), lambda: tier.delete("a"), lambda: list(tier.list("a/"))):
        with pytest.raises(OSError, match="S3"):
            call()


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("s3://kv/prefix", "needs credentials"),
        ("s3://", "s3://BUCKET"),
        ("s3://key:secret@kv", "given as s3://BUCKET or s3://BUCKET/PREFIX$"),
        ("gs://kv", "must be a folder"),
        ("", "must be a folder"),
    ],
)
def test_a_bad_location_is_refused(location, message):
    with pytest.raises(StartupError, match=message):
        open_tier(location)


def large(seed, size=direct.LARGE + 12345):
    return random.Random(seed).randbytes(size)


@pytest.mark.parametrize("size", [direct.LARGE, direct.LARGE + 12345, (9 << 20) + 1])
def test_a_large_object_keeps_its_exact_size(tmp_path, size):
    tier, content = open_tier(str(tmp_path)), large(0, size)
    assert tier.put("name", [content[:77], memoryview(content)[77:]])
    assert (tmp_path / "name").read_bytes() == content == bytes(tier.get("name"))


def test_a_large_range_is_read_from_any_byte(tmp_path):
    tier, data = open_tier(str(tmp_path)), random.randbytes(2 * direct.LARGE + 5)
    tier.put("large", [data])
    for start in (0, 1, 4096, 5000, direct.LARGE + 9, len(data) + 1):
        assert tier.get("large", direct.LARGE + 3, start) == data[start:][: direct.LARGE + 3]


def test_a_buffer_is_reused_but_never_while_a_view_of_it_lives(tmp_path):
    tier = open_tier(str(tmp_path))
    tier.put("one", [large(1)]), tier.put("other", [large(2)])
    held = np.frombuffer(tier.get("one")[5:], np.uint8)
    places = {np.asarray(tier.get("other")).ctypes.data for _ in range(10)}
    assert (held.tobytes(), len(places)) == (large(1)[5:], 1)


def test_a_file_system_without_direct_io_takes_large_objects(tmp_path, monkeypatch):
    def refuse(descriptor, command, flags=0, real=fcntl.fcntl):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "not supported")
        return real(descriptor, command, flags)

    monkeypatch.setattr(fcntl, "fcntl", refuse)
    tier = open_tier(str(tmp_path))
    assert tier.put("name", [large(1)])
    assert bytes(tier.get("name")) == large(1)
