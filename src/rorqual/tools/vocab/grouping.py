"""Finds the conversations in a log, which holds each one again for every turn.

A reply must count once. Otherwise one conversation's text passes for what many share, and is both
mined and held out.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from rorqual.frontend.conversation import Message
from rorqual.frontend.prefix_rules.digests import Digests


class Entry(NamedTuple):
    """An entry of the corpus, which has all of a conversation or some of its turns."""

    number: int  # Among the file's JSON values.
    line: int
    digest: bytes
    replies: tuple[int, ...]  # The places of the replies that count here.
    conversation: bytes  # The digest of one of its entries.


class _Reply(NamedTuple):
    place: int
    link: bytes  # A digest of it and of all before it.
    text: bytes  # A digest of it alone.
    asked: bytes | None  # Of the message that it answers, unless a client has cut that off.
    previous: bytes | None  # Of the reply before it.


class _Found(NamedTuple):
    number: int
    line: int
    replies: list[_Reply]


class Grouping:
    """Takes a log's entries in any order, and keeps only their digests."""

    def __init__(self) -> None:
        self._longest: dict[bytes, _Found] = {}  # By their last links. No entry goes on from these.
        self._continued: set[bytes] = set()
        self._endings: dict[bytes, dict[bytes, _Reply]] = defaultdict(dict)  # By text, and by link.

    def add(self, number: int, line: int, messages: Sequence[Message]) -> None:
        replies = list(_replies(messages))
        if not any(each.place for each in replies):  # The first message has no prompt.
            return
        *earlier, last = replies
        self._endings[last.text][last.link] = last
        if last.link not in self._continued:
            self._longest.setdefault(last.link, _Found(number, line, replies))
            for each in earlier:
                self._continued.add(each.link)
                self._longest.pop(each.link, None)

    def entries(self) -> tuple[Entry, ...]:
        """Give the entries, each with the replies that count in it.

        One that branches share goes to the highest digest, so it is held out only if all of them
        are. Those with which most entries begin are a prompt's own examples, and go to none.
        """
        shared = Counter(each.link for found in self._longest.values() for each in found.replies)
        taken = {link for link, count in shared.items() if count > len(self._longest) / 2}
        conversations, counted, entries = self._conversations(), set[tuple[bytes, bytes]](), []
        for digest, (number, line, replies) in sorted(self._longest.items(), reverse=True):
            conversation = conversations[digest]
            own = [
                each
                for each in replies
                if each.place
                and each.link not in taken
                and self._origin(each) in (None, each.link)
                and (conversation, each.text) not in counted
            ]
            taken.update(each.link for each in replies)
            counted.update((conversation, each.text) for each in own)
            entries.append(Entry(number, line, digest, tuple(r.place for r in own), conversation))
        return tuple(sorted(entries))

    def _origin(self, reply: _Reply) -> bytes | None:
        """Give the link of the entry in which a reply was made, if only one ends with its text.

        An equal reply to another message, after another reply, is a coincidence.
        """
        if len(endings := self._endings.get(reply.text, {})) != 1:
            return None
        [made] = endings.values()
        is_quoted = reply.asked in (made.asked, None) or reply.previous == made.previous
        return made.link if is_quoted else None

    def _conversations(self) -> dict[bytes, bytes]:
        """Join each entry to the longest that quotes its last reply after other messages.

        That is its later turn, though a clock in the prompt has moved or the history was trimmed.
        """
        later: dict[bytes, bytes] = {}
        by_length = sorted(self._longest.items(), key=lambda each: (len(each[1].replies), each[0]))
        for digest, found in by_length:
            for origin in map(self._origin, found.replies):
                if origin and origin != digest and origin in self._longest:
                    later[origin] = digest
        return _ends_of_chains(self._longest, later)


def links_of(messages: Sequence[Message]) -> list[bytes]:
    """Give a digest of the messages as far as each."""
    return Digests.begin(b"").then(0, messages).links[1:]


def _replies(messages: Sequence[Message]) -> Iterator[_Reply]:
    asked = previous = None
    for place, (message, link) in enumerate(zip(messages, links_of(messages), strict=True)):
        [text] = links_of([message])
        if message.role in ("user", "tool"):
            asked = text
        elif message.role == "assistant" and (
            message.content or message.tool_calls or message.reasoning
        ):
            yield _Reply(place, link, text, asked, previous)
            previous = text


def _ends_of_chains(starts: Iterable[bytes], following: dict[bytes, bytes]) -> dict[bytes, bytes]:
    ends: dict[bytes, bytes] = {}
    for at in sorted(starts):
        chain = set()
        while at not in ends and at not in chain:
            chain.add(at)
            at = following.get(at, at)
        ends |= dict.fromkeys(chain, ends.get(at, at))
    return ends
