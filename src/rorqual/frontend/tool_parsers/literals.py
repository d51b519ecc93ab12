"""Writes and constrains arguments in notations that are like JSON: Gemma's and Python's."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

from rorqual.frontend.grammars.lark import ITSELF, Lark
from rorqual.frontend.grammars.schemas import Parameter, Schema, constraints
from rorqual.frontend.tool_parsers.base import ToolParser
from rorqual.frontend.tool_parsers.values import SCALAR

_PLAIN_KEY = "[A-Za-z0-9_$.-]+"  # Other keys are written as strings.


class LiteralToolParser(ToolParser):
    """A literal tool parser is one for such a notation, which has its own strings and keys.

    It reads JSON's values too, so a grammar can hold a value to any keyword of its schema.
    """

    assign: str  # Between a parameter and its value.
    comma: str

    @abstractmethod
    def write_value(self, value: Any) -> str: ...

    @abstractmethod
    def string_rule(self, lark: Lark) -> str: ...

    @abstractmethod
    def schema_rule(self, lark: Lark, schema: Schema) -> str:
        """Match the values of a schema that constrains them."""

    def write_members(self, members: Mapping[str, Any]) -> str:
        written = (self._write_key(key) + self.write_value(each) for key, each in members.items())
        return self.comma.join(written)

    def _write_key(self, key: str) -> str:
        return (key if re.fullmatch(_PLAIN_KEY, key) else self.write_value(key)) + self.assign

    def members_rule(self, lark: Lark, parameters: Iterable[Parameter]) -> str:
        """Match the parameters in this order, with commas between those that are given."""
        comma, string = lark.text(self.comma), self.string_rule(lark)
        key = lark.rule(f"/{_PLAIN_KEY}/", string)
        member = f'{key} ":" " "? {ITSELF}'
        anything = lark.rule(
            string,
            f"/{SCALAR}/",
            f'"[" ({ITSELF} ("," " "? {ITSELF})*)? "]"',
            f'"{{" ({member} ("," " "? {member})*)? "}}"',
        )
        # From the last parameter back: the rest if none came before it, and the rest if one did.
        alone = following = ""
        for name, schema, required in reversed(list(parameters)):
            value = self.schema_rule(lark, schema) if constraints(schema) else anything
            if name is None:
                one = lark.rule(f"{key} {lark.text(self.assign)} {value}")
            else:
                one = lark.rule(f"{lark.marker(self._write_key(name))} {value}")
            count = "*" if name is None else "" if required else "?"
            rest = lark.rule(f"({comma} {one}){count} {following}")
            given = f"{one} {rest if name is None else following}"
            if required:
                alone = lark.rule(given)
            else:
                alone = lark.rule(given, alone) if alone else lark.rule(given) + "?"
            following = rest
        return alone
