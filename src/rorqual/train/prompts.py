"""Reading a file of prompts: one to a line, as plain text or as JSON."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from rorqual.core.errors import RequestError, StartupError
from rorqual.frontend.conversation import Conversation
from rorqual.frontend.text_processor import TextProcessor
from rorqual.server.chat_completions.request import ChatHistory
from rorqual.server.parsing import convert
from rorqual.util.files import read_text

Tokens = tuple[int, ...]

_KEYS = ("messages", "question", "prompt", "text")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")


@dataclass(frozen=True, slots=True)
class PromptFile:
    path: Path
    by_line: dict[int, str | Conversation]

    @classmethod
    def read(cls, path: Path) -> "PromptFile":
        if path.suffix.lower() in _TABLE_SUFFIXES:
            raise StartupError(f"{path} is a table; give its prompts as plain lines or as JSONL")
        lines = _read_lines(path)
        if not lines:
            raise StartupError(f"{path} holds no prompts")
        if path.suffix.lower() not in _JSON_SUFFIXES and not _looks_like_json(list(lines.values())):
            return cls(path, dict(lines))
        by_line = {}
        for number, line in lines.items():
            with _blaming(path, number):
                by_line[number] = _read_entry(line)
        return cls(path, by_line)

    def tokenize(self, processor: TextProcessor, max_context: int) -> list[Tokens]:
        """Tokenize each distinct prompt once, so that none is both trained on and held out."""
        distinct: dict[Tokens, None] = {}
        for number, prompt in self.by_line.items():
            with _blaming(self.path, number):
                ids = _encode(prompt, processor, max_context)
                if len(ids) >= max_context:
                    raise RequestError(
                        f"its {len(ids)} tokens leave no room in a context of {max_context}"
                    )
                distinct[tuple(ids)] = None
        return list(distinct)


@contextmanager
def _blaming(path: Path, line: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise StartupError(f"{path}: line {line}: {error}") from None


def _read_lines(path: Path) -> dict[int, str]:
    """Read the lines that are not blank, by their numbers."""
    text = read_text(path)
    if "\0" in text:
        raise StartupError(f"{path} is not a text file")
    # Not `splitlines`, which also splits at characters that a JSON string may hold.
    lines = text.split("\n")
    stripped = (line.strip("\ufeff\x1a").strip() for line in lines)
    return {number: line for number, line in enumerate(stripped, 1) if line}


def _looks_like_json(lines: list[str]) -> bool:
    return "".join("".join(lines[:3]).split()).startswith(('{"', '[{"'))


def _read_entry(line: str) -> str | Conversation:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError) as error:
        fault = getattr(error, "msg", "it is too large or too deep")
        raise RequestError(f"not valid JSON ({fault}); each line must hold one object") from None
    if not isinstance(entry, dict):
        raise RequestError("each line must hold one JSON object")
    key = next((key for key in _KEYS if entry.get(key) is not None), None)
    if key is None:
        filled = [name for name, value in entry.items() if value is not None]
        raise RequestError(f"it needs one of {', '.join(_KEYS)}, but has {filled!r:.80}")
    if isinstance(value := entry[key], list):
        return _conversation(value, entry.get("tools"))
    if key == "messages":
        raise RequestError(f"messages must be a list, not {value!r:.40}")
    if not isinstance(value, str) or not value.strip():
        raise RequestError(f"{key} must be some text, not {value!r:.40}")
    return value


def _conversation(messages: list[object], tools: object = None) -> Conversation:
    # Data sets end with their own answer, but the drafter must learn the model's.
    while messages and isinstance(last := messages[-1], dict) and last.get("role") == "assistant":
        messages = messages[:-1]
    if not messages:
        raise RequestError("it has no message to answer")
    conversation = convert({"messages": messages, "tools": tools}, ChatHistory).conversation()
    if images := [each for message in conversation.messages for each in message.attachments]:
        raise RequestError(f"{images[0].path} is an image, but a drafter is trained on text")
    return conversation


def _encode(prompt: str | Conversation, processor: TextProcessor, limit: int) -> list[int]:
    if isinstance(prompt, Conversation):
        return processor.encode_chat(prompt, limit)
    if processor.chat is None:
        return processor.encode_text(prompt, limit)
    return processor.encode_chat(_conversation([{"role": "user", "content": prompt}]), limit)
