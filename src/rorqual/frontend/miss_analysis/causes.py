"""Names the place where a request left an earlier one, and the likely reason."""

import re
from collections.abc import Sequence

from rorqual.frontend.conversation import Conversation, Message
from rorqual.frontend.miss_analysis.fingerprint import FIRST_IMAGE_ID, PromptFingerprint
from rorqual.frontend.miss_analysis.miss import Cause
from rorqual.frontend.prefix_rules.digests import first_difference
from rorqual.frontend.tokenizer import Tokenizer

_WINDOW = 48  # Tokens on each side of the difference; a UUID takes some 30.
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*\.?"
_TIME = re.compile(
    r"\d{4}[-/]\d\d[-/]\d\d|\d\d?[./]\d\d?[./]\d{4}|\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?"
    rf"|\b{_MONTH} +\d\d?(?:\w*,? \d{{4}})?|\d\d? {_MONTH}(?: \d{{4}})?"
    r"|\b(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)(?:[a-z]*day\b|(?=,? (?:\d|[A-Z][a-z]{2} )))"
    r"|\b[12]\d{9}(?:\d{3}|\.\d+)?\b"  # Seconds or milliseconds since 1970.
)
_ID = re.compile(r"(?<![\w-])(?=[\w-]*\d)[\w-]{4,}")


def explain(
    old: PromptFingerprint,
    new: PromptFingerprint,
    token: int,
    conversation: Conversation,
    tokenizer: Tokenizer,
) -> tuple[Cause, str]:
    """Give the cause and path of the difference at `token`. `conversation` is the new one."""
    around = slice(max(0, token - _WINDOW), token + _WINDOW)
    before, after = _text(old.ids[around], tokenizer), _text(new.ids[around], tokenizer)
    at = first_difference(before, after)
    in_image = max(old.ids[token], new.ids[token]) >= FIRST_IMAGE_ID
    volatile = None if in_image else _volatile(before, after, at)
    where = _changed_field(old, new, conversation.messages)
    if old.tools != new.tools and not (where and volatile):
        tools = [tool for tool in conversation.tools if not tool.deferred]
        added = (t for t, each in zip(tools, new.tools, strict=True) if each not in old.tools)
        return "changed_tools", next((tool.path for tool in added), "tools")
    if where:
        return volatile or "edited_history", where
    if old.settings != new.settings:
        return volatile or "changed_settings", ""
    return volatile or "template", _quoted_message(after[at:], conversation.messages)


def _text(ids: Sequence[int], tokenizer: Tokenizer) -> str:
    return tokenizer.decode(id_ for id_ in ids if id_ < FIRST_IMAGE_ID)


def _volatile(before: str, after: str, at: int) -> Cause | None:
    kinds: dict[Cause, re.Pattern[str]] = {"timestamp": _TIME, "id": _ID}
    for cause, pattern in kinds.items():
        if all(
            any(found.start() <= at <= found.end() for found in pattern.finditer(text))
            for text in (before, after)
        ):
            return cause
    return None


def _changed_field(
    old: PromptFingerprint, new: PromptFingerprint, messages: Sequence[Message]
) -> str:
    for place, message in enumerate(messages[: len(old.messages)]):
        reasonings = old.messages.reasonings[place], new.messages.reasonings[place]
        if old.messages.meanings[place] != new.messages.meanings[place]:
            if old.messages.contents[place] != new.messages.contents[place]:
                return _path(message, place, "content")
            return _path(message, place, "tool_calls" if message.tool_calls else "")
        if all(reasonings) and reasonings[0] != reasonings[1]:
            return _path(message, place, "reasoning")
    return ""


def _quoted_message(text: str, messages: Sequence[Message]) -> str:
    """Find the message that `text` shows first, where no message itself has changed."""
    openings = (message.content.strip()[:24] for message in messages)
    found = [(text.find(words), place) for place, words in enumerate(openings) if words]
    _, place = min((each for each in found if each[0] >= 0), default=(0, None))
    return "" if place is None else _path(messages[place], place)


def _path(message: Message, place: int, field: str = "") -> str:
    path = message.path or f"messages[{place}]"
    return f"{path}.{field}" if field and path.endswith("]") else path  # `system` has no fields.
