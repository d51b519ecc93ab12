"""Ranks on one host: Unix sockets for messages, and shared memory for rows."""

import contextlib
import mmap
import os
import socket
import struct
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np

from rorqual.backends.expert_parallel.communicator import Boxes, ExchangeBuffers
from rorqual.backends.expert_parallel.rank import Rank

_HELLO = struct.Struct("<II")  # The rank that calls, and what the socket is for.
_LENGTH = struct.Struct("<Q")
_MESSAGES, _STEPS = _USES = range(2)


class SharedMemoryCommunicator:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._sockets: dict[tuple[int, int], socket.socket] = {}
        try:
            self._connect_all(Path(rank.init_method), time.monotonic() + rank.timeout)
        except BaseException:
            self.close()
            raise

    def send(self, rank: int, message: bytes) -> None:
        self._sockets[rank, _MESSAGES].sendall(_LENGTH.pack(len(message)) + message)

    def receive(self, rank: int) -> bytes:
        peer = self._sockets[rank, _MESSAGES]
        return _read(peer, *_LENGTH.unpack(_read(peer, _LENGTH.size)))

    def buffers(self, sizes: Sequence[int]) -> ExchangeBuffers:
        """Map memory that has no name, so that it ends with the last rank. It is taken lazily."""
        index, ranks = self._rank.index, self._rank.world_size
        pitches = [size + -size % mmap.PAGESIZE for size in sizes]
        with self._shared_file(total := ranks * ranks * sum(pitches)) as file:
            memory = np.frombuffer(mmap.mmap(file.fileno(), total), np.uint8)
        legs = np.split(memory, [ranks * ranks * pitches[0]])
        squares = [leg.reshape(ranks, ranks, -1) for leg in legs]  # [from, to]
        outboxes: Boxes = [list(square[index]) for square in squares]
        inboxes: Boxes = [list(square[:, index]) for square in squares]
        sockets = [self._sockets[other, _STEPS].fileno() for other in self._rank.others]
        return ExchangeBuffers(outboxes, inboxes, sockets=sockets)

    def sever(self) -> None:
        for each in self._sockets.values():
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        for each in self._sockets.values():
            each.close()

    def _connect_all(self, folder: Path, deadline: float) -> None:
        """Connect to every other rank. Each calls those before it."""
        index, ranks = self._rank.index, self._rank.world_size
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(folder / str(index)))
            listener.listen(len(_USES) * ranks)
            for other in range(index):
                for use in _USES:
                    peer = self._sockets[other, use] = _connect(folder / str(other), deadline)
                    peer.sendall(_HELLO.pack(index, use))
            while len(self._sockets) < len(_USES) * (ranks - 1):
                listener.settimeout(max(deadline - time.monotonic(), 1e-3))
                peer, _ = listener.accept()
                other, use = _HELLO.unpack(_read(peer, _HELLO.size))
                self._sockets[other, use] = peer

    def _shared_file(self, size: int) -> IO[bytes]:
        if self._rank.index:
            _, descriptors, _, _ = socket.recv_fds(self._sockets[0, _STEPS], 1, 1)
            if not descriptors:
                raise ConnectionError("rank 0 is gone")
            return os.fdopen(descriptors[0], "r+b")
        file = _nameless_file()
        file.truncate(size)
        for other in self._rank.others:
            socket.send_fds(self._sockets[other, _STEPS], [b"m"], [file.fileno()])
        return file


def _nameless_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):  # Unlike /dev/shm, it has no small cap in a container.
        return os.fdopen(os.memfd_create("rorqual-buffers"), "r+b")
    return tempfile.TemporaryFile()


def _connect(path: Path, deadline: float) -> socket.socket:
    while True:
        peer = socket.socket(socket.AF_UNIX)
        if peer.connect_ex(str(path)) == 0:
            return peer
        peer.close()
        if time.monotonic() > deadline:
            raise TimeoutError("timed out")
        time.sleep(0.01)


def _read(peer: socket.socket, count: int) -> bytes:
    data = bytearray()
    while len(data) < count:
        if not (piece := peer.recv(count - len(data))):
            raise ConnectionError("the connection was closed")
        data += piece
    return bytes(data)
