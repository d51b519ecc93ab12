"""This is the built-in wording for what a template cannot show."""

import re
from collections.abc import Iterable

from rorqual.frontend.tool_parsers.base import ToolParser
from rorqual.frontend.tool_parsers.json_text import dump_json

MARKUP = ("<tools>", "</tools>", "<tool_response>", "</tool_response>")
# For a turn that a template insists on, and that it will not take empty.
NOTHING = {"user": "(no message)", "assistant": "(no reply)"}
UNKNOWN_TOOL = "unknown"  # Names a call that has no name, or that a stray result needs.


def tools(definitions: Iterable[object], tool_parser: ToolParser) -> str:
    example = re.sub(r'"([A-Z]+)"', r"\1", tool_parser.write([("NAME", {"PARAMETER": "VALUE"})]))
    return (
        f"You can call these tools:\n{_listed(definitions)}\n\n"
        f"To call one, write this, once for each call, and wait for the results:\n{example}"
    )


def loaded_tools(definitions: Iterable[object]) -> str:
    return f"From now on you can also call these tools:\n{_listed(definitions)}"


def result(text: str) -> str:
    return f"<tool_response>\n{text}\n</tool_response>"


def later_system(text: str) -> str:
    return f"<system_message>\n{text}\n</system_message>"


def _listed(definitions: Iterable[object]) -> str:
    return "\n".join(("<tools>", *map(dump_json, definitions), "</tools>"))
