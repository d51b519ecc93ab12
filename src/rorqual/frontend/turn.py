"""One turn of a chat: its prompt, what its replies may hold, and what is kept of them."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cache, partial

from rorqual.core.options import PrefixRule
from rorqual.frontend.conversation import Conversation, Message
from rorqual.frontend.grammars.replies import is_constrained, reply_grammar
from rorqual.frontend.prefix_rules import replay
from rorqual.frontend.prefix_rules.canonicalise import as_first_spelled, canonicalise
from rorqual.frontend.prefix_rules.dates import pinned_moment
from rorqual.frontend.prefix_rules.digests import Digests, definition, digest, sorted_json
from rorqual.frontend.prefix_rules.histories import Histories, History
from rorqual.frontend.prefix_rules.metadata import ScopedMetadata
from rorqual.frontend.reply import Reply
from rorqual.frontend.reply_parser import Expectation
from rorqual.frontend.templates.chat_format import ChatFormat, Recalled, pack
from rorqual.frontend.templates.normalise import callable_tools, normalise, offered_tools
from rorqual.frontend.templates.template import Clock


class Turn:
    def __init__(
        self,
        conversation: Conversation,
        chat: ChatFormat,
        rules: Collection[PrefixRule],
        metadata: ScopedMetadata,
        histories: Histories,
        limit: int,
        now: datetime,
    ) -> None:
        """This may wait for notes, so keep it off the event loop."""
        self.conversation = conversation = canonicalise(normalise(conversation), rules)
        self._chat, self._metadata = chat, metadata
        self._replays = "replay" in rules and chat.ends_turns
        messages, first_link = conversation.messages, self._first_link()
        earlier, first = histories.find(messages, first_link, metadata, now.timestamp())
        known = earlier.digests if earlier else Digests.begin(first_link)
        self.digests = known.then(first, messages[first:])

        recalled = {p: t for p, t in earlier.recalled.items() if p < first} if earlier else {}
        if self._replays:
            recalled |= replay.recall(conversation, self.digests.links, first, metadata)
        self.shown_tools = [tool for tool in conversation.tools if not tool.deferred]
        if "schema-order" in rules:  # Only for the prompt: a grammar follows the request's order.
            self.shown_tools = as_first_spelled(self.shown_tools, metadata)
        clock: Clock = cache(partial(pinned_moment, messages, self.digests.links, metadata, now))
        self._encoded = chat.encode(
            replace(conversation, tools=self.shown_tools),
            limit,
            metadata.scope,
            recalled,
            clock if "date" in rules else lambda: now,
            (earlier.encoded, first) if earlier else None,
        )
        self.ids = self._encoded.ids
        self.images = chat.place_images(conversation, self._encoded)
        if not conversation.continue_final:  # Its last message is laid out as no later one is.
            checked_at = earlier.checked_at if earlier else now.timestamp()
            history = History(messages, self.digests, recalled, self._encoded, checked_at)
            histories.keep(history, metadata)

    def expect(self) -> tuple[Expectation, str | None]:
        """What a reply may hold, and the grammar that holds the model to it if one is needed."""
        conversation, traits = self.conversation, self._chat.traits
        offered = offered_tools(conversation)
        tools = callable_tools(conversation, offered)
        expected = Expectation(
            self._chat.markup,
            traits.thinking,
            self._encoded.start,
            traits.tool_parser if tools else None,
            tools,
            conversation.tool_choice.parallel,
            formatted=conversation.format is not None,
        )
        if not is_constrained(conversation, offered):
            return expected, None
        return expected, reply_grammar(conversation, expected, traits.tool_parser)

    def remember(self, reply: Reply) -> tuple[Digests, Sequence[int]] | None:
        """Keep the reply's tokens for its replay. Returns them, and the conversation with it."""
        whole = reply.whole()
        if not whole or not (whole.text.strip() or whole.calls):
            return None
        ids = reply.token_ids
        if whole.stop_string:
            ids = self._before(whole.stop_string, ids)
        elif ids[-1] in reply.request.stop_tokens:
            ids = ids[:-1]
        # Past the end of its turn, a model may have written anything.
        if not ids or not self._chat.boundary_ids.isdisjoint(ids):
            return None

        messages, continued = self.conversation.messages, self.conversation.continue_final
        begun = messages[-1] if continued else Message("assistant", "")
        reasoning = (begun.reasoning or "") + whole.reasoning
        message = Message("assistant", begun.content + whole.text, None, reasoning, whole.calls)
        digests = self.digests.then(len(messages) - continued, [message])
        if self._replays:
            turn = Recalled(reasoning.strip(), self._encoded.opening + pack(ids))
            replay.remember(digests.links[-1], turn, self._metadata)
        return digests, ids

    def _first_link(self) -> bytes:
        if self._chat.begins_turns:
            return self._metadata.model
        # A turn's segment then holds some of what came before it, which must not have changed.
        chat = self.conversation
        tools = [definition(tool) for tool in chat.tools]
        head = [tools, chat.variables, chat.wants_thinking, chat.effort, repr(chat.format)]
        return digest(self._metadata.model, sorted_json(head))

    def _before(self, stop: str, ids: list[int]) -> list[int]:
        """The tokens before a stop string, or none if it begins inside a token."""
        pieces, tail, spelled = self._chat.tokenizer.pieces, b"", stop.encode(errors="replace")
        for end in reversed(range(len(ids))):
            tail = pieces[ids[end]] + tail
            if spelled in tail:
                return ids[:end] if tail.startswith(spelled) else []
        return []
