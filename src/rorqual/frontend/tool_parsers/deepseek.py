"""DeepSeek V3, R1 and V3.1: a token at each end of a call, and of the list of calls."""

from collections.abc import Sequence
from dataclasses import dataclass

from rorqual.frontend.conversation import Tool
from rorqual.frontend.grammars.lark import Lark
from rorqual.frontend.scanner import Reading, Scanner
from rorqual.frontend.tool_parsers.base import Calls, ToolParser, read_word, want
from rorqual.frontend.tool_parsers.json_text import dump_json
from rorqual.frontend.tool_parsers.sink import CallSink, MalformedCallError
from rorqual.frontend.tool_parsers.values import read_json_call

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
    closer = _CLOSER
    call_opener = _CALL
    markup = (_OPENER, _CLOSER, _CALL, _CALL_END, _SEPARATOR)

    def write(self, calls: Calls) -> str:
        before, between, after, joint = self._frame()
        written = (f"{before}{name}{between}{dump_json(given)}{after}" for name, given in calls)
        return _OPENER + joint.join(written) + _CLOSER

    def read(self, scanner: Scanner, sink: CallSink) -> Reading[None]:
        while True:
            is_marked = yield from want(scanner, sink, _CALL)
            if self.fenced:
                is_marked &= yield from scanner.take_all("function")
                is_marked &= yield from want(scanner, sink, _SEPARATOR)
            yield from scanner.skip_space()
            name = yield from read_word(scanner)
            if self.fenced:
                if not (yield from want(scanner, sink, f"{_FENCE}json")):
                    yield from scanner.take_all(_FENCE)
            else:
                is_marked &= yield from want(scanner, sink, _SEPARATOR)
            yield from scanner.skip_space()
            if not (yield from scanner.sees("{", '"')):
                raise MalformedCallError
            yield from read_json_call(scanner, sink, name)
            if not is_marked:
                sink.guess()
            yield from scanner.take_all("}")
            if self.fenced:
                yield from want(scanner, sink, _FENCE)
            is_closed = yield from want(scanner, sink, _CALL_END)
            yield from scanner.skip_space()
            leads = ["function"] if self.fenced else sink.signatures.tools
            if not (yield from scanner.sees(_CALL, *(leads if is_closed else ()))):
                return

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
