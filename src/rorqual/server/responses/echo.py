"""Writes what a response repeats of its request, with the defaults that took effect."""

import msgspec

from rorqual.core.request import Sampling
from rorqual.server.common.encoding import Json
from rorqual.server.common.tools import MODES


class Echo(msgspec.Struct, kw_only=True):
    """These are the fields of a request that come back, as the client wrote them."""

    instructions: str | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning: Json | bool | str | None = None
    text: Json | None = None
    max_tool_calls: int | None = None
    metadata: Json | None = None
    store: bool | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    user: str | None = None

    def fields(self, sampling: Sampling, max_tokens: int | None, logprobs: int | None) -> Json:
        text = self.text or {}
        reasoning = self.reasoning if isinstance(self.reasoning, dict) else {}
        return msgspec.structs.asdict(self) | {
            "tools": [_tool(tool) for tool in self.tools or ()],
            "tool_choice": _choice(self.tool_choice or "auto"),
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "reasoning": {"effort": None, "summary": None} | reasoning,
            "text": text | {"format": _format(text.get("format") or {})},
            "metadata": self.metadata or {},
            "store": self.store is not False,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "top_logprobs": logprobs or 0,
            "max_output_tokens": max_tokens,
            "truncation": "disabled",
            "background": False,
            "service_tier": "default",
            "access_programs": None,
        }


def _flat(given: Json, *nests: str) -> Json:
    """Spell as Responses does what a proxy has nested as in Chat Completions."""
    flat = {name: value for name, value in given.items() if name not in nests}
    for nest in nests:
        if isinstance(inner := given.get(nest), dict):
            flat = inner | flat
    return flat


def _tool(given: Json) -> Json:
    tool = _flat(given, "function", "custom")
    if tool.get("type") not in (None, "function"):
        return tool
    stated = {"type": "function", "strict": bool(tool.get("strict"))}
    return {"description": None, "parameters": None} | tool | stated


def _choice(given: str | Json) -> str | Json:
    if isinstance(given, str):
        return MODES.get(given, given)
    if mode := MODES.get(str(given.get("type"))):
        return mode
    choice = _flat(given, "function", "custom", "allowed_tools")
    if choice.get("type") == "allowed_tools":
        return {"mode": "auto"} | choice | {"tools": [*map(_choice, choice.get("tools") or ())]}
    return choice | {"type": "function"} if choice.get("type") in (None, "tool") else choice


def _format(given: Json) -> Json:
    format_ = _flat(given, "json_schema")
    if format_.get("type") != "json_schema":
        return format_ | {"type": format_.get("type") or "text"}
    stated = {"name": format_.get("name") or "response", "strict": bool(format_.get("strict"))}
    return {"description": None, "schema": {}} | format_ | stated
