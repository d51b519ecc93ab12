"""Renders a conversation with one model's chat template, and tokenises it segment by segment."""

import re
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import NamedTuple

from rorqual.core.errors import RequestError
from rorqual.core.request import Image, Scope
from rorqual.frontend.conversation import Conversation
from rorqual.frontend.markup import Markup
from rorqual.frontend.parallel import encode_each
from rorqual.frontend.reply_parser import Start
from rorqual.frontend.templates import convention, harmony
from rorqual.frontend.templates.bookmarks import VARIABLE, Bookmark, Bookmarks
from rorqual.frontend.templates.control import MARK, ControlTokens, Segment, random_word, unmark
from rorqual.frontend.templates.images import ImageFormat
from rorqual.frontend.templates.mended import mended
from rorqual.frontend.templates.template import ChatTemplate, Clock, Template
from rorqual.frontend.templates.traits import ANSWER, FOLLOW_UP, QUESTION, Traits, try_render
from rorqual.frontend.templates.variables import Tagged, Turns, VariableBuilder, insert_tag
from rorqual.frontend.tokenizer import Tokenizer
from rorqual.frontend.tool_parsers import HARMONY
from rorqual.frontend.tool_parsers.harmony import END
from rorqual.images.layout import ImageLayout
from rorqual.util.lru import ScopedLru

_SEGMENT_BYTES = 64 << 20
_TURN, _REASONING, _CUT = random_word(), random_word(), random_word()
_PLACE_DIGITS = 7
_TAG = re.compile(rf"{_TURN}\d{{{_PLACE_DIGITS}}}|{_REASONING}")


class Recalled(NamedTuple):
    """This is an assistant's turn as the model generated it."""

    reasoning: str
    ids: bytes  # Packed. They are the whole segment, from the control token that opens the turn.


@dataclass(frozen=True, slots=True)
class Encoded:
    """This is a tokenised conversation, with what its next turn needs to resume from it."""

    ids: "array[int]"
    last: Segment  # The reply will complete it.
    opening: bytes  # Its ids, packed.
    start: Start
    turns: Turns
    settled: str  # The rendered text before the last segment.
    images: Sequence[str]  # Their digests, in order.
    bookmarks: Mapping[int, Bookmark]

    @property
    def settled_tokens(self) -> int:
        """The count of the ids before the last segment."""
        return len(self.ids) - len(self.opening) // self.ids.itemsize

    def is_settled_in(self, text: str) -> bool:
        """Whether `text` begins with the same segments, up to the last."""
        control, size = self.last[0], len(self.settled)
        return bool(control) and text.startswith(self.settled) and text.startswith(control, size)


def pack(ids: Sequence[int]) -> bytes:
    return array("I", ids).tobytes()


class ChatFormat:
    """A chat format is a template, with what probing found out about it. Threads may share it."""

    def __init__(
        self, template: str | Template, tokenizer: Tokenizer, images: ImageLayout | None = None
    ) -> None:
        if isinstance(template, str):
            template = ChatTemplate(template, tokenizer.named)
        self.tokenizer = tokenizer
        self.traits = Traits.probe(template)
        self.template = mended(template, self.traits)
        self.images = images and ImageFormat(images, self.template, tokenizer)
        in_replies = (*self.traits.tool_parser.markup, *(self.traits.thinking or ()))
        self.markup = Markup(tokenizer.added, in_replies)
        self.controls = ControlTokens(
            tokenizer, " ".join((template.source, *convention.MARKUP)), in_replies
        )
        self.boundary_ids = frozenset(self.controls.boundaries.values())
        self._segments: ScopedLru[bytes] = ScopedLru(_SEGMENT_BYTES)

        sample = try_render(self.template, (QUESTION, ANSWER, FOLLOW_UP))
        turn = "".join(text for _, text in self._split(sample) if ANSWER["content"] in text)
        # A turn's tokens can be put back only if it ends its segment, and the segment may begin
        # with what came before.
        self.ends_turns = bool(turn) and FOLLOW_UP["content"] not in turn
        self.begins_turns = QUESTION["content"] not in turn

    def stop_tokens(self, named: frozenset[int]) -> frozenset[int]:
        """Add what ends a turn to the checkpoint's stop tokens, which may leave it out."""
        added = self.tokenizer.added.items()
        named |= {id_ for id_, token in added if token.content in self.traits.tool_parser.stops}
        if self.traits.tool_parser is HARMONY:  # Its turns end as no reply does.
            return named - {self.markup.ids.get(END)}
        closer = try_render(self.template, (QUESTION, ANSWER), open_reply=False)
        closer = closer.partition(ANSWER["content"])[2].lstrip()
        return named | {id_ for id_, t in added if t.special and closer.startswith(t.content)}

    @property
    def image_layout(self) -> ImageLayout | None:
        return self.images.layout if self.images else None

    def encode(
        self,
        conversation: Conversation,
        limit: int,
        scope: Scope = Scope(),  # noqa: B008 (it is immutable)
        recalled: Mapping[int, Recalled] | None = None,
        clock: Clock = datetime.now,
        resume: tuple[Encoded, int] | None = None,
    ) -> Encoded:
        """Render and tokenise a conversation.

        `limit` only serves to refuse an enormous one without tokenising it. `resume` is an earlier
        result and a place before which it had the same messages, and the same of them recalled.
        """
        recalled = recalled or {}
        earlier, first = resume or (None, 0)
        builder = VariableBuilder(self.traits, self._bounded_mark(limit))
        bookmarks = Bookmarks(earlier.bookmarks if earlier else None)
        text, turns, images = self._render(
            builder, bookmarks, conversation, recalled, clock, earlier, first
        )
        ids, done = array("I"), 0
        if earlier and earlier.is_settled_in(text):
            ids = earlier.ids[: earlier.settled_tokens]
            done = len(earlier.settled)
        segments = self._split(text[done:])
        packed = self._tokenise(segments, text[:done], recalled, scope, limit)
        ids.frombytes(b"".join(packed))
        last = segments[-1]
        settled = text[: len(text) - len(last[0]) - len(last[1])]
        start = self._start(conversation, last[1])
        return Encoded(ids, last, packed[-1], start, turns, settled, images, bookmarks.left)

    def place_images(self, conversation: Conversation, encoded: Encoded) -> list[Image]:
        shown = [conversation.images[digest] for digest in encoded.images]
        return self.images.place(shown, encoded.ids) if self.images and shown else []

    def erase(self, selects: Callable[[str], bool]) -> None:
        self._segments.erase(selects)

    def _bounded_mark(self, limit: int) -> Callable[[str], str]:
        """Give a function that marks text, but first refuses an enormous one: marks lengthen it."""
        texts: list[str] = []
        room = max(2**20, 32 * limit)

        def mark(text: str) -> str:
            nonlocal room
            texts.append(text)
            if (room := room - len(text)) < 0:
                self.tokenizer.refuse_enormous("".join(texts), limit)
                room = sum(map(len, texts))
            return self.controls.mark(text)

        return mark

    def _render(
        self,
        builder: VariableBuilder,
        bookmarks: Bookmarks,
        conversation: Conversation,
        recalled: Mapping[int, Recalled],
        clock: Clock,
        earlier: Encoded | None,
        first: int,
    ) -> tuple[str, Turns, list[str]]:
        """Render the template, with the caller's text marked and the recalled turns tagged."""

        def tagged(place: int) -> Tagged | None:
            if not (turn := recalled.get(place)):
                return None
            reasoning = turn.reasoning and insert_tag(turn.reasoning, _REASONING)
            return Tagged(f"{_TURN}{place:0{_PLACE_DIGITS}}", reasoning)

        if conversation.continue_final:
            conversation = self._with_cut(conversation)
        try:
            variables = builder.opening(conversation)
            turns = builder.turns(
                conversation.messages, tagged, earlier.turns if earlier else None, first
            )
        except RecursionError:
            raise RequestError("the conversation is nested too deeply", "messages") from None
        variables["messages"] += turns.messages
        variables[VARIABLE] = bookmarks
        if self.traits.tool_parser is HARMONY:
            variables = harmony.adapt(variables)
        if self.images and conversation.images:
            text, images = self.images.render(variables, clock, conversation.images)
        else:
            text, images = self.template.render(variables, clock), []
        if conversation.continue_final:
            text, cut, _ = text.partition(_CUT)
            if not cut:
                raise RequestError("the chat template cannot continue this message", "messages")
        elif conversation.wants_thinking is False:
            text = self._with_reasoning_closed(text)
        return text, turns, images

    def _with_reasoning_closed(self, text: str) -> str:
        """Close the reasoning that a template without a switch always opens."""
        thinking = self.traits.thinking
        if not (thinking and text.rstrip().endswith(thinking.opener)):
            return text
        gap = "\n" if text.endswith("\n") else ""
        return f"{text}{gap}{thinking.closer}{gap}{gap}"

    def _split(self, marked: str) -> list[Segment]:
        segments = self.controls.split(marked)
        is_harmony = self.traits.tool_parser is HARMONY and END in self.markup.ids
        return harmony.split_turns(segments) if is_harmony else segments

    def _with_cut(self, conversation: Conversation) -> Conversation:
        *earlier, last = conversation.messages
        if self._continues_reasoning(conversation):
            last = replace(last, reasoning=f"{last.reasoning}{_CUT}")
        else:
            last = replace(last, content=last.content + _CUT)
        return replace(conversation, messages=[*earlier, last])

    def _continues_reasoning(self, conversation: Conversation) -> bool:
        last = conversation.messages[-1]
        return bool(self.traits.thinking and last.reasoning and not last.content)

    def _start(self, conversation: Conversation, ending: str) -> Start:
        thinking, ending = self.traits.thinking, ending.rstrip()
        if conversation.continue_final:
            return "reasoning" if self._continues_reasoning(conversation) else "answer"
        if not thinking or ending.endswith(thinking.closer):
            return "answer"
        return "reasoning" if ending.endswith(thinking.opener) else "either"

    def _tokenise(
        self,
        segments: list[Segment],
        before: str,
        recalled: Mapping[int, Recalled],
        scope: Scope,
        limit: int,
    ) -> list[bytes]:
        """Tokenise segments. They are cached by scope, or timing would tell of others' text."""
        packed: list[bytes] = []
        new: dict[Segment, list[int]] = {}
        known, seen = self._segments.get, set[str]()
        for control, text in segments:
            if recalled and (at := text.find(_TURN)) >= 0:
                tag = text[at : at + len(_TURN) + _PLACE_DIGITS]
                turn = recalled[int(tag[len(_TURN) :])]
                # A template may repeat a call's name, and so its tag, in the call's result.
                is_turn = tag not in seen and tag not in before
                seen.add(tag)
                # A template that drops past reasoning does as the model was trained.
                if is_turn and (not turn.reasoning or _REASONING in text):
                    packed.append(turn.ids)
                    continue
            if (ids := known((scope, control, text))) is None:
                new.setdefault((control, text), []).append(len(packed))
            packed.append(ids or b"")

        self.tokenizer.refuse_enormous(unmark("".join(text for _, text in new)), limit)
        marked = [control + _TAG.sub(MARK, text) for control, text in new]
        encoded = map(pack, encode_each(self.controls.encode, marked))
        for ((control, text), places), ids in zip(new.items(), encoded, strict=True):
            size = text.__sizeof__() + len(ids) + len(scope.salt)
            self._segments.put((scope, control, text), ids, size)
            for place in places:
                packed[place] = ids
        return packed
