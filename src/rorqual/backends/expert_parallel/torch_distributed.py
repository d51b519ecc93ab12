"""Ranks on any hosts, over torch.distributed: Gloo for messages and CPUs, NCCL for GPUs.

Groups are made directly, not through the process-wide default group, so that a process may leave
one and join another.
"""

import contextlib
import os
import socket
import struct
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import torch
import torch.distributed

from rorqual.backends.expert_parallel.communicator import Boxes, Bytes, ExchangeBuffers
from rorqual.backends.expert_parallel.rank import Rank

distributed: Any = torch.distributed  # Its stubs lack the constructors that take options.

_FOR_EVER = timedelta(days=36500)
_FRAME = struct.Struct("<Q56s")  # A message's length and its start, which is all of most.
_MESSAGE, _NEVER_SENT = range(2)  # Tags.
_HEADER = 16  # Bytes before a payload: its length, and that of its sender's longest.


class TorchCommunicator:
    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self._timeout = timedelta(seconds=rank.timeout)
        self._store = _open_store(rank, self._timeout)
        self._gloo: list[Any] = []
        self._nccl: list[Any] = []
        self._messages = self.group("messages")

    def group(self, name: str, device: torch.device | None = None) -> Any:
        """Make a further process group, for tensors on that device. All ranks call it together."""
        store = distributed.PrefixStore(name, self._store)
        place = (store, self.rank.index, self.rank.world_size)
        if device is not None and device.type == "cuda":
            if self.rank.bind in ("127.0.0.1", "::1"):  # NCCL would prefer any other interface.
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            options = distributed.ProcessGroupNCCL.Options()
            options._timeout = self._timeout
            self._nccl.append(distributed.ProcessGroupNCCL(*place, options))
            return self._nccl[-1]
        options = distributed.ProcessGroupGloo._Options()
        options._devices = [distributed.ProcessGroupGloo.create_device(hostname=self.rank.bind)]
        options._timeout, options._threads = self._timeout, 1
        self._gloo.append(distributed.ProcessGroupGloo(*place, options))
        return self._gloo[-1]

    def send(self, rank: int, message: bytes) -> None:
        for piece in (_FRAME.pack(len(message), message), message[_FRAME.size - 8 :]):
            if piece:
                tensor = torch.frombuffer(bytearray(piece), dtype=torch.uint8)
                self._messages.send([tensor], rank, _MESSAGE).wait(self._timeout)

    def receive(self, rank: int) -> bytes:
        length, start = _FRAME.unpack(self._receive(rank, _FRAME.size))
        rest = self._receive(rank, length - len(start)) if length > len(start) else b""
        return bytes(start[:length] + rest)

    def buffers(self, sizes: Sequence[int]) -> ExchangeBuffers:
        outboxes, inboxes = (
            [list(np.zeros((self.rank.world_size, size), np.uint8)) for size in sizes]
            for _ in range(2)
        )
        for sent, received in zip(outboxes, inboxes, strict=True):
            received[self.rank.index] = sent[self.rank.index]
        return ExchangeBuffers(
            outboxes, inboxes, _AllToAll(self.group("buffers"), self.rank, outboxes, inboxes)
        )

    def sever(self) -> None:
        for group in self._nccl:
            group.abort()
        # Gloo's abort does nothing, but a wait that times out closes all of a group's connections.
        for group in self._gloo:
            for other in self.rank.others:  # Some may be closed already, and fail at once.
                with contextlib.suppress(RuntimeError):
                    group.recv([torch.empty(1)], other, _NEVER_SENT).wait(timedelta(milliseconds=1))

    def close(self) -> None:
        self._gloo, self._nccl = [], []
        self.__dict__.pop("_messages", None)
        self.__dict__.pop("_store", None)  # On rank 0, this frees the port.

    def _receive(self, rank: int, count: int) -> bytes:
        tensor = torch.empty(count, dtype=torch.uint8)
        self._messages.recv([tensor], rank, _MESSAGE).wait(_FOR_EVER)
        return tensor.numpy().tobytes()


class _AllToAll:
    """Exchanges the boxes in one collective for each leg, unless they have suddenly grown.

    Where lengths are not known, all payloads travel at one size, a little above the longest of the
    last time. Their headers tell every rank alike whether a second collective must follow.
    """

    def __init__(self, group: Any, rank: Rank, outboxes: Boxes, inboxes: Boxes) -> None:
        self._group, self._rank, self._outboxes, self._inboxes = group, rank, outboxes, inboxes
        self._room = 0
        self.collectives = 0

    def __call__(self, leg: int, sent: list[int], expected: list[int]) -> None:
        sent[self._rank.index] = 0
        payloads = [box[:length] for box, length in zip(self._outboxes[leg], sent, strict=True)]
        if expected:
            expected[self._rank.index] = 0
            self._swap(
                payloads, [box[:n] for box, n in zip(self._inboxes[leg], expected, strict=True)]
            )
        else:
            self._swap_unannounced(payloads, self._inboxes[leg])

    def _swap_unannounced(self, payloads: list[Bytes], inboxes: list[Bytes]) -> None:
        room, ranks = self._room, self._rank.world_size
        out, into = np.zeros((2, ranks, _HEADER + room), np.uint8)
        out[:, :_HEADER].view(np.int64)[:] = [(len(p), max(map(len, payloads))) for p in payloads]
        for row, payload in zip(out, payloads, strict=True):
            row[_HEADER : _HEADER + len(payload)] = payload[:room]
        self._all_to_all(into, out, [], [])
        lengths, longest = into[:, :_HEADER].view(np.int64).T.tolist()
        arriving = [box[:length] for box, length in zip(inboxes, lengths, strict=True)]
        for row, payload in zip(into, arriving, strict=True):
            payload[:room] = row[_HEADER : _HEADER + len(payload)]
        if max(longest) > room:
            self._swap([each[room:] for each in payloads], [each[room:] for each in arriving])
        self._room = max(max(longest) * 5 // 4, room * 3 // 4) // 8 * 8 + 8

    def _swap(self, payloads: list[Bytes], arriving: list[Bytes]) -> None:
        lengths = [len(each) for each in arriving]
        into = np.empty(sum(lengths), np.uint8)
        self._all_to_all(into, np.concatenate(payloads), lengths, [len(each) for each in payloads])
        for payload, piece in zip(arriving, np.split(into, np.cumsum(lengths)), strict=False):
            payload[:] = piece

    def _all_to_all(self, into: Bytes, out: Bytes, expected: list[int], sent: list[int]) -> None:
        self.collectives += 1
        self._group.alltoall_base(
            torch.from_numpy(into), torch.from_numpy(out), expected, sent
        ).wait()


def _open_store(rank: Rank, timeout: timedelta) -> Any:
    address = urlsplit(rank.init_method)
    if address.scheme != "tcp":
        store = distributed.FileStore(str(Path(rank.init_method) / "store"), rank.world_size)
        store.set_timeout(timeout)
        return store
    host, port, listener = address.hostname or "", address.port or 0, None
    if rank.index == 0:  # Left to itself, the store would listen on every interface.
        family = socket.AF_INET6 if ":" in rank.bind else socket.AF_INET
        listener = socket.create_server((rank.bind, port), family=family).detach()
    return distributed.TCPStore(
        host, port, rank.world_size, rank.index == 0, timeout, master_listen_fd=listener
    )
