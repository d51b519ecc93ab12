"""Holds each call back while it is read, and decides whether it is the call that was meant."""

import re
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from rorqual.frontend.markup import Markup
from rorqual.frontend.scanner import Scanner
from rorqual.frontend.tool_parsers.json_text import escape, parse_json
from rorqual.frontend.tool_parsers.signatures import Signature, Signatures
from rorqual.prompt.parts import CallArguments, CallEnd, CallStart, Part, ToolCall

# A call that has begun to stream cannot be taken back, so only longer arguments than this do.
HELD_CHARACTERS = 256

_HALF_PAIR = re.compile(r"[\ud800-\udfff]")
_NAME = re.compile(r"[\w.:/-]{1,256}")


class MalformedCallError(Exception):
    """What is being read is no call, or its meaning is in doubt."""


class SurplusCallError(Exception):
    """A second call begins where only one is allowed."""


@dataclass(slots=True)
class _Call:
    signature: Signature
    head: ToolCall
    pieces: list[str] = field(default_factory=list)  # Of its arguments.
    unsent: str = ""
    started: bool = False  # Its start has been passed on.
    end: int = 0  # The position after its arguments, once they are whole.
    expected: set[str] | None = None  # The parameters that bear out a guess, if one was made.


class CallSink:
    """A sink receives calls from a tool parser, and passes on their parts.

    A call is finished only once what follows it has been seen. Until then its last character is
    kept back, so that the arguments of a call that fails are never valid JSON.
    """

    def __init__(
        self,
        scanner: Scanner,
        markup: Markup,
        signatures: Signatures,
        emit: Callable[[Part], None] | None = None,
        parallel: bool = True,
    ) -> None:
        """Without `emit`, calls are only tried."""
        self.signatures = signatures
        self.is_trial = emit is None
        self.opened = False  # The block has an opener.
        self.named = False  # The block has named a tool.
        self.free = False  # The block stands where no grammar holds, and counts only as a whole.
        self.unread = 0  # From this position on, nothing has become a call.
        self._scanner, self._markup, self._parallel = scanner, markup, parallel
        self._emit = emit or (lambda part: None)
        self._count = 0
        self._lacking: set[str] = set()
        self._lacked: set[str] = set()  # By the calls that were finished.
        self._call: _Call | None = None
        self._whole: list[tuple[_Call, str]] = []  # With their arguments, and not yet passed on.

    @property
    def abandoned(self) -> bool:
        """Whether a call has begun to stream, and is not finished."""
        return bool(self._call and self._call.started)

    @property
    def guessed(self) -> bool:
        return bool(self._call and self._call.expected is not None)

    def begin(self, position: int, *, free: bool = False) -> None:
        """Begin a block of calls."""
        self.unread, self.free = position, free
        self.opened = self.named = False
        self._call, self._whole, self._lacking = None, [], set(self._lacked)

    def start(self, name: str) -> Signature:
        self._check()
        if not self.free:
            self.finish()
        signature = self.signatures.find(name)
        tool = signature.tool
        if not (signature.declared or self._may_be_unknown(name)) or (tool.strict and self.free):
            raise MalformedCallError
        if self._count and not self._parallel:
            raise SurplusCallError
        call_id = f"call_{self._count + len(self._whole):03}_{secrets.token_hex(10)}"
        self._call = _Call(signature, ToolCall(call_id, tool.name, "", tool.namespace, tool.custom))
        self.named = True
        return signature

    def arguments(self, text: str) -> None:
        """Take the next stretch of a JSON object."""
        call = self._call
        assert call
        # Arguments that came as a string were unescaped, and may hold what UTF-8 cannot.
        text = _HALF_PAIR.sub("\ufffd", self._markup.spell_out(text))
        call.pieces.append(text)
        if not (call.head.custom or self.free):
            call.unsent += text
            if call.started or len(call.unsent) > HELD_CHARACTERS:
                self._send(call, call.unsent[:-1])
                call.unsent = call.unsent[-1:]

    def end(self) -> None:
        """Note that the arguments are whole."""
        assert self._call
        self._call.end = self._scanner.position

    def lacks(self, *markers: str) -> None:
        """Note that markers are missing. One that turns up in a value may only be misplaced."""
        self._lacking.update(filter(None, markers))

    def wants(self, *markers: str) -> None:
        """Note which of these markers the block has lacked so far."""
        written = self._markup.spell_out(self._scanner.since(self.unread))
        self.lacks(*(marker for marker in markers if marker not in written))

    def guess(self, *, every_parameter: bool = False) -> None:
        """Note that the call's shape is a guess, which its tool's schema must bear out."""
        call = self._call
        assert call
        call.expected = (call.expected or set()) | call.signature.required
        if every_parameter:
            call.expected.update(call.signature.parameters)

    def distrust(self, *markers: str) -> None:
        """Note that any of these markers may have strayed from a broken call into a later one."""
        self._lacked.update(filter(None, markers))

    def finish(self) -> None:
        """Pass on the calls that have been read."""
        self._check()
        whole, self._whole = self._whole, []
        for call, text in whole:
            if self._count and not self._parallel:
                raise SurplusCallError
            self._send(call, call.unsent if call.started else text)
            self._emit(CallEnd(self._count, replace(call.head, arguments=text)))
            self._count, self.unread = self._count + 1, call.end
            self._lacked |= self._lacking

    def cut_off(self) -> None:
        """Pass on what there is of a block in which the reply was truncated."""
        if self.free:
            return
        with suppress(MalformedCallError):
            self.finish()
        if call := self._call:
            self._send(call, call.unsent[:-1])

    def _check(self) -> None:
        """Take the call that is being read as whole, or raise."""
        if not (call := self._call):
            return
        text = "".join(call.pieces)
        try:
            given = parse_json(text)
        except ValueError:
            raise MalformedCallError from None
        if not (call.end and isinstance(given, dict)) or self._is_in_doubt(call, text, given):
            raise MalformedCallError
        self._whole.append((call, _free_text(given, text) if call.head.custom else text))
        self._call = None

    def _may_be_unknown(self, name: str) -> bool:
        """A call to an unknown tool is the client's to refuse, if it is plainly a call."""
        splits_word = self.unread and self._scanner.since(self.unread - 1)[:1].isalnum()
        is_whole = not (splits_word and any(each.endswith(name) for each in self.signatures.tools))
        return bool(self.opened and not self.free and _NAME.fullmatch(name) and is_whole)

    def _is_in_doubt(self, call: _Call, text: str, given: Mapping[str, object]) -> bool:
        if any(escape(marker) in text for marker in self._lacking):
            return True
        if call.expected is None:
            return False
        fits = call.expected <= given.keys() and all(map(call.signature.takes, given))
        return not (call.signature.declared and fits)

    def _send(self, call: _Call, text: str) -> None:
        if not call.started:
            call.started = True
            self._emit(CallStart(self._count, call.head))
        if text:
            self._emit(CallArguments(self._count, text))


def _free_text(given: Mapping[str, object], written: str) -> str:
    """Give a custom tool's text from its one string parameter, which a model may misname."""
    text = given.get("input", next(iter(given.values())) if len(given) == 1 else None)
    return text.encode(errors="replace").decode() if isinstance(text, str) else written
