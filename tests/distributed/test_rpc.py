"""The RPC on both transports. Only holders of the secret are heard, and only in typed messages."""

import asyncio
import contextlib
import pickle
import random
import resource
import tempfile

import msgspec
import pytest
import zmq
import zmq.asyncio

from rorqual.core.errors import EngineError, OverloadedError, StartupError
from rorqual.distributed.messages import Embedding, Retire
from rorqual.distributed.rpc import protocol
from rorqual.distributed.rpc.client import LostError, RpcClient
from rorqual.distributed.rpc.curve import CurveTransport
from rorqual.distributed.rpc.local import LocalTransport
from rorqual.distributed.rpc.protocol import CALLS, Kind
from rorqual.distributed.rpc.server import RpcServer
from rorqual.distributed.secret import Secret, users_secret
from tests.distributed.fleets import QUICK_BEATS, until

both_transports = pytest.mark.parametrize("local", [False, True], ids=["curve", "local"])

A_CALL = msgspec.msgpack.encode([(Kind.CALL, 1, CALLS.encode(Retire(1)))])
MARKED = b"a text that must not be seen on the wire"


class Callee:
    def __init__(self, rows=(MARKED,), local=False):
        self.calls, self.sent, self._rows, self._local = [], 0, rows, local

    async def __aenter__(self):
        self._folder = tempfile.TemporaryDirectory()
        if self._local:
            self.transport = LocalTransport(self._folder.name, QUICK_BEATS)
        else:
            self.transport = CurveTransport(Secret(users_secret()), heartbeat=QUICK_BEATS)
        self.rpc_server = RpcServer(self.transport, self._answer)
        return self

    async def __aexit__(self, *exception):
        await self.rpc_server.close()
        self.transport.close()
        self._folder.cleanup()

    def client(self, address=None):
        return contextlib.closing(RpcClient(self.transport, address or self.rpc_server.address))

    async def still_answers(self):
        with self.client() as client:
            return await client.finish(Retire(2)) == [Embedding(MARKED)]

    async def _answer(self, peer, call):
        self.calls.append(call)
        for data in self._rows:
            self.sent += 1
            yield Embedding(data)


async def test_a_peer_with_another_secret_is_not_heard(tmp_path):
    (tmp_path / "secret").write_text("x" * 40)
    async with Callee() as callee:
        strange = CurveTransport(Secret(tmp_path / "secret"), heartbeat=QUICK_BEATS)
        with contextlib.closing(strange), pytest.raises(LostError):
            await RpcClient(strange, callee.rpc_server.address).finish(Retire(1))
        assert await callee.still_answers()
        assert callee.calls == [Retire(2)]


@pytest.mark.parametrize("knows_public_key", [False, True])
@pytest.mark.slow
async def test_a_peer_without_the_secret_is_not_heard(knows_public_key):
    async with Callee() as callee:
        with zmq.asyncio.Context() as context, context.socket(zmq.DEALER) as socket:
            socket.linger = 0
            if knows_public_key:
                socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
                socket.curve_serverkey = callee.transport._server_keys[0]
            socket.connect(callee.rpc_server.address)
            await socket.send(A_CALL)
            assert not await socket.poll(1000)
        assert await callee.still_answers()
        assert callee.calls == [Retire(2)]


@both_transports
async def test_pickles_and_mangled_frames_are_dropped(tmp_path, local):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    draw, pickled = random.Random(0), pickle.dumps(Marker())
    bad = [pickled, msgspec.msgpack.encode([(Kind.CALL, 2, pickled)]), b"", b"\x91" * 5000]
    bad += [A_CALL[:n] for n in range(len(A_CALL))] + [draw.randbytes(40) for _ in range(50)]
    async with Callee(local=local) as callee:
        with callee.client() as client:
            for data in bad:
                client._connection.send(data)
            if not local:
                await client._connection._socket.send_multipart([A_CALL, A_CALL])
            await until(lambda: callee.rpc_server.malformed == len(bad) + (not local))
        assert await callee.still_answers()
        assert callee.calls == [Retire(2)]
    assert not (tmp_path / "ran").exists()


@both_transports
async def test_a_malformed_reply_breaks_the_client(monkeypatch, local):
    monkeypatch.setattr(protocol.REPLIES, "encode", lambda reply: b"\xc1")
    async with Callee(local=local) as callee:
        with callee.client() as client, pytest.raises(EngineError, match="malformed"):
            await client.finish(Retire(1))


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
        with callee.client(f"tcp://127.0.0.1:{server.sockets[0].getsockname()[1]}") as client:
            assert await client.finish(Retire(1)) == [Embedding(MARKED)]
    assert b"CURVE" in seen
    assert MARKED not in seen
    assert b"Retire" not in seen


@both_transports
async def test_a_slow_reader_slows_its_writer(local):
    rows = [bytes([n]) * 2 * protocol.BULK_BYTES for n in range(50)]
    async with Callee(rows, local) as callee:
        with callee.client() as client:
            replies = client.call(Retire(1))
            first = await anext(replies)
            await until(lambda: callee.sent > protocol.BULK_WINDOW)
            await asyncio.sleep(0.3)
            assert callee.sent == protocol.BULK_WINDOW + 1
            assert [first.data] + [each.data async for each in replies] == rows


@both_transports
async def test_a_server_that_closes_ends_its_calls_and_takes_no_more(local):
    async with Callee([bytes(2 * protocol.BULK_BYTES)] * 50, local) as callee:
        with callee.client() as client:
            await anext(replies := client.call(Retire(1)))
            await callee.rpc_server.close()
            with pytest.raises(LostError):
                [each async for each in replies]
        with pytest.raises(LostError):
            await callee.still_answers()


async def test_a_local_client_that_leaves_ends_its_calls():
    async with Callee([bytes(2 * protocol.BULK_BYTES)] * 50, local=True) as callee:
        with callee.client() as client:
            await anext(replies := client.call(Retire(1)))
            [peer] = callee.rpc_server._peers.values()
        await until(lambda: not peer.calls)
        assert callee.sent < 50
        await replies.aclose()


async def test_a_client_that_is_out_of_descriptors_does_not_take_the_worker_for_lost():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    async with Callee(local=True) as callee:
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            with pytest.raises(OverloadedError):
                await callee.still_answers()
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert await callee.still_answers()


def test_the_user_s_secret_is_private_and_lasts(tmp_path):
    first = users_secret().read_text()
    assert users_secret().read_text() == first
    assert users_secret().stat().st_mode & 0o077 == 0
    (tmp_path / "short").write_text("hunter2")
    with pytest.raises(StartupError, match="needs 32 or more"):
        Secret(tmp_path / "short")
