"""Stores that released versions wrote must open, verify and read whole, for ever.

Never change or remake a folder in `released/`. A new format version adds one, by `write_sample`.
"""

import shutil
import struct
from pathlib import Path

import pytest
from blake3 import blake3
from xxhash import xxh3_128_digest

from rorqual.core.options import StoreOptions
from rorqual.core.request import Scope
from rorqual.store import record
from rorqual.store.catalog import Catalog
from rorqual.store.faults import Faults
from rorqual.store.keys import FORMAT_VERSION, record_name
from rorqual.store.store import Geometry, Store
from rorqual.store.tiers import open_tier

RELEASED = Path(__file__).parent / "released"
KEY_FILE = RELEASED / "key.txt"
BLOCK, LAYERS = 32, (24, 40)
# Each block claims 2 MiB, so that four of them make a record.
GEOMETRY = Geometry("fixed-test-numerics", BLOCK, 2 << 20)
CENTURY = 100 * 365 * 24 * 3600

TRUNK = list(range(7 * BLOCK))
CHAINS = [
    (Scope(), TRUNK[: 3 * BLOCK], None),
    (Scope(), TRUNK, None),
    (Scope(), TRUNK[: 2 * BLOCK] + [100_000] * 3 * BLOCK, None),
    (Scope("équipe", "salt"), TRUNK[: 2 * BLOCK], None),
    (Scope("sealed"), TRUNK[: 5 * BLOCK], KEY_FILE),
]
NOTES = [
    (Scope("équipe", "salt"), b"name", b"value", None),
    (Scope("sealed"), b"\xff", b"", KEY_FILE),
]


def content(tokens, first, end):
    """Stands in for KV: each layer of each block is a hash of the tokens up to there."""
    seeds = [repr(tokens[: (block + 1) * BLOCK]).encode() for block in range(first, end)]
    return [b"".join(blake3(seed + b"%d" % size).digest(size) for seed in seeds) for size in LAYERS]


def open_store(folder, key_file):
    return Store.open(StoreOptions(locations=(str(folder),), key_file=key_file))


def write_sample(folder):
    for scope, tokens, key_file in CHAINS:
        store = open_store(folder, key_file)
        store.save(GEOMETRY, scope, tokens, lambda a, b, t=tokens: content(t, a, b), CENTURY, 0)
        store.close()
    for scope, name, value, key_file in NOTES:
        store = open_store(folder, key_file)
        store.metadata.put(scope, name, value, CENTURY)
        store.close()


@pytest.fixture(params=[*(f"v{n + 1}" for n in range(FORMAT_VERSION)), "written now"])
def folder(request, tmp_path):
    if request.param == "written now":
        write_sample(tmp_path / "store")
        return tmp_path / "store"
    return shutil.copytree(RELEASED / request.param, tmp_path / "store")


def test_every_chain_reads_whole(folder):
    for scope, tokens, key_file in CHAINS:
        store = open_store(folder, key_file)
        lookup = store.look_up(GEOMETRY, scope, tokens, patience=600)
        lookup.done.result()
        assert lookup.extents[-1].end * BLOCK == len(tokens)
        for extent in lookup.extents:
            sections = extent.tier_io.read(extent, extent.first)
            assert sections == content(tokens, extent.first, extent.end)
        store.close()


def test_every_note_is_found(folder):
    for scope, name, value, key_file in NOTES:
        store = open_store(folder, key_file)
        assert store.metadata.get(scope, name, CENTURY) == value
        store.close()


def test_every_record_verifies_without_a_key_and_is_indexed(folder):
    tier = open_tier(str(folder))
    listed = list(tier.list("records/"))
    headers = [record.verify(tier.get(found.name), found.name)[0] for found in listed]
    assert sorted(len(header.keys) for header in headers) == [1, 1, 1, 1, 1, 2, 2, 3, 3, 4]
    assert sum(header.salt is not None for header in headers) == 3

    faults = Faults("test")
    catalog = Catalog(tier, faults, size=None, daily_writes=None, background=False)
    assert catalog.prune()
    assert (catalog.stored_records, catalog.stored_bytes) == (10, sum(f.size for f in listed))
    assert faults.counts().keys() <= {"index"}
    catalog.close()


def test_the_documented_layout_is_enough_to_read_a_record(folder):
    """It follows docs/store.md, and uses none of the store's code but the path."""

    def digest(*fields):
        return blake3(b"".join(struct.pack("<I", len(f)) + f for f in fields)).digest(16)

    tenant = digest(b"rorqual tenant", "équipe".encode())
    fields = (struct.pack("<II", 1, 32), b"fixed-test-numerics", "équipe".encode(), b"salt", b"")
    root = digest(b"rorqual kv", *fields)
    first = blake3(root + struct.pack("<32I", *range(32))).digest(16)
    second = blake3(first + struct.pack("<32I", *range(32, 64))).digest(16)
    data = (folder / record_name(tenant, first)).read_bytes()

    assert struct.unpack_from("<8sHBBIII", data) == (b"RORQUAL\0", 1, 1, 0, 0, 2, 2)
    assert data[32:104] == struct.pack("<Q", CENTURY) + tenant + bytes(16) + first + second
    sections = content(TRUNK, 0, 2)
    table = b"".join(struct.pack("<Q", len(s)) + xxh3_128_digest(s) for s in sections)
    assert data[104:] == table + xxh3_128_digest(data[:152]) + b"".join(sections)

    key = digest(b"rorqual note", struct.pack("<I", 1), "équipe".encode(), b"salt", b"", b"name")
    data = (folder / record_name(tenant, key)).read_bytes()
    assert struct.unpack_from("<8sHBBIII", data) == (b"RORQUAL\0", 1, 2, 0, 0, 1, 1)
    assert data[72:88] + data[128:] == key + b"value"
