"""The packed-weight cache, and the numerics id."""

import errno
import functools
import gc
import json
import os
import re
import resource
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from blake3 import blake3

from rorqual.backends import integrity
from rorqual.backends.blocks import BLOCK_TYPES
from rorqual.backends.cpu import KERNEL_VERSION, _native, startup
from rorqual.backends.cpu.packing import Packing
from rorqual.backends.ops import Matrix, Tensor
from rorqual.core.errors import StartupError
from rorqual.core.request import Sampling
from rorqual.util import host, progress
from rorqual.util.units import format_size
from tests.checkpoints import GRANITE_MOE, SMOLLM2_135M, write_tiny
from tests.driving import alone, open_backend, request_for


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RORQUAL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "weights"


def behaviour(folder, **options):
    with open_backend(folder, **options) as backend:
        return backend.numerics_id, alone(backend, request_for([3, 4, 5], 3)).tokens


def test_a_second_start_packs_nothing(tiny_moe, cache, monkeypatch):
    first = behaviour(tiny_moe)
    monkeypatch.delattr(Packing, "pack")
    assert behaviour(tiny_moe) == first


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:-9], lambda b: b[:999] + bytes([b[999] ^ 1]) + b[1000:]],
    ids=["empty", "truncated", "one bit"],
)
def test_a_damaged_cache_is_made_again(tiny_dense, cache, damage):
    first = behaviour(tiny_dense)
    [file] = cache.iterdir()
    sound = file.read_bytes()
    file.unlink()
    file.write_bytes(damage(sound))
    assert behaviour(tiny_dense) == first
    assert file.read_bytes() == sound


def test_a_copy_of_a_model_is_not_packed_again(tiny_moe, cache, tmp_path, monkeypatch):
    first = behaviour(tiny_moe)
    monkeypatch.delattr(Packing, "pack")
    assert behaviour(shutil.copytree(tiny_moe, tmp_path / "copy")) == first


def test_a_second_start_does_not_read_the_checkpoint_through(tiny_moe, cache, monkeypatch):
    first = behaviour(tiny_moe)
    monkeypatch.delattr(integrity, "_digest_file")
    assert behaviour(tiny_moe) == first


def test_a_new_checkpoint_is_read_through_once_and_beside_its_packing(tiny_moe, cache, monkeypatch):
    packing, digested = threading.Event(), []
    pack, digest = Packing.pack, integrity._digest_file.__wrapped__

    @functools.cache
    def digest_while_packing(path, version):
        digested.append(
            packing.wait(60) and threading.current_thread() is not threading.main_thread()
        )
        return digest(path, version)

    monkeypatch.setattr(Packing, "pack", lambda *given: packing.set() or pack(*given))
    monkeypatch.setattr(integrity, "_digest_file", digest_while_packing)
    behaviour(tiny_moe)
    assert digested == [True]


@pytest.mark.skipif(sys.platform != "linux", reason="only there does it advise the page cache")
def test_a_source_leaves_the_page_cache_only_if_memory_is_short(tiny_dense, cache, monkeypatch):
    evicted = []
    monkeypatch.setattr(os, "posix_fadvise", lambda _, start, size, advice: evicted.append(size))
    first = behaviour(tiny_dense)
    assert not evicted
    shutil.rmtree(cache)
    monkeypatch.setattr("rorqual.backends.cpu.weights.available_memory", lambda: 1 << 20)
    assert behaviour(tiny_dense) == first
    assert sum(evicted) > 0.9 * (tiny_dense / "model.safetensors").stat().st_size


def test_weights_are_timed_only_at_their_first_start(tiny_moe, cache, monkeypatch):
    first = behaviour(tiny_moe)
    monkeypatch.setattr(startup, "_time_readings", lambda *_: pytest.fail("it timed them again"))
    assert behaviour(tiny_moe) == first


@pytest.mark.parametrize("kind", [*BLOCK_TYPES, "F32"])
def test_packing_leaves_nothing_of_what_its_array_held(kind):
    blocks = BLOCK_TYPES.get(kind)
    zeros = (
        np.zeros((40, 768 // blocks.weights), blocks.dtype) if blocks else np.ones((40, 72), "f4")
    )
    tensor = Tensor("w", (40, 768 if blocks else 72), kind, Path(), zeros.copy)
    for target in (None, _native.Format.Q8, _native.Format.Q4_BOUNDED):
        packing = Packing(Matrix((tensor,)), target)
        packed = (packing.pack("portable", np.full(packing.size, old, "u1")) for old in (0, 255))
        assert np.array_equal(*packed)


def pack_dated(model, cache, weights, days_ago):
    """Give the file that a model is packed into, as if it was last used so long ago."""
    before = set(cache.glob("*"))
    behaviour(model, weights=weights)
    gc.collect()
    [file] = set(cache.iterdir()) - before
    os.utime(cache.with_name("weights-used") / file.name, (time.time() - days_ago * 86400,) * 2)
    return file


def test_packing_drops_what_is_long_unused_or_of_an_earlier_release(tiny_dense, cache):
    used = pack_dated(tiny_dense, cache, "q4", 40)
    behaviour(tiny_dense, weights="q4")
    pack_dated(tiny_dense, cache, "q8", 31)
    for name in ("notes.txt", "partial", "ab" * 16):
        (cache / name).touch()
    new = pack_dated(tiny_dense, cache, "stored", 0)
    assert set(cache.iterdir()) == {used, new, cache / "notes.txt"}


def test_the_least_recently_used_make_room_unless_in_use(tiny_dense, tiny_moe, cache, monkeypatch):
    with open_backend(tiny_moe):
        [held] = cache.iterdir()
        os.utime(cache.with_name("weights-used") / held.name, (time.time() - 9 * 86400,) * 2)
        recent = pack_dated(tiny_dense, cache, "q8", 1)
        pack_dated(tiny_dense, cache, "stored", 2)
        limit = sum(file.stat().st_size for file in cache.iterdir())
        monkeypatch.setenv("RORQUAL_PACKED_SIZE", str(limit))
        new = pack_dated(tiny_dense, cache, "q4", 0)
        assert set(cache.iterdir()) == {held, recent, new}


def test_a_disk_that_fills_up_is_left_as_it_was(tiny_dense, cache, monkeypatch, caplog):
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limit[1]))
    try:
        cramped = behaviour(tiny_dense)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert not list(cache.iterdir())
    assert behaviour(tiny_dense) == cramped
    assert f"need {format_size(next(cache.iterdir()).stat().st_size)} in {cache}" in caplog.text


def test_a_file_system_that_cannot_reserve_room_still_caches(tiny_dense, cache, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    monkeypatch.setattr(os, "posix_fallocate", unsupported, raising=False)
    behaviour(tiny_dense)
    assert len(list(cache.iterdir())) == 1


def test_a_checkpoint_that_changes_while_it_is_packed_is_not_cached(tmp_path, cache, monkeypatch):
    file, pack = write_tiny(tmp_path / "model") / "model.safetensors", Packing.pack
    monkeypatch.setattr(Packing, "pack", lambda p, *rest: os.utime(file, (1, 1)) or pack(p, *rest))
    with pytest.raises(StartupError, match="changed while it was being read"):
        behaviour(file.parent)
    assert not list(cache.iterdir())


def test_a_checkpoint_that_changes_is_refused_without_a_cache_too(tmp_path, cache, monkeypatch):
    file, pack = write_tiny(tmp_path / "model") / "model.safetensors", Packing.pack
    cache.parent.write_text("in the way")
    monkeypatch.setattr(Packing, "pack", lambda p, *rest: os.utime(file, (1, 1)) or pack(p, *rest))
    with pytest.raises(StartupError, match="changed while it was being read"):
        behaviour(file.parent)


# It reads a file in both ways, each time cutting the file off as soon as it is mapped.
CUT_OFF = """
import os, pathlib, sys, threading
from blake3 import blake3
from rorqual.backends import integrity
from rorqual.models.loaders import arrays

def cut_off(memory):
    writer.start()
    waiting = f":{file.stat().st_ino} "
    while writer.is_alive():
        locks = pathlib.Path("/proc/locks").read_text().splitlines()
        if any("BREAKING" in line and waiting in line for line in locks):
            break

file, data = pathlib.Path(sys.argv[1]), os.urandom(1 << 16)
arrays.populate = integrity.populate = cut_off
tensor = arrays.stored("t", (len(data),), "U8", file, 0)
for read in (lambda: blake3(tensor.read.in_place()).digest(), lambda: integrity.fresh_digest(file)):
    file.write_bytes(data)
    writer = threading.Thread(target=os.truncate, args=(file, 0))
    print(read() == blake3(data).digest())
    writer.join()
    print(file.stat().st_size)
"""


@pytest.mark.slow
def test_a_checkpoint_that_is_cut_off_while_it_is_mapped_does_not_kill_the_process(tmp_path):
    command = [sys.executable, "-c", CUT_OFF, tmp_path / "file"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert (ended.returncode, ended.stdout.split()) == (0, ["True", "0"] * 2), ended.stderr


def test_a_checkpoint_that_is_open_for_writing_is_packed_all_the_same(tiny_dense, tmp_path, cache):
    folder = shutil.copytree(tiny_dense, tmp_path / "model")
    with (folder / "model.safetensors").open("r+b"):
        copied = behaviour(folder)
    [name] = cache.iterdir()
    name.unlink()
    assert behaviour(tiny_dense) == copied
    assert list(cache.iterdir()) == [name]


def test_packing_logs_its_progress(tiny_dense, cache, monkeypatch, caplog):
    monkeypatch.setattr(progress, "_LINE_SECONDS", 0)
    with caplog.at_level("DEBUG", "rorqual.util.progress"):
        behaviour(tiny_dense)
    shares = [int(each) for each in re.findall(r"Packing weights: (\d+)%", caplog.text)]
    assert (shares[0], shares[-1], shares) == (0, 100, sorted(shares))
    assert len(set(shares)) > 5


def test_a_cache_that_cannot_be_written_costs_only_time(tiny_dense, cache, caplog):
    first = behaviour(tiny_dense)
    shutil.rmtree(cache)
    cache.write_text("in the way")
    assert behaviour(tiny_dense) == first
    assert "cannot cache the packed weights" in caplog.text


def test_other_weights_under_the_same_name_and_date_are_noticed(tmp_path, cache):
    folder = write_tiny(tmp_path / "model")
    file = folder / "model.safetensors"
    status, first = file.stat(), behaviour(folder)
    gc.collect()
    write_tiny(folder, seed=1)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    second = behaviour(folder)
    assert len(list(cache.iterdir())) == 1
    shutil.rmtree(cache)
    assert second == behaviour(folder)
    assert second[0] != first[0]


@pytest.mark.parametrize("weights", ["q8", "q4"])
@pytest.mark.parametrize("isa", _native.available_isas()[1:])
def test_every_instruction_set_packs_the_same_bytes(tiny_moe, cache, isa, weights):
    best = behaviour(tiny_moe, weights=weights)
    shutil.rmtree(cache)
    assert behaviour(tiny_moe, isa=isa, weights=weights) == best


def test_the_numerics_id_follows_what_changes_bits(tiny_moe, tmp_path):
    def variant(**changes):
        folder = shutil.copytree(tiny_moe, tmp_path / f"copy{len(list(tmp_path.iterdir()))}")
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))
        return behaviour(folder)[0]

    ids = [
        behaviour(tiny_moe)[0],
        behaviour(tiny_moe, weights="stored")[0],
        behaviour(tiny_moe, weights="q4")[0],
        behaviour(tiny_moe, kv="q8")[0],
        variant(rms_norm_eps=0.01),
        variant(num_experts_per_tok=2),
        variant(logits_scaling=2.0),
        variant(rope_parameters={"rope_type": "default", "rope_theta": 500.0}),
    ]
    assert len(set(ids)) == len(ids)
    assert variant(initializer_range=0.5) == behaviour(tiny_moe, memory=10**6)[0] == ids[0]


@pytest.mark.parametrize(("kv", "share"), [(None, 25 / 32), ("q8", 17 / 32)])
def test_integer_kv_takes_less_of_the_store(tiny_dense, kv, share):
    with open_backend(tiny_dense, kv="f16") as wide, open_backend(tiny_dense, kv=kv) as narrow:
        sizes = [sum(map(len, backend.export_pages([0]))) for backend in (wide, narrow)]
    assert sizes[1] / sizes[0] == share


@pytest.mark.parametrize(("weights", "kv"), [(None, "k16v8"), ("q4", "k16v8"), ("stored", "f16")])
def test_attention_multiplies_integers_where_the_weights_do(tiny_dense, weights, kv):
    with open_backend(tiny_dense, weights=weights) as backend:
        assert f"{kv} KV cache" in backend.summary


def test_a_cpu_without_vector_kernels_says_so(tiny_dense, monkeypatch, caplog):
    monkeypatch.setattr(_native, "available_isas", lambda: ["portable"])
    with open_backend(tiny_dense) as backend:
        assert "portable kernels" in backend.summary
    assert "neither AVX2 nor" in caplog.text


def test_too_little_memory_is_refused_before_packing(tiny_dense, cache, monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 200 << 20)
    with pytest.raises(StartupError, match="too little memory: 200M is available"):
        behaviour(tiny_dense)
    assert not cache.exists()


@pytest.fixture(scope="module")
def many_experts(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("many"), "gpt_oss-mxfp4", num_local_experts=128)


def leave_too_little_for_weights(monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: (256 + 3) << 20)


@pytest.mark.slow
def test_weights_larger_than_memory_give_the_same_bits(many_experts, cache, monkeypatch, caplog):
    expected = behaviour(many_experts)
    shutil.rmtree(cache)
    leave_too_little_for_weights(monkeypatch)
    pack, sizes = Packing.pack, []
    monkeypatch.setattr(Packing, "pack", lambda p, *rest: sizes.append(p.size) or pack(p, *rest))
    assert behaviour(many_experts) == expected
    assert "steps will wait for the disk" in caplog.text
    assert max(sizes) < sum(sizes) / 40, "a layer's experts were held at once"


@pytest.mark.slow
def test_weights_larger_than_memory_are_not_read_through(many_experts, cache, monkeypatch):
    leave_too_little_for_weights(monkeypatch)
    first = behaviour(many_experts)
    [file] = cache.iterdir()
    file.write_bytes(file.read_bytes()[64:])  # Its stamp is still in place.
    assert behaviour(many_experts) == first

    digested = []
    monkeypatch.delattr(Packing, "pack")
    monkeypatch.delattr(os, "pread")
    monkeypatch.setattr(
        "rorqual.backends.integrity.blake3",
        lambda data, **options: digested.append(len(data)) or blake3(data, **options),
    )
    assert behaviour(many_experts) == first
    assert 0 < sum(digested) < file.stat().st_size / 100


@pytest.mark.slow
def test_one_bit_counts_in_weights_larger_than_memory(many_experts, cache, monkeypatch):
    leave_too_little_for_weights(monkeypatch)
    first = behaviour(many_experts)
    [file] = cache.iterdir()
    sound, status = file.read_bytes(), file.stat()
    file.write_bytes(sound[:-999] + bytes([sound[-999] ^ 1]) + sound[-998:])
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert behaviour(many_experts) == first
    assert file.read_bytes() == sound


@pytest.mark.slow
def test_weights_that_fit_neither_memory_nor_disk_are_refused(many_experts, cache, monkeypatch):
    leave_too_little_for_weights(monkeypatch)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1 << 20, total=0))
    with pytest.raises(
        StartupError, match=r"do not fit in memory.*need .*1M is free.*RORQUAL_CACHE"
    ):
        behaviour(many_experts)
    assert not list(cache.iterdir())


# Machines share cached KV on the strength of the numerics id. Each row has a digest of the logits,
# and the id. If a change moves either on purpose, raise KERNEL_VERSION and replace the table.
PINNED = {
    (5, SMOLLM2_135M, "q8"): ("c7d559475f03b3a2", "f39c96dd518fdb90cc364e827caeb04a"),
    (5, SMOLLM2_135M, "stored"): ("0ada05f35ff682f0", "35a9a0001a7bcba229c52c8b6eb9343e"),
    (5, SMOLLM2_135M, "q4+q8"): ("e107acff7c1a3bbd", "fe4f65fe73a10c9ebca6e16cf0f4758c"),
    (5, GRANITE_MOE, "q8"): ("4193e13b3afe3db7", "cf29d8a86395316e9b10d210833b155d"),
}


@pytest.mark.slow
@pytest.mark.parametrize(("model", "weights"), [key[1:] for key in PINNED])
def test_bits_are_those_pinned_for_the_kernel_version(model, weights):
    request = request_for([i * i % 9973 for i in range(300)], 4, Sampling(seed=1, top_p=0.9))
    formats = dict(zip(("weights", "kv"), weights.split("+"), strict=False))
    with open_backend(model, **formats) as backend:
        digest = blake3()
        for token in alone(backend, request).tokens:
            digest.update(token.logits + repr(token).encode())
    assert (digest.hexdigest(8), backend.numerics_id) == PINNED[KERNEL_VERSION, model, weights]
