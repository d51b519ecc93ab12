"""Renders a conversation to token ids, under the rules that keep its prefix stable."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache, partial

from rorqual.core.options import PrefixRule
from rorqual.core.request import Image
from rorqual.frontend.conversation import Conversation, Tool
from rorqual.frontend.grammars.replies import is_constrained, reply_grammar
from rorqual.frontend.grammars.schemas import as_required
from rorqual.frontend.prefix_rules import replay
from rorqual.frontend.prefix_rules.canonicalise import as_first_spelled, canonicalise
from rorqual.frontend.prefix_rules.dates import pinned_moment
from rorqual.frontend.prefix_rules.digests import Digests, definition, digest, sorted_json
from rorqual.frontend.prefix_rules.histories import Histories, History, normalise_new
from rorqual.frontend.prefix_rules.metadata import ScopedMetadata
from rorqual.frontend.reply_parser import ReplySpec
from rorqual.frontend.templates.chat_format import ChatFormat, Encoded, Recalled
from rorqual.frontend.templates.normalise import callable_tools, offered_tools
from rorqual.frontend.templates.template import Clock


@dataclass(frozen=True, slots=True)
class ChatPrompt:
    """A chat prompt is a conversation's token ids, with what they were rendered from."""

    conversation: Conversation  # Normalised and canonicalised.
    digests: Digests
    shown_tools: Sequence[Tool]
    options: str  # All else that the template was given, as JSON.
    recalled: Mapping[int, Recalled]
    clock: Clock
    encoded: Encoded
    images: Sequence[Image]


def render_chat(
    conversation: Conversation,
    chat: ChatFormat,
    rules: Collection[PrefixRule],
    metadata: ScopedMetadata,
    histories: Histories,
    limit: int,
    now: datetime,
) -> ChatPrompt:
    """Render a conversation, and tokenise what is new in it. This may wait for the store."""
    given = conversation.messages
    earlier = histories.find(given, metadata, now.timestamp())
    conversation, normalised = normalise_new(conversation, chat.traits.thinking, earlier)
    conversation = canonicalise(conversation, rules)
    messages, first_link = conversation.messages, _first_link(conversation, chat, metadata.model)

    # The work for the messages before `first` was done in an earlier turn.
    if (first := earlier.resumes_at(messages, first_link) if earlier else None) is None:
        earlier, first = None, 0
    known = earlier.digests if earlier else Digests.begin(first_link)
    digests = known.then(first, messages[first:])
    recalled = {p: t for p, t in earlier.recalled.items() if p < first} if earlier else {}
    if "replay" in rules and chat.ends_turns:
        recalled |= replay.recall(conversation, digests.links, first, metadata)

    tools = [tool for tool in conversation.tools if not tool.deferred]
    if "schema-order" in rules:  # Only for the prompt: a grammar follows the request's order.
        tools = as_first_spelled(tools, metadata)
    pinned: Clock = cache(partial(pinned_moment, messages, digests.links, metadata, now))
    clock = pinned if "date" in rules else lambda: now
    encoded = chat.encode(
        replace(conversation, tools=tools),
        limit,
        metadata.scope,
        recalled,
        clock,
        (earlier.encoded, first) if earlier else None,
    )
    images = chat.place_images(conversation, encoded)

    if not conversation.continue_final:  # Its last message is laid out as no later one is.
        checked_at = earlier.checked_at if earlier else now.timestamp()
        history = History(normalised, messages, digests, recalled, encoded, checked_at)
        histories.keep(given, history, metadata)
    options = sorted_json(_options(conversation))
    return ChatPrompt(conversation, digests, tools, options, recalled, clock, encoded, images)


def reply_spec(prompt: ChatPrompt, chat: ChatFormat) -> tuple[ReplySpec, str | None]:
    """Say what a reply may hold, and give the grammar that enforces it, if one is needed."""
    conversation, traits = prompt.conversation, chat.traits
    offered = offered_tools(conversation)
    tools = callable_tools(conversation, offered)
    if conversation.tool_choice.mode == "required":
        tools = as_required(tools)
    spec = ReplySpec(
        chat.markup,
        traits.thinking,
        prompt.encoded.start,
        traits.tool_parser if tools else None,
        tools,
        conversation.tool_choice.parallel,
        formatted=conversation.format is not None,
    )
    if not is_constrained(conversation, offered):
        return spec, None
    return spec, reply_grammar(conversation, spec, traits.tool_parser)


def _first_link(conversation: Conversation, chat: ChatFormat, model: bytes) -> bytes:
    """Give the digest from which the chain of the messages' digests starts."""
    if chat.begins_turns:
        return model
    # A turn's segment then holds some of what came before it, which must not have changed.
    tools = [definition(tool) for tool in conversation.tools]
    return digest(model, sorted_json([tools, *_options(conversation)]))


def _options(chat: Conversation) -> list[object]:
    return [chat.variables, chat.wants_thinking, chat.effort, repr(chat.format)]
