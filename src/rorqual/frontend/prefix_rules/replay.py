"""Giving a replayed reply the very tokens that the model generated.

A reply's note is named by the meaning of the conversation up to and including that reply. So only
the same reply in the same place finds it.
"""

from collections.abc import Sequence

from rorqual.frontend.conversation import Conversation
from rorqual.frontend.prefix_rules.digests import digest
from rorqual.frontend.prefix_rules.metadata import ScopedMetadata
from rorqual.frontend.templates.chat_format import Recalled


def remember(link: bytes, turn: Recalled, metadata: ScopedMetadata) -> None:
    """Two replies may differ only in their reasoning, so that gets a name too."""
    reasoning = turn.reasoning.encode()
    note = len(reasoning).to_bytes(4) + reasoning + turn.ids
    metadata.put(_name(link), note)
    if turn.reasoning:
        metadata.put(_name(link, turn.reasoning.strip()), note)


def recall(
    conversation: Conversation, links: Sequence[bytes], first: int, metadata: ScopedMetadata
) -> dict[int, Recalled]:
    """By place, from `first` on. The newest are sought first, being the likeliest to exist."""
    messages, recalled = conversation.messages, {}
    for place in reversed(range(first, len(messages) - conversation.continue_final)):
        if messages[place].role == "assistant":
            reasoning = (messages[place].reasoning or "").strip()
            if note := metadata.get_if_likely(_name(links[place + 1], reasoning)):
                end = 4 + int.from_bytes(note[:4])
                recalled[place] = Recalled(note[4:end].decode(), note[end:])
    return recalled


def _name(link: bytes, reasoning: str = "") -> bytes:
    return b"reply:" + (digest(link, reasoning) if reasoning else link)
