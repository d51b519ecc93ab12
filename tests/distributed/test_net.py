"""S16: only holders of the secret are heard, and only typed messages are built."""

import asyncio
import contextlib
import pickle
import random

import msgspec
import pytest
import zmq
import zmq.asyncio

from rorqual.core.errors import EngineError, StartupError
from rorqual.distributed.messages import Retire, Rows
from rorqual.distributed.rpc import frames
from rorqual.distributed.rpc.client import LostError, RpcClient
from rorqual.distributed.rpc.frames import CALLS, Kind
from rorqual.distributed.rpc.server import RpcServer
from rorqual.distributed.rpc.sockets import Sockets
from rorqual.distributed.secret import Secret, users_secret
from tests.distributed.fleets import until

pytestmark = pytest.mark.usefixtures("quick_beats")

A_CALL = msgspec.msgpack.encode([(Kind.CALL, 1, CALLS.encode(Retire(1)))])
MARKED = b"a text that must not be seen on the wire"


class Callee:
    def __init__(self, rows=(MARKED,)):
        self.calls, self.sent, self._rows = [], 0, rows

    async def __aenter__(self):
        self.sockets = Sockets(Secret(users_secret()))
        self.rpc_server = RpcServer(self.sockets, "127.0.0.1", self._answer)
        return self

    async def __aexit__(self, *exception):
        await self.rpc_server.close()
        self.sockets.close()

    def link(self, address=None):
        return contextlib.closing(RpcClient(self.sockets, address or self.rpc_server.address))

    async def still_answers(self):
        with self.link() as link:
            return await link.finish(Retire(2)) == [Rows(MARKED)]

    async def _answer(self, peer, call):
        self.calls.append(call)
        for data in self._rows:
            self.sent += 1
            yield Rows(data)


async def test_s16_a_peer_with_another_secret_is_not_heard(tmp_path):
    (tmp_path / "secret").write_text("x" * 40)
    async with Callee() as callee:
        strange = Sockets(Secret(tmp_path / "secret"))
        with contextlib.closing(strange), pytest.raises(LostError):
            await RpcClient(strange, callee.rpc_server.address).finish(Retire(1))
        assert await callee.still_answers()
        assert callee.calls == [Retire(2)]


@pytest.mark.parametrize("knows_public_key", [False, True])
async def test_s16_a_peer_without_the_secret_is_not_heard(knows_public_key):
    async with Callee() as callee:
        with zmq.asyncio.Context() as context, context.socket(zmq.DP_ROUTER) as socket:
            socket.linger = 0
            if knows_public_key:
                socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
                socket.curve_serverkey = callee.sockets._callee[0]
            socket.connect(callee.rpc_server.address)
            await socket.send(A_CALL)
            assert not await socket.poll(1000)
        assert await callee.still_answers()
        assert callee.calls == [Retire(2)]


async def test_s16_pickles_and_mangled_frames_are_dropped(tmp_path):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    draw, pickled = random.Random(0), pickle.dumps(Marker())
    bad = [pickled, msgspec.msgpack.encode([(Kind.CALL, 2, pickled)]), b"", b"\x91" * 5000]
    bad += [A_CALL[:n] for n in range(len(A_CALL))] + [draw.randbytes(40) for _ in range(50)]
    async with Callee() as callee:
        with callee.sockets.caller(callee.rpc_server.address) as socket:
            socket.connect(callee.rpc_server.address)
            for data in bad:
                await socket.send(data)
            await socket.send_multipart([A_CALL, A_CALL])
            await until(lambda: callee.rpc_server.malformed == len(bad) + 1)
        assert await callee.still_answers()
        assert callee.calls == [Retire(2)]
    assert not (tmp_path / "ran").exists()


async def test_a_malformed_reply_breaks_the_link(monkeypatch):
    monkeypatch.setattr(frames.REPLIES, "encode", lambda reply: b"\xc1")
    async with Callee() as callee:
        with callee.link() as link, pytest.raises(EngineError, match="malformed"):
            await link.finish(Retire(1))


async def test_nothing_travels_in_the_clear():
    seen = bytearray()

    async def copy(reader, writer):
        with contextlib.closing(writer):
            while data := await reader.read(1 << 16):
                seen.extend(data)
                writer.write(data)

    async def relay(reader, writer):
        port = int(callee.rpc_server.address.rpartition(":")[2])
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    async with Callee() as callee, await asyncio.start_server(relay, "127.0.0.1") as server:
        with callee.link(f"tcp://127.0.0.1:{server.sockets[0].getsockname()[1]}") as link:
            assert await link.finish(Retire(1)) == [Rows(MARKED)]
    assert b"CURVE" in seen
    assert MARKED not in seen
    assert b"Retire" not in seen


async def test_a_slow_reader_slows_its_writer():
    rows = [bytes([n]) * 2 * frames.BULK_BYTES for n in range(50)]
    async with Callee(rows) as callee:
        with callee.link() as link:
            replies = link.call(Retire(1))
            first = await anext(replies)
            await until(lambda: callee.sent > frames.BULK_WINDOW)
            await asyncio.sleep(0.3)
            assert callee.sent == frames.BULK_WINDOW + 1
            assert [first.data] + [each.data async for each in replies] == rows


def test_the_user_s_secret_is_private_and_lasts(tmp_path):
    first = users_secret().read_text()
    assert users_secret().read_text() == first
    assert users_secret().stat().st_mode & 0o077 == 0
    (tmp_path / "short").write_text("hunter2")
    with pytest.raises(StartupError, match="needs 32 or more"):
        Secret(tmp_path / "short")
