"""A stand-in for a GPU's queues: streams that run as late as they may, and captured graphs."""

import threading
from collections import deque
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from rorqual.backends.torch.device import Device
from rorqual.backends.torch.kernels.launching import Kernel


class LateStream:
    def __init__(self):
        self.queue, self.done, self.lock = deque(), 0, threading.RLock()

    def __call__(self, work):
        with self.lock:
            self.queue.append(work)
            return LateEvent(self, self.done + len(self.queue))


@dataclass
class LateEvent:
    stream: LateStream
    number: int

    def query(self):
        return self.stream.done >= self.number

    def wait(self):
        with self.stream.lock:
            while not self.query():
                self.stream.queue.popleft()()
                self.stream.done += 1

    synchronize = wait


class Graph(TorchDispatchMode):
    """Like CUDA's, it keeps each operation with its addresses and numbers, and no Python."""

    def __init__(self, work):
        super().__init__()
        self.nodes, self.launches, launch = [], 0, Kernel.__call__

        def note(*arguments, **named):
            self.nodes.append(lambda: launch(*arguments, **named))
            with _disable_current_modes():
                self.nodes[-1]()

        Kernel.__call__ = note
        try:
            with self:
                work()
        finally:
            Kernel.__call__ = launch

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        if function._schema.is_mutable:
            self.nodes.append(lambda: function(*args, **kwargs or {}))
        elif not function.is_view:
            assert isinstance(out, torch.Tensor), f"{function} reads the device"
            self.nodes.append(lambda: out.copy_(function(*args, **kwargs or {})))
        return out

    def __call__(self):
        self.launches += 1
        for node in self.nodes:
            node()


class Queued(Device):
    def __init__(self, device):
        super().__init__(device.where, device.kernels)
        self.streams, self.graphs = [], []

    @property
    def launches(self):
        return sum(graph.launches for graph in self.graphs)

    def new_stream(self):
        self.streams.append(LateStream())
        return self.streams[-1]

    def capturing(self):
        def capture(work):
            self.graphs.append(Graph(work))
            return self.graphs[-1]

        return capture if self.same_bits else None
