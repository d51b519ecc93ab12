"""The tokens that serving a corpus would generate, compute and find in the cache."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from blake3 import blake3

from rorqual.core.errors import RequestError
from rorqual.frontend.conversation import Conversation, Message
from rorqual.frontend.text_processor import TextProcessor
from rorqual.tools.vocab.corpus import Corpus, blaming

MOST_SUPPORT = 50  # Conversations that hold a text, beyond which they are not counted.

_LONGEST = 1 << 24  # Tokens of a prompt.
_OPENING = 16  # Tokens that a template may write only before a reply, such as <think>.
_OTHER_REPLY = Message("assistant", "\N{SNOWMAN}")
_DATE = datetime(2025, 1, 1)  # For templates that show one, so that a run can be repeated.


class Turn(NamedTuple):
    """A request and its reply, which ends with its stop token."""

    prompt: "array[int]"
    reply: "array[int]"


@dataclass(slots=True)
class Usage:
    """A count of tokens, or of the times that a passage is served, by how."""

    generated: int = 0
    computed: int = 0
    cached: int = 0


@dataclass(slots=True)
class Passage(Usage):
    """A reply, or a prompt's run of tokens from one control token to the next, and its uses."""

    ids: Sequence[int] = ()
    written: int = 0  # The times that it stands in the corpus.
    conversations: set[int] = field(default_factory=set)  # Up to `MOST_SUPPORT` of those.


def read_turns(corpus: Corpus, processor: TextProcessor, what: str | None) -> Iterator[list[Turn]]:
    """Stream each entry's turns, as the model's template and tokenizer spell them."""
    processor.require_chat()
    for entry, conversation in corpus.read(what):
        with blaming(corpus.path, entry.line):
            turns = [_turn(conversation, place, processor) for place in entry.replies]
        yield turns


def _turn(conversation: Conversation, place: int, processor: TextProcessor) -> Turn:
    def encode(*reply: Message) -> "array[int]":
        messages = [*conversation.messages[:place], *reply]
        part = replace(conversation, messages=messages, open_reply=not reply, continue_final=False)
        return processor.chat_for(part).encode(part, _LONGEST, clock=lambda: _DATE).ids

    prompt, whole = encode(), encode(conversation.messages[place])
    start = shared_length(prompt, whole)
    if len(prompt) - start > _OPENING:  # The template lays a prompt out anew once it is answered.
        start = shared_length(encode(_OTHER_REPLY), whole)
    else:
        del prompt[start:]
    if not (reply := whole[start:]):
        raise RequestError(f"the chat template leaves out the reply in messages[{place}]")
    ends = [at for at, token in enumerate(reply, 1) if token in processor.defaults.stop_tokens]
    return Turn(prompt, reply[: ends[-1]] if ends else reply)


def shared_length(a: "array[int]", b: "array[int]") -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(np.asarray(a)[:length] != np.asarray(b)[:length])
    return int(differences[0]) if len(differences) else length


class Traffic:
    """A corpus's distinct passages, as served by a prefix cache that forgets nothing."""

    def __init__(self, controls: Iterable[int]) -> None:
        self._controls = np.array(list(controls))
        self._passages: dict[bytes, Passage] = {}
        self._prefixes: set[bytes] = set()
        self.conversations = self.requests = 0

    @classmethod
    def of(cls, corpus: Corpus, processor: TextProcessor, what: str) -> "Traffic":
        traffic = cls(processor.tokenizer.added)
        for number, turns in zip(
            corpus.numbers(), read_turns(corpus, processor, what), strict=True
        ):
            traffic.add(number, turns)
        return traffic

    @property
    def passages(self) -> list[Passage]:
        return list(self._passages.values())

    def usage(self) -> Usage:
        total = Usage()
        for each in self._passages.values():
            total.generated += each.generated * len(each.ids)
            total.computed += each.computed * len(each.ids)
            total.cached += each.cached * len(each.ids)
        return total

    def add(self, conversation: int, turns: Iterable[Turn]) -> None:
        """Serve consecutive turns of the conversation with this number."""
        history = array("I")
        held: list[tuple[Passage, int, bytes]] = []  # With its end, and a digest up to there.
        for prompt, reply in turns:
            shared = shared_length(history, prompt)
            while held and held[-1][1] > shared:
                held.pop()
            for passage, _, _ in held:
                passage.cached += 1
            _, end, prefix = held[-1] if held else (None, 0, b"")
            for ids in (*self._split(prompt[end:]), reply):
                passage = self._passage(ids, conversation)
                end, prefix = end + len(ids), blake3(prefix + ids.tobytes()).digest(16)
                if ids is reply:
                    passage.generated += 1
                elif prefix in self._prefixes:
                    passage.cached += 1
                else:
                    passage.computed += 1
                self._prefixes.add(prefix)
                held.append((passage, end, prefix))
            history = prompt + reply
            self.requests += 1
        self.conversations = max(self.conversations, conversation + 1)

    def _split(self, ids: "array[int]") -> list["array[int]"]:
        cuts = {0, *np.flatnonzero(np.isin(ids, self._controls)).tolist(), len(ids)}
        return [ids[start:end] for start, end in pairwise(sorted(cuts))]

    def _passage(self, ids: "array[int]", conversation: int) -> Passage:
        key = ids.tobytes()
        passage = self._passages.setdefault(key, Passage(ids=memoryview(key).cast("I")))
        passage.written += 1
        if len(passage.conversations) < MOST_SUPPORT:
            passage.conversations.add(conversation)
        return passage
