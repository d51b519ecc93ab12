"""A Responses request as a conversation."""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from rorqual.core.errors import RequestError, UnsupportedError
from rorqual.frontend.conversation import Conversation, Message
from rorqual.frontend.settings import Settings
from rorqual.server.common.constraints import Constrained, OutputFormat
from rorqual.server.common.content import MAX_MESSAGES, Thinking, read_thinking, required
from rorqual.server.common.encoding import Json
from rorqual.server.common.sampling import Count, SamplingBody
from rorqual.server.common.tools import GivenChoice, ToolSpec, read_choice, read_tools
from rorqual.server.responses.items import Item, read_items
from rorqual.server.responses.store import ResponseStore


class ReasoningOptions(msgspec.Struct):
    effort: str | None = None


class TextOptions(msgspec.Struct):
    format: OutputFormat | None = None


class ResponsesHistory(Constrained, kw_only=True):
    """The fields that make the conversation."""

    input: str | Annotated[list[Item], Meta(max_length=MAX_MESSAGES)] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[ToolSpec] | None = None
    tool_choice: GivenChoice = None
    parallel_tool_calls: bool | None = None
    thinking: Thinking | None = None
    reasoning: ReasoningOptions | None = None
    text: TextOptions | None = None
    chat_template_kwargs: Json | None = None
    continue_final_message: bool | None = None
    conversation_: Any = msgspec.field(default=None, name="conversation")
    prompt: Any = None

    def items(self, archive: ResponseStore) -> list[Item]:
        """The request's own, with references looked up."""
        if isinstance(self.input, str):
            return [Item(role="user", content=self.input)]
        return [
            archive.item(required(item.id, f"input[{n}].id"), f"input[{n}].id")
            if item.is_reference
            else item
            for n, item in enumerate(self.input or ())
        ]

    def conversation(self, archive: ResponseStore, items: Sequence[Item]) -> Conversation:
        if self.conversation_:
            raise UnsupportedError("conversation", "stored conversations; use previous_response_id")
        if isinstance(self.prompt, dict):
            raise UnsupportedError("prompt", "stored prompts")
        messages = (
            [Message("system", self.instructions, path="instructions")] if self.instructions else []
        )
        earlier = archive.history(self.previous_response_id)
        messages += read_items(
            [("previous_response_id", item) for item in earlier]
            + [(f"input[{index}]", item) for index, item in enumerate(items)]
        )
        if not messages:
            raise RequestError("input is required", "input")
        thinking, effort = read_thinking(
            self.thinking, (self.reasoning or ReasoningOptions()).effort
        )
        conversation = Conversation(
            messages,
            self.chat_template_kwargs or {},
            continue_final=self._continues(items),
            tools=read_tools(self.tools, "tools"),
            tool_choice=read_choice(self.tool_choice, self.parallel_tool_calls, "tool_choice"),
            thinking=thinking,
            effort=effort,
            format=self.format(self.text.format if self.text else None, "text.format"),
        )
        archive.permit.check()  # What was read from the archive may have been purged since.
        return conversation

    def _continues(self, items: Sequence[Item]) -> bool:
        if self.continue_final_message is not None or not items:
            return bool(self.continue_final_message)
        return items[-1].is_unfinished_text


class ResponsesBody(SamplingBody, kw_only=True):
    max_output_tokens: Count | None = None
    store: bool | None = None
    background: bool | None = None
    include: list[str] | None = None
    # These only come back in the response.
    metadata: Json | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    reasoning: Json | None = None
    text: Json | None = None

    def read(self) -> Settings:
        if self.background:
            raise UnsupportedError("background", "responses in the background")
        if "message.output_text.logprobs" in (self.include or ()):
            raise UnsupportedError("include", "log-probabilities in Responses")
        return self.settings(self.max_output_tokens)
