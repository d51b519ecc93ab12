"""Turns a conversation into a template's variables, with all of the caller's text marked."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from rorqual.frontend.conversation import (
    SWITCHES,
    SYSTEM_ROLES,
    Conversation,
    JsonSchema,
    Message,
    Tool,
)
from rorqual.frontend.templates import convention
from rorqual.frontend.templates.normalise import arguments_of
from rorqual.frontend.templates.traits import NO_THINK, Json, Traits
from rorqual.prompt.parts import ToolCall
from rorqual.util.cancellation import checkpoint


class Tagged(NamedTuple):
    """These words go into an assistant's message, to find it again in the template's output."""

    tag: str
    reasoning: str  # In place of the message's own, with any tag already in it.


def insert_tag(text: str, tag: str) -> str:
    """Put the tag behind the first character that no template would trim."""
    at = len(text) - len(text.lstrip()) + 1
    return text[:at] + tag + text[at:]


class Turns(NamedTuple):
    """These are a template's messages from the assistant's first on. Later ones change none."""

    messages: list[Json]
    # By the place of an assistant's message, or of the end: the messages and calls before it.
    counts: dict[int, tuple[int, int]]

    def first_after_user(self) -> int:
        """Give the place of the first turn after the last message that is shown as a user's."""
        places = reversed(range(len(self.messages)))
        user = next((place for place in places if self.messages[place]["role"] == "user"), -1)
        return next(place for place, (before, _) in self.counts.items() if before > user)


class VariableBuilder:
    """A builder makes the variables for one rendering."""

    def __init__(self, traits: Traits, mark: Callable[[str], str]) -> None:
        self._traits = traits
        self._mark = mark
        self._messages: list[Json] = []
        self._calls = 0
        self._unanswered: list[Json] = []  # What the next results say of their calls, last first.
        self._joinable = False  # The last message was made a user's, and may take in more.
        self._is_asked = False  # The user has spoken, and only calls and results have followed.

    def opening(self, conversation: Conversation) -> Json:
        """Give all the variables, with the messages before the assistant's first."""
        given = _settings(conversation, self._traits) | dict(conversation.variables)
        settings: Json = self._marked(given)
        tools = [self._definition(tool) for tool in conversation.tools if not tool.deferred]
        system = list(takewhile(is_system, conversation.messages))
        texts = [(self._role(message), self._text(message)) for message in system]
        if tools and not self._traits.tools:
            role, text = texts.pop() if texts else ("system", "")
            offer = convention.tools(tools, self._traits.tool_parser)
            texts.append((role, _paragraphs(text, offer)))
        if self._traits.no_think and settings.get("enable_thinking") is False:
            role, text = texts.pop(0) if texts else ("system", "")
            texts.insert(0, (role, _paragraphs(text, NO_THINK)))
        self._add_system(texts)
        first_role = next((m.role for m in conversation.messages[len(system) :][:1]), None)
        if self._traits.needs_question and first_role != "user" and not self._is_asked:
            self._add({"role": "user", "content": ""})
        for message in takewhile(_is_not_assistant, conversation.messages[len(system) :]):
            self._add_other(message)
        return (
            settings
            | ({"tools": tools} if tools and self._traits.tools else {})
            | {"messages": self._messages}
            | {"add_generation_prompt": conversation.open_reply and not conversation.continue_final}
        )

    def turns(
        self,
        messages: Sequence[Message],
        tagged: Callable[[int], Tagged | None],
        earlier: Turns | None = None,
        first: int = 0,
    ) -> Turns:
        """Lay out the turns, reusing those of `earlier` before the assistant's message `first`."""
        self._messages, self._joinable, counts = [], False, {}
        if earlier and first in earlier.counts:
            kept, self._calls = earlier.counts[first]
            self._messages = earlier.messages[:kept]
            spoken = (each["role"] for each in reversed(self._messages) if _is_spoken(each))
            self._is_asked = next(spoken, "user" if self._is_asked else None) == "user"
            counts = {place: count for place, count in earlier.counts.items() if place < first}
        else:
            first = len(list(takewhile(_is_not_assistant, messages)))
        for place, message in enumerate(messages[first:], first):
            if message.role == "assistant":
                counts[place] = len(self._messages), self._calls
                self._add_assistant(message, tagged(place))
            else:
                self._add_other(message)
        counts[len(messages)] = len(self._messages), self._calls
        return Turns(self._messages, counts)

    def _add_system(self, opening: list[tuple[str, str]]) -> None:
        if not opening:
            return
        whole = "\n".join(text for _, text in opening)
        if not self._traits.system:
            self._add_as_user(whole)
        elif self._traits.later_system:
            self._messages += ({"role": role, "content": text} for role, text in opening)
        else:
            self._messages.append({"role": "system", "content": whole})

    def _add_other(self, message: Message) -> None:
        checkpoint()
        traits, text = self._traits, self._text(message)
        fields = {"name": self._mark(message.name)} if message.name else {}
        if message.role == "tool":
            if not traits.results:
                return self._add_as_user(convention.result(text))
            if not (self._unanswered or traits.stray_results):
                calls = [ToolCall("", convention.UNKNOWN_TOOL, "{}")]
                self._add_assistant(Message("assistant", "", tool_calls=calls), None)
            fields = self._unanswered.pop() if self._unanswered else {"tool_call_id": "call99999"}
        elif message.role == "user":
            if not traits.repeated_roles and self._last_role() == "user":
                return self._add_as_user(text)
        elif not traits.later_system:
            return self._add_as_user(convention.later_system(text))
        return self._add({"role": self._role(message), "content": text, **fields})

    def _add_as_user(self, text: str) -> None:
        if self._joinable or (not self._traits.repeated_roles and self._last_role() == "user"):
            self._messages[-1]["content"] += "\n\n" + text
        else:
            self._add({"role": "user", "content": text})
        self._joinable = True

    def _add_assistant(self, message: Message, tagged: Tagged | None) -> None:
        checkpoint()
        traits, mark = self._traits, self._mark
        tag, reasoning = tagged or ("", message.reasoning or "")
        # Templates ask whether a field is defined, so an absent one must not be None.
        turn: Json = {"role": "assistant"}
        self._unanswered = []
        if message.tool_calls:
            text = mark(message.content) if message.content.strip() else ""
            text = self._add_calls(turn, message, text, tag)
        else:
            text = mark(insert_tag(message.content, tag) if tag else message.content)
        if reasoning and traits.reasoning:
            turn["reasoning_content"] = mark(reasoning)
        elif reasoning and (thinking := traits.thinking):
            text = thinking.enclose(mark(reasoning)) + text
        if message.name:
            turn["name"] = mark(message.name)
        turn["content"] = text
        self._add(turn)

    def _add_calls(self, turn: Json, message: Message, text: str, tag: str) -> str:
        """Add the calls to the turn, or to its text if the template cannot. Give that text."""
        calls = []
        for call in message.tool_calls:
            # A client's ids mean nothing to the model, and Mistral's templates need this form.
            call_id, name = f"call{self._calls % 10**5:05}", self._mark(call.full_name)
            self._calls += 1
            self._unanswered.append({"name": name, "tool_call_id": call_id})
            calls.append((call_id, name + tag, self._marked(arguments_of(call))))
        self._unanswered.reverse()
        if len(calls) > self._traits.calls_per_turn:
            written = self._traits.tool_parser.write([(name, given) for _, name, given in calls])
            return f"{text}\n{written}" if text else written
        turn["tool_calls"] = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": given}}
            for call_id, name, given in calls
        ]
        return text

    def _add(self, message: Json) -> None:
        """Append a message, after any empty turn that the template wants before it."""
        if _is_spoken(message):
            role = message["role"]
            if self._traits.alternates and self._is_asked == (role == "user"):
                self._add({"role": "assistant" if self._is_asked else "user", "content": ""})
            if not (self._traits.empty_turns or message["content"].strip()):
                message["content"] = convention.NOTHING[role]
            self._is_asked = role == "user"
        self._messages.append(message)
        self._joinable = False

    def _last_role(self) -> str | None:
        return self._messages[-1]["role"] if self._messages else None

    def _role(self, message: Message) -> str:
        unknown = message.role == "developer" and not self._traits.developer
        return "system" if unknown else message.role

    def _text(self, message: Message) -> str:
        text = self._mark(message.content)
        if not message.loads:
            return text
        return _paragraphs(text, convention.loaded_tools(map(self._definition, message.loads)))

    def _definition(self, tool: Tool) -> Any:
        described = {"description": tool.description} if tool.description else {}
        function = {"name": tool.full_name, **described, "parameters": tool.schema}
        return {"type": "function", "function": self._marked(function)}

    def _marked(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._mark(value)
        if isinstance(value, dict):
            checkpoint()
            return {self._marked(key): self._marked(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._marked(item) for item in value]
        return value


def is_system(message: Message) -> bool:
    return message.role in SYSTEM_ROLES


def _is_spoken(message: Json) -> bool:
    """Say if it is the user's or an answer. Templates that count turns count only these."""
    return message["role"] in ("user", "assistant") and "tool_calls" not in message


def _is_not_assistant(message: Message) -> bool:
    return message.role != "assistant"


def _settings(conversation: Conversation, traits: Traits) -> Json:
    """Give thinking, effort and format under each of the names that templates know them by."""
    settings: Json = {}
    if (thinking := conversation.wants_thinking) is not None:
        settings |= dict.fromkeys(SWITCHES, thinking)
    if thinking and conversation.effort:
        settings["reasoning_effort"] = traits.efforts.get(conversation.effort, conversation.effort)
    if isinstance(format_ := conversation.format, JsonSchema) and format_.schema:
        settings["response_format"] = format_.schema
    return settings


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
