"""DeepSeek V3, R1 and V3.1: a token at each end of a call, and of the list of calls."""

from collections.abc import Sequence
from dataclasses import dataclass

from rorqual.frontend.conversation import Tool
from rorqual.frontend.grammars.lark import Lark
from rorqual.frontend.scanner import Reading, Scanner
from rorqual.frontend.tool_parsers.base import Calls, CallSink, ToolParser, expect, read_word
from rorqual.frontend.tool_parsers.json_text import dump_json, stream_call

_OPENER, _CLOSER, _CALL, _CALL_END, _SEPARATOR = (
    f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581")
    for words in ("calls begin", "calls end", "call begin", "call end", "sep")
)
_FENCE = "```"


@dataclass(eq=False)
class DeepSeekToolParser(ToolParser):
    name: str
    fenced: bool  # Before V3.1: `function`, the separator, the name, and a block of Markdown.
    openers = (_OPENER,)
    markup = (_OPENER, _CLOSER, _CALL, _CALL_END, _SEPARATOR)

    def write(self, calls: Calls) -> str:
        before, between, after, joint = self._frame()
        written = (f"{before}{name}{between}{dump_json(given)}{after}" for name, given in calls)
        return _OPENER + joint.join(written) + _CLOSER

    def read(self, scanner: Scanner, sink: CallSink) -> Reading[None]:
        while (yield from expect(scanner, _CALL, _CLOSER)) == _CALL:
            if self.fenced:
                yield from expect(scanner, f"function{_SEPARATOR}")
            name = yield from read_word(scanner)
            yield from expect(scanner, f"{_FENCE}json" if self.fenced else _SEPARATOR)
            yield from stream_call(scanner, sink, name)
            yield from scanner.until((_CALL_END,))

    def rule(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        before, between, after, joint = map(lark.marker, self._frame())
        named = (f"{lark.text(t.full_name)} {between} {lark.arguments(t)}" for t in tools)
        call = lark.rule(f"{before} {lark.rule(*named)} {after}")
        more = f"({joint} {call})*" if parallel else ""
        return lark.rule(f"{call} {more} {lark.marker(_CLOSER)}")

    def _frame(self) -> tuple[str, str, str, str]:
        """Give the text before a call's name, after it, after the arguments, and between calls."""
        if self.fenced:
            opening = f"{_CALL}function{_SEPARATOR}"
            return opening, f"\n{_FENCE}json\n", f"\n{_FENCE}{_CALL_END}", "\n"
        return _CALL, _SEPARATOR, _CALL_END, ""
