"""The `replay` rule gives a reply that is sent back the very tokens that the model generated.

A reply's metadata entry is named by the meaning of the conversation up to and including that reply.
So only the same reply in the same place finds it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from rorqual.frontend.conversation import Conversation, Message
from rorqual.frontend.prefix_rules.digests import Digests, digest
from rorqual.frontend.prefix_rules.metadata import ScopedMetadata
from rorqual.frontend.reply import Reply
from rorqual.frontend.templates.chat_format import ChatFormat, Encoded, Recalled, pack


class GeneratedTurn(NamedTuple):
    """This is a finished reply, as the assistant's turn that the next request will hold."""

    digests: Digests  # Of the conversation with this turn.
    reasoning: str
    ids: Sequence[int]  # Without a stop token or a stop string.


def generated_turn(
    reply: Reply, conversation: Conversation, digests: Digests, chat: ChatFormat
) -> GeneratedTurn | None:
    """Give the turn that a reply adds, unless it is empty or its tokens say more than its text."""
    whole = reply.whole()
    if not whole or not (whole.text.strip() or whole.calls):
        return None
    ids = reply.token_ids
    if whole.stop_string:
        ids = _before(whole.stop_string, ids, chat)
    elif ids[-1] in reply.request.stop_tokens:
        ids = ids[:-1]
    # Past the end of its turn, a model may have written anything.
    if not ids or not chat.boundary_ids.isdisjoint(ids):
        return None

    messages, continued = conversation.messages, conversation.continue_final
    begun = messages[-1] if continued else Message("assistant", "")
    reasoning = (begun.reasoning or "") + whole.reasoning
    message = Message("assistant", begun.content + whole.text, None, reasoning, whole.calls)
    return GeneratedTurn(digests.then(len(messages) - continued, [message]), reasoning.strip(), ids)


def remember(turn: GeneratedTurn, prompt: Encoded, metadata: ScopedMetadata) -> None:
    """Store a turn's tokens for `recall`."""
    link, reasoning = turn.digests.links[-1], turn.reasoning.encode()
    entry = len(reasoning).to_bytes(4) + reasoning + prompt.opening + pack(turn.ids)
    metadata.put(_name(link), entry)
    if turn.reasoning:  # Two replies may differ only in their reasoning.
        metadata.put(_name(link, turn.reasoning), entry)


def recall(
    conversation: Conversation, links: Sequence[bytes], first: int, metadata: ScopedMetadata
) -> dict[int, Recalled]:
    """Find the stored turns from `first` on, by place. The newest, and likeliest, go first."""
    messages, recalled = conversation.messages, {}
    for place in reversed(range(first, len(messages) - conversation.continue_final)):
        if messages[place].role == "assistant":
            reasoning = (messages[place].reasoning or "").strip()
            if entry := metadata.get_if_likely(_name(links[place + 1], reasoning)):
                end = 4 + int.from_bytes(entry[:4])
                recalled[place] = Recalled(entry[4:end].decode(), entry[end:])
    return recalled


def _before(stop: str, ids: list[int], chat: ChatFormat) -> list[int]:
    """Give the tokens before a stop string, or none if it begins inside a token."""
    tail, spelled = b"", stop.encode(errors="replace")
    for end in reversed(range(len(ids))):
        tail = chat.tokenizer.pieces[ids[end]] + tail
        if spelled in tail:
            return ids[:end] if tail.startswith(spelled) else []
    return []


def _name(link: bytes, reasoning: str = "") -> bytes:
    """Name an entry. Clients respace reasoning and quote its lines, which changes no name."""
    gist = "".join(reasoning.replace(">", "").split())
    return b"reply:" + (digest(link, gist) if gist else link)
