"""Each tool parser with the markup of its models, for tests that need no tokenizer."""

import json
import re
from itertools import groupby
from typing import NamedTuple

from tokenizers import AddedToken

from rorqual.frontend.conversation import Tool
from rorqual.frontend.markup import THINKING, Markup
from rorqual.frontend.reply_parser import ReplyParser, ReplySpec
from rorqual.frontend.tool_parsers import HARMONY, TOOL_PARSERS
from rorqual.frontend.tool_parsers.harmony import ANALYSIS
from rorqual.prompt.parts import CallArguments, CallEnd, CallStart, Reasoning, Text

PARSERS = {parser.name: parser for parser in (*TOOL_PARSERS, HARMONY)}
STRING = {"type": "string"}
_COPYING = {"source": STRING, "target": STRING, "times": {"type": "integer"}, "flags": {}}
COPY = Tool("copy", "", {"properties": _COPYING, "required": ["source"]})
WAIT = Tool("wait")

# A tag, a control token, or a fence.
MARKER = re.compile(r"(<[^<>\n]+>|\[[A-Z_]+\]|```(?:json)?)")


class Parsed(NamedTuple):
    reasoning: str
    text: str
    calls: list
    parts: list  # Kinds and texts, with neighbours joined.


def write(dialect, *calls):
    return PARSERS[dialect].write(calls)


def parse(dialect, text, *, tools=(COPY, WAIT), start=None, cut=None, tokens=True, truncated=False):
    """Parse a reply. `cut` divides it, and `tokens` says whether markers are control tokens."""
    tool_parser = PARSERS[dialect]
    thinking = ANALYSIS if tool_parser is HARMONY else THINKING[0]
    spellings = (*tool_parser.markup, *THINKING[0])
    added = {n: AddedToken(each, special=True) for n, each in enumerate(spellings) if tokens}
    markup = Markup(added, spellings)
    named = {tool.full_name: tool for tool in tools}
    parser = ReplyParser(ReplySpec(markup, thinking, start or "either", tool_parser, named))
    text = markup.as_parsed(text)
    parts = [part for piece in (cut(text) if cut else [text]) for part in parser.add(piece)]
    parts += parser.close(truncated=truncated)

    joined = []
    for kind, group in groupby(parts, type):
        texts = (p.call.full_name if kind in (CallStart, CallEnd) else p.text for p in group)
        joined.append((kind, "".join(texts)))
    ended = [part.call for part in parts if isinstance(part, CallEnd)]
    streamed = [text for kind, text in joined if kind is CallArguments]
    assert streamed[: len(ended)] == [call.arguments for call in ended]
    reasoning, text = ("".join(t for k, t in joined if k is kind) for kind in (Reasoning, Text))
    calls = [(call.full_name, json.loads(call.arguments)) for call in ended]
    return Parsed(reasoning, text, calls, joined)
