"""The processes that use a tier, and the calls by which a purge asks each to confirm it."""

import os
import re
import secrets
import socket
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

import msgspec
from blake3 import blake3

from rorqual.store.tiers import Tier

SERVERS = "servers/"
CALLS = "calls/"
HEARD = ".heard"  # After a call's name: the server is at work on it.

_NAME = re.compile(r"servers/([0-9a-f]{16})-([0-9]{1,9})-([0-9]+)-([0-9a-f]{8})")


class Registration(msgspec.Struct):
    """A registration is what a server says of itself in a tier."""

    host: str = "an unknown host"
    last_tier: str | None = None  # The location of the server's last tier, unless this is it.


class Server(NamedTuple):
    """A server is any process with an open store: a gateway, a worker, a rank or an `LLM` too."""

    machine: str  # The same wherever process ids mean the same.
    pid: int
    started: int  # In clock ticks since the boot, since process ids are used again. Or 0.
    nonce: str

    @classmethod
    def new(cls) -> Self:
        return cls(_machine(), os.getpid(), _start_of(os.getpid()) or 0, secrets.token_hex(4))

    @property
    def id(self) -> str:
        return "-".join(map(str, self))

    @property
    def name(self) -> str:
        return SERVERS + self.id

    @property
    def calls(self) -> str:
        """The start of the names of all calls to it."""
        return f"{CALLS}{self.id}."

    @property
    def is_local(self) -> bool:
        return self.machine == _machine()

    def has_ended(self) -> bool:
        """Say whether it is known to have ended, which only its own machine can tell."""
        if not self.is_local:
            return False
        try:
            os.kill(self.pid, 0)
        except ProcessLookupError:
            return True
        except PermissionError:  # It is another user's.
            pass
        return _start_of(self.pid) not in (None, self.started)

    def register(self, tier: Tier, last_tier: str | None) -> None:
        tier.put(self.name, [msgspec.json.encode(Registration(socket.gethostname(), last_tier))])

    def registration(self, tier: Tier) -> Registration:
        try:
            return msgspec.json.decode(tier.get(self.name) or b"", type=Registration)
        except (msgspec.DecodeError, PermissionError):
            return Registration()


def registered(tier: Tier) -> Iterator[Server]:
    for each in tier.list(SERVERS):
        if match := _NAME.fullmatch(each.name):
            yield Server(match[1], int(match[2]), int(match[3]), match[4])


def clear_ended(tier: Tier) -> None:
    """Strike off this machine's servers that have crashed."""
    with suppress(OSError):
        for server in registered(tier):
            if server.has_ended():
                tier.delete(server.name)


def open_calls(tier: Tier) -> set[str]:
    return {each.name for each in tier.list(CALLS)}


@cache
def _machine() -> str:
    facts = [socket.gethostname()]
    with suppress(OSError):
        facts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        facts.append(str(Path("/proc/self/ns/pid").readlink()))
    return blake3(" ".join(facts).encode()).hexdigest(8)


def _start_of(pid: int) -> int | None:
    """Give a process's start: -1 if it is a zombie, and None if the system does not say."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return -1 if state == b"Z" else int(fields[18])
