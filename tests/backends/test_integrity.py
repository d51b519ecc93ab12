"""Files of weights that change while they are in use, or between starts."""

import asyncio
import hashlib
import os
import shutil
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from rorqual.backends.cpu.shard import CpuShard
from rorqual.backends.integrity import check_downloads
from rorqual.backends.step import Chunk, LogitsRequest, Step
from rorqual.backends.torch.device import open_device
from rorqual.backends.torch.weights import Weights
from rorqual.backends.tracer import find, trace
from rorqual.backends.weights import Matrix, Tensor
from rorqual.core.errors import EngineError, StartupError
from rorqual.core.events import Prefilled, Token
from rorqual.core.options import EngineOptions, StoreOptions
from rorqual.core.request import Sampling
from rorqual.engine import Engine
from rorqual.models import Checkpoint
from rorqual.store.store import Store
from tests.driving import open_backend, random_tokens, request_for
from tests.models.v41.tiny import write_v41
from tests.parallel.ranks import OPTIONS, network, open_ranks, serve, served_alone

STEP = Step([Chunk([3], 0, [0], [0])], [LogitsRequest(0, Sampling(temperature=0))])
CHANGED = "changed while they were in use"
BACKENDS = pytest.mark.parametrize("options", [{}, {"backend": "torch", "device": "cpu"}], ids=str)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RORQUAL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "weights"


def flip(path, offset=None, count=1):
    """Change bytes in place, by default in the middle of the file."""
    with path.open("r+b") as file:
        offset = path.stat().st_size // 2 if offset is None else offset
        old = os.pread(file.fileno(), count, offset)
        os.pwrite(file.fileno(), bytes(byte ^ 1 for byte in old), offset)


def flip_and_set_the_time_back(path):
    status = path.stat()
    flip(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_kv_from_changed_weights_is_neither_served_nor_stored(tiny_dense, cache, tmp_path):
    def open_engine():
        store = Store.open(StoreOptions(locations=(str(tmp_path / "store"),)))
        return closing(Engine.open(network(tiny_dense), EngineOptions(**OPTIONS), store))

    async def events(engine):
        return [event async for event in engine.generate(request)]

    request = request_for(random_tokens(200))
    [expected] = served_alone(tiny_dense, [request])
    with open_engine() as engine:
        flip(next(cache.iterdir()), count=20_000)
        with pytest.raises(EngineError, match=CHANGED):
            serve([engine], [request])
        assert CHANGED in engine.failure.result(timeout=60)
    with open_engine() as engine:
        after = asyncio.run(events(engine))
    assert [each.cached_tokens for each in after if isinstance(each, Prefilled)] == [0]
    assert [each for each in after if isinstance(each, Token)] == expected


@pytest.mark.parametrize("change", [flip, flip_and_set_the_time_back, lambda f: os.truncate(f, 0)])
def test_nothing_leaves_a_back_end_whose_weights_changed(tiny_dense, cache, change):
    with open_backend(tiny_dense) as backend:
        [file] = cache.iterdir()
        sound = file.read_bytes()
        change(file)
        with pytest.raises(EngineError, match=CHANGED):
            backend.launch(STEP)
        file.write_bytes(sound)
        with pytest.raises(EngineError, match=CHANGED):
            backend.export_pages([0])


def test_a_change_in_the_middle_of_a_step_fails_it(tiny_dense, cache):
    with open_backend(tiny_dense) as backend:
        launched = backend.launch(STEP)
        flip(next(cache.iterdir()))
        with pytest.raises(EngineError, match=CHANGED):
            launched.wait()


def test_an_encoder_whose_weights_changed_gives_no_rows_and_ends_the_steps(tiny_dense, cache):
    matrix = Checkpoint.open(str(tiny_dense)).linear(128, {"model.layers.0.mlp.up_proj": 192})
    with open_backend(tiny_dense) as backend:
        models = set(cache.iterdir())
        encoder = SimpleNamespace(
            forward=lambda ops: [ops.linear(ops.input_embeddings(128), matrix)]
        )
        runner = backend.load_encoder(encoder, 8)
        flip(*set(cache.iterdir()) - models)
        with pytest.raises(EngineError, match=CHANGED):
            runner.run([0], np.ones((1, 128)))
        with pytest.raises(EngineError, match=CHANGED):
            backend.launch(STEP)


def test_other_starts_and_an_emptied_cache_do_a_running_server_no_harm(tiny_dense, cache):
    with open_backend(tiny_dense) as backend:
        expected = backend.launch(STEP).wait().tokens
        with open_backend(tiny_dense):
            assert backend.launch(STEP).wait().tokens == expected
        shutil.rmtree(cache.parent)
        assert backend.launch(STEP).wait().tokens == expected


def test_a_rank_copies_no_expert_from_a_changed_file(tiny_moe, cache, monkeypatch):
    prepare = CpuShard.prepare

    def damage_and_prepare(shard, layer, placement):
        flip(next(cache.iterdir()), 0)
        prepare(shard, layer, placement)

    monkeypatch.setattr(CpuShard, "prepare", damage_and_prepare)
    with pytest.raises((EngineError, StartupError), match=CHANGED), open_ranks(tiny_moe, 2):
        pass


@pytest.mark.slow
@BACKENDS
def test_every_row_of_an_ngram_table_counts(tmp_path, options, monkeypatch):
    folder = write_v41(tmp_path, engram_num_embeddings=[5000, 870])
    table = Checkpoint.open(str(folder)).find_stored("layers.1.engram.embed.weight")
    with open_backend(folder, memory=2**24, **options) as backend:
        flip(table.file, table.offset + 33)
        with pytest.raises(EngineError, match=CHANGED):
            backend.launch(STEP).wait()
    with open_backend(folder, memory=2**24, **options) as changed:
        assert changed.numerics_id != backend.numerics_id
    monkeypatch.delattr(os, "pread")  # Later starts do not read the tables through.
    with open_backend(folder, memory=2**24, **options) as again:
        assert again.numerics_id == changed.numerics_id


def test_what_torch_reads_late_must_be_what_it_digested(tiny_moe, tmp_path):
    """Experts are read when they move to a rank, and vectors at their first use."""
    folder = shutil.copytree(tiny_moe, tmp_path / "model")
    graph, _ = trace(network(folder).forward)
    experts = next(each for each in find(Matrix, graph) if each.experts > 1)
    gain = find(Tensor, graph)[0]
    weights = Weights(open_device("cpu", 0))
    weights.digest(graph)
    for tensor in (experts.parts[0], gain):
        flip(tensor.file, tensor.offset)
    weights.read(experts, [1, 2])
    with pytest.raises(StartupError, match=CHANGED):
        weights.read(experts, [0])
    with pytest.raises(StartupError, match=CHANGED):
        weights.vector(gain)


@BACKENDS
def test_one_bit_counts_in_a_download(tiny_dense, tmp_path, options):
    folder = shutil.copytree(tiny_dense, tmp_path / "models--a--b" / "snapshots" / "main")
    file = folder / "model.safetensors"
    blob = folder.parents[1] / "blobs" / hashlib.sha256(file.read_bytes()).hexdigest()
    blob.parent.mkdir()
    file.symlink_to(file.rename(blob))
    with open_backend(folder, memory=2**24, **options):
        pass
    flip(blob, blob.stat().st_size - 998)
    with pytest.raises(StartupError, match=r"model\.safetensors is damaged"):
        open_backend(folder, memory=2**24, **options)


def test_a_download_is_read_once_for_each_id_and_by_its_repositorys_name(tmp_path, monkeypatch):
    repository, shared = tmp_path / "models--a--b", tmp_path / "blobs" / ("f" * 64)
    blob = repository / "blobs" / hashlib.sha256(b"weights").hexdigest()
    file = repository / "snapshots" / "main" / "model.safetensors"
    for each in (shared, blob, file):
        each.parent.mkdir(parents=True)
    shared.write_bytes(b"weights")
    blob.symlink_to(shared)
    file.symlink_to(f"../../blobs/{blob.name}")
    check_downloads([file], "an id")
    # The disk now gives other bytes, though nothing was written.
    monkeypatch.setattr("rorqual.backends.integrity._digest_file", lambda *_: b"rot")
    monkeypatch.setattr(hashlib, "file_digest", lambda *_: hashlib.sha256(b"rot"))
    check_downloads([file], "an id")
    with pytest.raises(StartupError, match=f"delete {shared}"):
        check_downloads([file], "the id of those bytes")
