"""Parses the format that a reply must follow, in OpenAI's, Anthropic's and vLLM's spellings."""

import re
from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from rorqual.core.errors import RequestError, UnsupportedError
from rorqual.frontend.conversation import Format, Grammar, JsonSchema, Regex
from rorqual.server.common.content import required
from rorqual.server.common.encoding import Json

Choices = Annotated[list[str], Meta(min_length=1, max_length=65_536)]


class NamedSchema(msgspec.Struct):
    schema: Json | None = None


class OutputFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"] | None = None
    json_schema: NamedSchema | None = None  # Where Chat Completions has the schema.
    schema: Json | None = None  # Where the others have it.

    def read(self, path: str) -> Format | None:
        if self.type == "json_object":
            return JsonSchema(self.schema, path)
        if self.type != "json_schema":
            return None
        if self.json_schema:
            return JsonSchema(self.json_schema.schema, f"{path}.json_schema.schema")
        return JsonSchema(required(self.schema, f"{path}.schema"), f"{path}.schema")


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
            yield JsonSchema(_schema(self.json, f"{prefix}json"), f"{prefix}json")
        if self.json_object:
            yield JsonSchema(None, f"{prefix}json_object")
        if self.regex is not None:
            yield Regex(self.regex, f"{prefix}regex")
        if self.choice:
            yield Regex("|".join(map(re.escape, self.choice)), f"{prefix}choice")
        if self.grammar is not None:
            yield Grammar(self.grammar, f"{prefix}grammar")


class Constrained(msgspec.Struct, kw_only=True):
    """These are vLLM's fields, old and new, which every API takes beside its own."""

    structured_outputs: StructuredOutputs | None = None
    guided_json: str | Json | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None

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
        if len(found) > 1:
            first, second = found[0].path, found[1].path
            raise RequestError(f"{second} cannot be given together with {first}", second)
        return found[0] if found else None


def _schema(given: str | Json, path: str) -> Json:
    try:
        return msgspec.json.decode(given, type=Json) if isinstance(given, str) else given
    except msgspec.DecodeError as error:
        raise RequestError(f"{path} is not a JSON Schema: {error}", path) from None
