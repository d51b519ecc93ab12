"""Parses the format that a reply must follow, in the spelling of any API or common server."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from rorqual.core.errors import RequestError, UnsupportedError
from rorqual.frontend.conversation import Format, Grammar, JsonSchema, Regex
from rorqual.server.common.content import required
from rorqual.server.common.encoding import Json

Choices = Annotated[list[str], Meta(min_length=1, max_length=65_536)]


class NamedSchema(msgspec.Struct):
    schema: Json | None = None
    strict: bool | None = None
    properties: Any = None  # A sign that the schema itself was put here.


class OutputFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"] | None = None
    json_schema: NamedSchema | None = None  # Where Chat Completions has the schema.
    schema: Json | None = None  # Where the others have it.
    strict: bool | None = None

    def read(self, path: str) -> Format | None:
        if self.type == "text":
            return None
        named = self.json_schema
        strict = bool(self.strict or (named and named.strict))
        if named and (named.schema is not None or self.schema is None):
            path += ".json_schema.schema"
            return JsonSchema(
                required(named.schema, path) if named.properties else named.schema, path, strict
            )
        if self.type == "json_schema" or self.schema is not None:
            return JsonSchema(required(self.schema, f"{path}.schema"), f"{path}.schema", strict)
        return JsonSchema(None, path, strict) if self.type else None


class StructuredOutputs(msgspec.Struct):
    json: str | Json | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    structural_tag: str | Json | None = None

    def formats(self, prefix: str) -> Iterator[Format]:
        if self.structural_tag is not None:
            raise UnsupportedError(f"{prefix}structural_tag", "structural tags")
        if self.json is not None:
            yield _schema(self.json, f"{prefix}json")
        if self.json_object:
            yield JsonSchema(None, f"{prefix}json_object")
        if self.regex is not None:
            yield Regex(self.regex, f"{prefix}regex")
        if self.choice:
            yield Regex("|".join(map(re.escape, self.choice)), f"{prefix}choice")
        if self.grammar is not None:
            yield Grammar(self.grammar, f"{prefix}grammar")


class Constrained(msgspec.Struct, kw_only=True):
    """Every API takes these beside its own fields: vLLM's, llama.cpp's and SGLang's."""

    structured_outputs: StructuredOutputs | None = None
    guided_json: str | Json | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    json_schema: str | Json | None = None
    grammar: str | None = None  # Empty means none.
    regex: str | None = None
    ebnf: str | None = None

    def format(self, own: OutputFormat | None, path: str) -> Format | None:
        guided = StructuredOutputs(
            json=self.guided_json,
            regex=self.guided_regex,
            choice=self.guided_choice,
            grammar=self.guided_grammar,
        )
        found = [format_] if own and (format_ := own.read(path)) else []
        if self.structured_outputs:
            found += self.structured_outputs.formats("structured_outputs.")
        found += guided.formats("guided_")
        if self.json_schema is not None:
            found.append(_schema(self.json_schema, "json_schema"))
        if self.grammar:
            found.append(Grammar(self.grammar, "grammar"))
        if self.regex:
            found.append(Regex(self.regex, "regex"))
        if self.ebnf:
            found.append(Grammar(self.ebnf, "ebnf"))
        if len(found) > 1:
            first, second = found[0].path, found[1].path
            raise RequestError(f"{second} cannot be given together with {first}", second)
        return found[0] if found else None


def _schema(given: str | Json, path: str) -> JsonSchema:
    try:
        schema = msgspec.json.decode(given, type=Json) if isinstance(given, str) else given
    except msgspec.DecodeError as error:
        raise RequestError(f"{path} is not a JSON Schema: {error}", path) from None
    return JsonSchema(schema, path, strict=False)
