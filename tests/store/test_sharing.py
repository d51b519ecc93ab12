import threading
from contextlib import closing

from rorqual.core.options import StoreOptions
from rorqual.core.request import Scope
from rorqual.store.store import Geometry, SharedStore, Store

GEOMETRY = Geometry("model", block_tokens=4, block_bytes=8)


def test_an_engine_that_closes_finishes_its_writes_and_leaves_the_store_open(tmp_path):
    def save(store, token):
        def pages(first, end):
            slow.wait()
            return [memoryview(bytes(8 * (end - first)))]

        [write] = store.save(GEOMETRY, Scope(), [token] * 4, pages, None, 0)
        return write

    slow = threading.Event()
    with closing(Store.open(StoreOptions(locations=(str(tmp_path),)))) as store:
        write = save(shared := SharedStore(store), 1)
        threading.Timer(0.05, slow.set).start()
        shared.close()
        assert write.result(timeout=0)
        assert save(SharedStore(store), 2).result(timeout=30)
        assert (shared.stats(), store.stats()[0].written_bytes > 0) == ([], True)
