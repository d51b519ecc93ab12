"""Renders DeepSeek-V4.1's prompts, which have no template, with the publisher's own package."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from rorqual.core.errors import RequestError, StartupError
from rorqual.frontend.templates.template import Clock
from rorqual.frontend.tokenizer import Tokenizer
from rorqual.frontend.tool_parsers.dsml import TOKEN as DSML
from rorqual.frontend.tool_parsers.json_text import dump_json

_SYSTEM = "<\uff5cSystem\uff5c>"
_EFFORTS = {"medium": "high"}


def is_deepseek_v41(tokenizer: Tokenizer) -> bool:
    return {DSML, _SYSTEM} <= {token.content for token in tokenizer.added.values()}


class DeepSeekTemplate:
    """This is a `Template` around the deepseek-recipe package."""

    def __init__(self) -> None:
        try:
            import deepseek_recipe
        except ImportError:
            raise StartupError(
                "this model's prompt format needs the deepseek extra (pip install '.[deepseek]'), "
                "or a template from --chat-template"
            ) from None
        self._package = deepseek_recipe
        self._encoding = deepseek_recipe.DeepseekV41Encoding()
        kinds = deepseek_recipe.SpecialToken
        self._assistant, self._end = kinds.Assistant.default_str(), kinds.Eos.default_str()
        written = (kinds.Bos, kinds.Eos, kinds.System, kinds.User, kinds.Assistant, kinds.Dsml)
        controls = (
            each.default_str() for each in (*written, kinds.ThinkingStart, kinds.ThinkingEnd)
        )
        # What would be looked for in a template's source.
        self.source = " ".join((deepseek_recipe.__version__, "reasoning_content", *controls))

    def render(self, variables: Mapping[str, Any], clock: Clock = datetime.now) -> str:
        recipe, messages = self._package, variables["messages"]
        opens = variables.get("add_generation_prompt", True)
        closes = not opens and messages[-1]["role"] == "assistant"
        effort = variables.get("reasoning_effort")
        try:
            conversation = recipe.Conversation(
                [self._message(each, closes and each is messages[-1]) for each in messages],
                thinking_mode=variables.get("thinking", True)
                and variables.get("enable_thinking", True),
                tools=[
                    recipe.ToolDefinition(**each["function"])
                    for each in variables.get("tools") or ()
                ],
                reasoning_effort=_EFFORTS.get(effort or "", effort),
                response_schema=variables.get("response_format"),
            )
            text = self._encoding.render_conversation(conversation).prompt
        except Exception as error:  # The package refuses a caller's values in many ways.
            raise RequestError(
                f"the prompt format cannot render this: {error}", "messages"
            ) from None
        if opens:
            return text
        return text + self._end if closes else text.rpartition(self._assistant)[0]

    def _message(self, message: Mapping[str, Any], is_last: bool) -> Any:
        recipe, content = self._package, message["content"]
        match message["role"]:
            case "assistant":
                calls = [
                    recipe.ToolCall(
                        each["id"], (f := each["function"])["name"], dump_json(f["arguments"])
                    )
                    for each in message.get("tool_calls", ())
                ]
                reasoning = message.get("reasoning_content")
                return recipe.AssistantMessage(content, reasoning, calls or None, prefix=is_last)
            case "tool":
                return recipe.ToolMessage(content, message.get("tool_call_id"))
            case "user":
                return recipe.UserMessage(content)
        return recipe.SystemMessage(content)
