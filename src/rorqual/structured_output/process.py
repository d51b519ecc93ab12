"""A grammar's process: it compiles the grammar under limits, and then answers for its matchers."""

import contextlib
import math
import resource
import signal
import socket
import time
from pathlib import Path

from llguidance import LLMatcher, LLTokenizer
from msgspec.msgpack import Decoder

from rorqual.core.errors import RequestError
from rorqual.structured_output import protocol
from rorqual.structured_output.compiler import compile_grammar
from rorqual.structured_output.matcher import Matcher
from rorqual.structured_output.protocol import Advance, Close, Command, Open, Preview, Result

# A grammar whose masks take longer than this on average is costly, and must yield to the steps.
_ORDINARY_SECONDS = 0.002
_ORDINARY_BURST_SECONDS = 0.2
_MEASURING_SECONDS = 0.01  # Of processor time, in which memory cannot grow by much.


class _Budget:
    """A token bucket of processor time, whose timer fires when it is empty."""

    def __init__(self, timer: int, per_mask: float, burst: float) -> None:
        self._timer, self._per_mask, self._burst, self._left = timer, per_mask, burst, burst

    def grant(self, masks: int) -> None:
        self._left += masks * self._per_mask
        signal.setitimer(self._timer, self._left)

    def charge(self, seconds: float) -> None:
        self._left = min(max(self._left - seconds, 0), self._burst)


class GrammarProcess:
    """Serves one grammar. The kernel ends it at a limit, as Python cannot interrupt llguidance.

    When its masks prove costly, it receives SIGVTALRM, which the fork server learns of.
    """

    def __init__(self, tokenizer: LLTokenizer, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._matchers: dict[int, Matcher] = {}
        self._memory_at_start = _data_bytes()
        self._budgets = [
            _Budget(signal.ITIMER_PROF, protocol.MEAN_MASK_SECONDS, protocol.MASK_SECONDS),
            _Budget(signal.ITIMER_VIRTUAL, _ORDINARY_SECONDS, _ORDINARY_BURST_SECONDS),
        ]
        self._memory, self._measured_at = 0, -math.inf

    def serve(self, channel: socket.socket) -> None:
        self._set_limits()
        order = protocol.receive(channel, Decoder(protocol.Compile))
        signal.setitimer(signal.ITIMER_PROF, order.seconds)
        unenforced: list[str] = []
        try:
            start = compile_grammar(self._tokenizer, order.grammar, unenforced.extend)
        except RequestError as error:
            self._send(channel, Result(error=str(error), field=error.field))
            return
        self._send(channel, Result(unenforced=unenforced[: protocol.MOST_UNENFORCED]))
        commands = Decoder(Command)
        while command := protocol.receive(channel, commands):
            self._send(channel, self._answer_in_time(command, start))

    def _set_limits(self) -> None:
        limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_STACK: protocol.STACK_BYTES}
        if self._memory_at_start:
            limits[resource.RLIMIT_DATA] = self._memory_at_start + protocol.MEMORY_BYTES
        for kind, most in limits.items():
            with contextlib.suppress(ValueError):  # The system's own limit is lower.
                resource.setrlimit(kind, (most, most))

    def _answer_in_time(self, command: Command, start: LLMatcher) -> Result:
        drafts = len(command.drafts) if isinstance(command, Preview) else 0
        resumed = len(command.output) if isinstance(command, Open) else 0
        for budget in self._budgets:
            budget.grant(1 + drafts + resumed)
        reply, began = Result(), time.process_time()
        try:
            self._answer(command, start, reply)
        except RequestError as error:
            reply.error, reply.field = str(error), error.field
        spent = time.process_time() - began
        for budget in self._budgets:
            budget.charge(spent)
        return reply

    def _answer(self, command: Command, start: LLMatcher, reply: Result) -> None:
        match command:
            case Open():
                matcher = Matcher(start, self._tokenizer, command.stop_tokens, self._vocab_size)
                self._matchers[command.matcher] = matcher
                matcher.resume(command.output)
            case Advance():
                matcher = self._matchers[command.matcher]
                matcher.advance(command.tokens)
            case Preview():
                for mask in self._matchers[command.matcher].preview(command.drafts):
                    reply.masks.append(mask)
                return
            case Close():
                del self._matchers[command.matcher]
                return
        reply.masks, reply.forced = [matcher.mask()], matcher.forced()

    def _send(self, channel: socket.socket, reply: Result) -> None:
        if (now := time.process_time()) > self._measured_at + _MEASURING_SECONDS:
            self._memory, self._measured_at = _data_bytes() - self._memory_at_start, now
        reply.memory = self._memory
        channel.sendall(protocol.frame(reply))


def _data_bytes() -> int:
    """The size of this process's heap and stack, or 0 where the system does not tell."""
    try:
        return int(Path("/proc/self/statm").read_bytes().split()[5]) * resource.getpagesize()
    except OSError:
        return 0
