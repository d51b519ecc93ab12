import pytest

from rorqual.store import store
from tests.driving import open_backend
from tests.store.serving import SEGMENT, Host


@pytest.fixture(scope="package")
def backends(tiny_dense):
    with open_backend(tiny_dense, threads=1) as one, open_backend(tiny_dense, threads=1) as other:
        yield one, other


@pytest.fixture
def host(backends, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "RECORD_BYTES", SEGMENT * backends[0].block_bytes["kv"])
    return Host(*backends, tmp_path / "store")
