"""gpt-oss's Harmony: a reply is a run of messages, each on a channel, and a call is one of them.

<|channel|>analysis<|message|>…<|end|><|start|>assistant<|channel|>final<|message|>…<|return|>
<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{…}<|call|>
"""

from collections.abc import Sequence
from typing import Literal

from rorqual.frontend.conversation import Tool
from rorqual.frontend.grammars.lark import Lark
from rorqual.frontend.markup import Thinking
from rorqual.frontend.scanner import Reading, Scanner
from rorqual.frontend.tool_parsers.base import (
    Calls,
    CallSink,
    MalformedCallError,
    ToolParser,
    read_word,
)
from rorqual.frontend.tool_parsers.json_text import dump_json, stream_call

START, CHANNEL, CONSTRAIN = "<|start|>", "<|channel|>", "<|constrain|>"
MESSAGE, END = "<|message|>", "<|end|>"
STOPS = ("<|return|>", "<|call|>")
ASSISTANT = f"{START}assistant"
ANALYSIS = Thinking(f"{CHANNEL}analysis{MESSAGE}", END)
RECIPIENT = "to=functions."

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

    def read(self, scanner: Scanner, sink: CallSink) -> Reading[None]:
        name = yield from read_word(scanner)
        if not (yield from scanner.until((MESSAGE,))):
            raise MalformedCallError
        yield from stream_call(scanner, sink, name)

    def rule(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        """Match one call, even if several are allowed: the model stops to await its result."""
        body = opening_of_body(lark)
        return lark.rule(*(f"{lark.text(t.full_name)} {body} {lark.arguments(t)}" for t in tools))


def read_header(scanner: Scanner) -> Reading[Kind | None]:
    """Consume a header, or a call's as far as the name. None means that the reply ended in it."""
    pieces: list[str] = []
    marker = yield from scanner.until((RECIPIENT, MESSAGE), pieces.append)
    if marker != MESSAGE:
        return "call" if marker else None
    # What goes to a built-in tool, which we never offer, is not for the user.
    header = "".join(pieces)
    return "reasoning" if "analysis" in header or "to=" in header else "answer"


def opening_of_body(lark: Lark) -> str:
    """Match the end of a header, which may name the body's type."""
    typed = f'" "? {lark.marker(CONSTRAIN)} "json" | " json"'
    return lark.rule(f"({typed})? {lark.marker(MESSAGE)}")
