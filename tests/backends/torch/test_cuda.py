"""The calls to CUDA that only go wrong on a GPU, against stand-ins that keep PyTorch's rules."""

import threading
import weakref
from contextlib import nullcontext

import pytest
import torch
from triton.runtime._async_compile import active_mode

from rorqual.backends.torch.device import Cuda, Device


@pytest.fixture
def second_gpu(interpreter):
    device = Cuda.__new__(Cuda)
    Device.__init__(device, torch.device("cuda:1"), interpreter.kernels)
    return device


def test_kernels_are_compiled_on_threads_that_see_the_same_gpu(second_gpu, monkeypatch):
    current = threading.local()
    monkeypatch.setattr(torch.cuda, "set_device", lambda where: setattr(current, "gpu", where))
    with second_gpu.compiling():
        seen = active_mode.get().executor.submit(lambda: getattr(current, "gpu", None))
    assert seen.result() == second_gpu.where


def test_a_capture_that_runs_out_of_memory_leaves_the_pool_usable(second_gpu, monkeypatch):
    class Graph:
        def capture_begin(self, pool, capture_error_mode):
            assert not pool or any(user() for user in pool), "the pool has lost its last graph"
            pool.append(weakref.ref(self))

        def capture_end(self):
            pass

        def replay(self):
            return "replayed"

    def too_large():
        raise torch.OutOfMemoryError

    stand_ins = {"CUDAGraph": Graph, "graph_pool_handle": list, "stream": nullcontext}
    for name, stand_in in (stand_ins | {"Stream": lambda *_, **__: None}).items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    capture = second_gpu.capturing()
    with pytest.raises(torch.OutOfMemoryError):
        capture(too_large)
    assert capture(lambda: None)() == "replayed"
