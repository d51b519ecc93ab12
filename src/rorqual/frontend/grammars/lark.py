"""Builds a grammar rule by rule, in the Lark syntax of llguidance."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from rorqual.core.errors import RequestError
from rorqual.frontend.conversation import Tool
from rorqual.frontend.grammars.schemas import (
    Schema,
    arguments_schema,
    is_raw,
    origin_of,
    plain_strings,
)
from rorqual.frontend.markup import Markup
from rorqual.structured_output.protocol import Demand, Origin
from rorqual.util.units import format_size

MAX_BYTES = 4 << 20  # Of the schemas, patterns and grammars that hold one reply.

ITSELF = "\0"  # In a rule, this stands for that rule. No literal holds it unescaped.

Head = tuple[str, str]  # The text on each side of a tool's name, where a call begins.

_ANY = "/(?s:.*)/"
# Room to indent, but not to run on for ever.
_OPTIONS = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,40}"}


class Lark:
    """This builds one grammar. Each method returns an expression for use in later rules."""

    def __init__(self, markup: Markup) -> None:
        self._markup = markup
        self._names: dict[tuple[str, str], str] = {}  # By kind and definition.
        self._inner: dict[str, str] = {}  # Names by the JSON of their grammar.
        self._origins: list[Origin] = []
        self._of_tools: dict[str, Origin] = {}  # By full name.
        self._bytes = 0
        # llguidance keeps a token out of text only if it is special or looks like a tag.
        self._leaky = [
            marker
            for marker in markup.ids
            if marker not in markup.special and marker[0] + marker[-1] != "<>"
        ]

    def grammar(self, start: str) -> str:
        lines = (name + text.replace(ITSELF, name) for (_, text), name in self._names.items())
        main = {"lark_grammar": "\n".join((f"start: {start}", *lines))}
        inner = (json.loads(grammar) | {"name": name} for grammar, name in self._inner.items())
        origins = {"origins": msgspec.to_builtins(self._origins)} if self._origins else {}
        return json.dumps({"grammars": [main, *inner], **origins})

    def cite(
        self, grammar: Mapping[str, Any], owner: str, path: str, demand: Demand = "all"
    ) -> None:
        """Record a part that the caller wrote, so that a refusal can name it."""
        self._origins.append(Origin(dict(grammar), owner, path, demand))

    def cite_tool(self, tool: Tool) -> None:
        if tool.strict or tool.lenient:
            grammar = {"json_schema": arguments_schema(tool)} if tool.strict else {}
            demand: Demand = "any" if tool.lenient else "all"
            origin = Origin(grammar, *origin_of(tool), demand, by_parameter=True)
            self._origins.append(self._of_tools.setdefault(tool.full_name, origin))

    def rule(self, *alternatives: str) -> str:
        return self._define("rule", ": " + " | ".join(alternatives))

    def text(self, literal: str) -> str:
        return literal and json.dumps(literal, ensure_ascii=False).replace("\x7f", r"\u007f")

    def marker(self, markup: str) -> str:
        return self._sequence(self._markup.split(markup))

    def free_text(self, without: Sequence[str] = (), not_first: Sequence[Head] = ()) -> str:
        """Match any text without these markers, that does not begin as one of these heads."""
        plain = [marker for marker in without if len(self._markup.split(marker)) == 1]
        banned = [f"{_ANY} {self.text(each)}" for each in (*plain, *self._leaky)]
        banned += [rf'/\s*/ {self.text(a)} /[^"]*/ {self.text(b)}' for a, b in not_first]
        return self._define("TEXT", f": {_ANY}" + "".join(f" & ~({b} {_ANY})" for b in banned))

    def through(
        self, marker: str, without: Sequence[str] = (), not_first: Sequence[Head] = ()
    ) -> str:
        """Match free text, and then the marker."""
        lead, *rest = self._markup.split(marker)
        others = [each for each in without if each != marker]
        text = f"{self.free_text(others, not_first)} {self.text(lead)}"
        # The lexer is greedy and never goes back, so the marker's plain start is in the lexeme.
        if rest:
            return f"{self._define('TEXT', ': ' + text)} {self._sequence(['', *rest])}"
        return self._define("rule", f"[lazy]: {text}")

    def one_of(self, texts: Sequence[str], marker: str = "") -> str:
        """Match one of the texts, and then the marker. A single lexeme keeps a long list cheap."""
        lead, *rest = self._markup.split(marker)
        literals = [self.text(each + lead) for each in texts if each + lead]
        choice = self._define("TEXT", ": " + " | ".join(literals)) if literals else ""
        optional = "?" if 0 < len(literals) < len(texts) else ""  # No lexeme may be empty.
        return f"{choice}{optional} {self._sequence(['', *rest])}"

    def tagged_value(self, schema: Schema, closer: str, padding: str = "") -> str:
        """Match a value that nothing gives a type, and the tag that closes it."""
        if not is_raw(schema):  # In JSON, every keyword of a string can be enforced.
            return f"{self.json(schema)} {self.marker(padding + closer)}"
        if (strings := plain_strings(schema)) and strings.choices:
            return self.one_of([*strings.choices, *["null"] * strings.nullable], padding + closer)
        return self.through(closer)

    def json(self, schema: Mapping[str, Any]) -> str:
        return self.inner({"json_schema": {**schema, "x-guidance": _OPTIONS}})

    def arguments(self, tool: Tool) -> str:
        if origin := self._of_tools.get(tool.full_name):
            origin.by_parameter = False
        return self.json(arguments_schema(tool))

    def inner(self, grammar: Mapping[str, Any]) -> str:
        text = json.dumps(grammar)
        self._bytes += len(text)
        if self._bytes > MAX_BYTES:
            limit = format_size(MAX_BYTES)
            raise RequestError(f"the schemas and grammars are larger than the limit of {limit}")
        return "@" + self._inner.setdefault(text, f"inner{len(self._inner)}")

    def _sequence(self, split: Sequence[str]) -> str:
        return " ".join(
            f"<[{self._markup.ids[piece]}]>" if place % 2 else self.text(piece)
            for place, piece in enumerate(split)
        )

    def _define(self, kind: str, definition: str) -> str:
        """Name a definition. The case of `kind` makes it a rule or a terminal."""
        return self._names.setdefault((kind, definition), f"{kind}{len(self._names)}")
