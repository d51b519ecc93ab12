"""Network namespaces with no way out. Ray runs only in these, since it probes cloud metadata."""

import asyncio
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import pytest

UNSHARE = ["unshare", "--map-root-user", "--net"]
HUB = "10.0.0.1"


def need_namespaces():
    if subprocess.run(" ".join([*UNSHARE, "ip link"]), shell=True, capture_output=True).returncode:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("this needs network namespaces, and the command `ip`")


class PrivateNetwork:
    """A namespace that has only loopback. Put `within` before a command to run it there."""

    def __init__(self, stack, pid):
        self.within = ["nsenter", "--target", str(pid), "--user", "--net", "--preserve-credentials"]
        self._stack = stack

    def expose(self, port):
        """Give a port of our own loopback that leads to this port of the namespace's."""
        with socket.create_server(("127.0.0.1", 0)) as outside:
            command = [*self.within, sys.executable, "-P", __file__, str(port)]
            forwarder = self._stack.enter_context(subprocess.Popen(command, stdin=outside))
            self._stack.callback(forwarder.kill)
            return outside.getsockname()[1]


@contextmanager
def private_network():
    need_namespaces()
    command = [*UNSHARE, "sh", "-c", "ip link set lo up && echo up && exec cat"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes) as holder, ExitStack() as stack:
        assert holder.stdout.readline() == b"up\n"
        yield PrivateNetwork(stack, holder.pid)


def run_on_a_hub(module, log, *arguments):
    """Run a module of the tests in a namespace of its own, which others can be plugged into."""
    from tests.distributed.processes import started  # This file is also run alone, as a forwarder.

    need_namespaces()
    command = [*UNSHARE, sys.executable, "-m", module, *arguments]
    with started(command, log, cwd=Path(__file__).parents[2]) as hub:
        assert hub.wait() == 0, log.read_text()


def raise_the_hub():
    _run("ip link set lo up", f"ip address add {HUB}/32 dev lo")


def plug_in(pid, number):
    """Give a process's namespace the address 10.0.`number`.2, and a route to the hub alone."""
    _run(
        f"ip link add to{number} type veth peer name eth netns {pid}",
        f"ip address add 10.0.{number}.1/24 dev to{number}",
        f"ip link set to{number} up",
    )
    _run(
        "ip link set lo up",
        f"ip address add 10.0.{number}.2/24 dev eth",
        "ip link set eth up",
        f"ip route add 10.0.0.0/16 via 10.0.{number}.1",
        within=["nsenter", "--target", str(pid), "--net"],
    )


def _run(*commands, within=()):
    for command in commands:
        subprocess.run([*within, *command.split()], check=True)


async def forward(listener, port):
    async def copy(reader, writer):
        with closing(writer), suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)
                await writer.drain()

    async def join(reader, writer):
        with closing(writer), suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
            await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    await (await asyncio.start_server(join, sock=listener)).serve_forever()


if __name__ == "__main__":
    asyncio.run(forward(socket.socket(fileno=0), int(sys.argv[1])))
