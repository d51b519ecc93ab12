"""gpt-oss's Harmony: a reply is a run of messages, each on a channel, and a call is one of them.

<|channel|>analysis<|message|>…<|end|><|start|>assistant<|channel|>final<|message|>…<|return|>
<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{…}<|call|>
"""

import re
from collections.abc import Sequence
from typing import Literal

from rorqual.frontend.conversation import Tool
from rorqual.frontend.grammars.lark import Lark
from rorqual.frontend.markup import Thinking
from rorqual.frontend.scanner import Emit, Reading, Scanner
from rorqual.frontend.tool_parsers.base import Calls, ToolParser, read_word
from rorqual.frontend.tool_parsers.json_text import dump_json
from rorqual.frontend.tool_parsers.sink import CallSink, MalformedCallError
from rorqual.frontend.tool_parsers.values import read_json_call

START, CHANNEL, CONSTRAIN = "<|start|>", "<|channel|>", "<|constrain|>"
MESSAGE, END = "<|message|>", "<|end|>"
STOPS = ("<|return|>", "<|call|>")
ASSISTANT = f"{START}assistant"
ANALYSIS = Thinking(f"{CHANNEL}analysis{MESSAGE}", END)
RECIPIENT = "to=functions."
HEADER_STARTS = (CHANNEL, START, " to=", "commentary to=")

_TO = "to="
_BUILT_IN = ("browser", "python")
_CHANNELS = ("analysis", "commentary", "final")
_HEADER_WORDS = ("analysis", "commentary", "json", "code")
_HEADER_TEXT = re.compile(r"[\w /]*")

Kind = Literal["reasoning", "answer", "call"]


class HarmonyToolParser(ToolParser):
    name = "harmony"
    openers = (RECIPIENT,)  # It counts only in a header.
    markup = (START, CHANNEL, CONSTRAIN, MESSAGE, END)
    stops = STOPS

    def write(self, calls: Calls) -> str:
        return f"{STOPS[1]}{ASSISTANT}".join(
            f"{CHANNEL}commentary {RECIPIENT}{name} {CONSTRAIN}json{MESSAGE}{dump_json(given)}"
            for name, given in calls
        )

    def read_block(self, scanner: Scanner, sink: CallSink, follower: str = "") -> Reading[None]:
        """Consume a call from its recipient on, and the rest of its message."""
        sink.opened = bool((yield from scanner.take(RECIPIENT)))
        yield from self.read(scanner, sink)
        yield from scanner.take_all("}")
        yield from scanner.skip_space()
        if (yield from scanner.peek()) and not (yield from scanner.sees(END, START)):
            raise MalformedCallError
        sink.finish()

    def read(self, scanner: Scanner, sink: CallSink) -> Reading[None]:
        yield from scanner.take(_TO)
        name = yield from read_word(scanner)
        yield from scanner.take_all(CHANNEL, CONSTRAIN, *_HEADER_WORDS)
        is_usual = yield from scanner.take_all(MESSAGE)
        if not is_usual:
            yield from scanner.run(_HEADER_TEXT)
            yield from scanner.take_all(MESSAGE)
        sink.wants(CHANNEL, CONSTRAIN, MESSAGE, *((END, START) if sink.unread else ()))
        yield from read_json_call(scanner, sink, name)
        if not is_usual:
            sink.guess()

    def rule(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        """Match one call, even if several are allowed: the model stops to await its result."""
        body = opening_of_body(lark)
        return lark.rule(*(f"{lark.text(t.full_name)} {body} {lark.arguments(t)}" for t in tools))


def read_header(scanner: Scanner, names: Sequence[str]) -> Reading[Kind | None]:
    """Consume a header, or a call's as far as its recipient. None means that the reply ended."""
    pieces: list[str] = []
    start, markers = scanner.position, (_TO, START, CHANNEL, MESSAGE, END)
    while (marker := (yield from scanner.until(markers, pieces.append))) != MESSAGE:
        if marker in (START, CHANNEL):
            scanner.put_back(marker)
            start = scanner.position
            yield from scanner.take(marker)
        if marker == START:
            pieces.clear()
            if not (yield from scanner.sees("assistant", START, CHANNEL)):
                return None  # The model has begun someone else's turn.
        elif marker in (END, None):
            kind = yield from _read_open_header(scanner, start, scanner.truncated and not marker)
            if kind or not marker:
                return kind
            start = scanner.position
        elif marker == CHANNEL or (yield from scanner.take("assistant")):
            continue
        elif (yield from _names_a_tool(scanner, names)):
            scanner.put_back(_TO)
            return "call"
        else:  # What goes to a built-in tool, which we never offer, is not for the user.
            pieces.append("analysis")
    return "reasoning" if "analysis" in "".join(pieces) else "answer"


def _read_open_header(scanner: Scanner, start: int, is_cut: bool) -> Reading[Kind | None]:
    """Go back to a header that nothing closed, and consume it alone if a message is in it."""
    end = scanner.position
    scanner.seek(start)
    if (yield from scanner.take(START)):
        yield from scanner.take("assistant")
    channel = (yield from scanner.take(CHANNEL)) and (yield from scanner.take(*_CHANNELS))
    if (yield from scanner.take_all(CONSTRAIN)):
        yield from scanner.take_all("json")
    yield from scanner.skip_space()
    is_empty = not (yield from scanner.peek()) or (yield from scanner.sees(END))
    if is_empty or is_cut:
        scanner.seek(end)
        return None
    return "reasoning" if channel == "analysis" else "answer"


def read_body(scanner: Scanner, emit: Emit) -> Reading[bool]:
    """Pass on a message, which the next header ends too. Say whether the reply goes on."""
    if marker := (yield from scanner.until((END, START, CHANNEL), emit)):
        scanner.put_back(marker)
    return bool(marker)


def _names_a_tool(scanner: Scanner, names: Sequence[str]) -> Reading[bool]:
    start = scanner.position
    name = yield from read_word(scanner)
    # A message to a built-in tool is passed over only if the model does not wait for a result.
    is_built_in = name not in names and name.partition(".")[0] in _BUILT_IN
    is_passed = is_built_in and (yield from scanner.until((END, START, _TO)))
    scanner.seek(start)
    is_cut = scanner.truncated and not f"{_TO}{name}".startswith(RECIPIENT)
    return name in names or not (is_cut or is_passed)


def opening_of_body(lark: Lark) -> str:
    """Match the end of a header, which may name the body's type."""
    typed = f'" "? {lark.marker(CONSTRAIN)} "json" | " json"'
    return lark.rule(f"({typed})? {lark.marker(MESSAGE)}")
