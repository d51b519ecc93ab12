"""Parses how a request switches, limits and shows reasoning, in the spelling of any API."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from rorqual.core.errors import UnsupportedError
from rorqual.frontend.conversation import SWITCHES, Conversation, Display, Effort
from rorqual.server.common.constraints import Constrained
from rorqual.server.common.encoding import Json

Budget = Annotated[int, Meta(ge=-1, le=2**63 - 1)]  # Of tokens. -1 is as if none were given.
ReasoningFormat = Literal["auto", "deepseek", "parsed", "none", "raw", "deepseek-legacy", "hidden"]

_OFF = ("none", "off", "false", "disable", "disabled")
_ON = ("on", "true", "enable", "enabled", "adaptive", "auto")
_EFFORTS: dict[str, Effort] = {
    "minimal": "low",
    "low": "low",
    "high": "high",
    "xhigh": "max",
    "max": "max",
    "ultra": "max",
}
_DISPLAYS: dict[ReasoningFormat | None, Display] = {
    "none": "text",
    "raw": "text",
    "deepseek-legacy": "both",
    "hidden": "hidden",
}


class ThinkingConfig(msgspec.Struct):
    type: str | None = None
    budget_tokens: Budget | None = None


class ReasoningConfig(msgspec.Struct):
    effort: str | None = None
    enabled: bool | None = None  # This and the next two are OpenRouter's.
    max_tokens: Budget | None = None
    exclude: bool | None = None


class BudgetFields(Constrained, kw_only=True):
    """These are the names that other servers have for a budget."""

    thinking_token_budget: Budget | None = None  # vLLM's.
    reasoning_budget_tokens: Budget | None = None  # This and the next two are llama.cpp's.
    thinking_budget_tokens: Budget | None = None
    reasoning_budget: Budget | None = None
    thinking_budget: Budget | None = None  # DashScope's.

    def budgets(self) -> Iterator[tuple[str, int]]:
        for name in BudgetFields.__struct_fields__[len(Constrained.__struct_fields__) :]:
            if (tokens := getattr(self, name)) not in (None, -1):
                yield name, tokens

    def refuse_budgets(self) -> None:
        for name, _ in self.budgets():
            raise UnsupportedError(name, "a budget for reasoning in a raw prompt's reply")


class ReasoningFields(BudgetFields, kw_only=True):
    """Every chat API takes these. A bare value in place of an object is a switch or an effort."""

    chat_template_kwargs: Json | None = None
    thinking: ThinkingConfig | bool | str | None = None
    enable_thinking: bool | str | None = None
    think: bool | str | None = None  # Ollama's.
    reasoning: ReasoningConfig | bool | str | None = None
    reasoning_effort: str | None = None
    reasoning_budget_message: Annotated[str, Meta(max_length=4096)] | None = None
    reasoning_format: ReasoningFormat | None = None  # llama.cpp's and Groq's.
    include_reasoning: bool | None = None
    separate_reasoning: bool | None = None  # SGLang's.

    def with_reasoning(self, conversation: Conversation, effort: str | None = None) -> Conversation:
        """Add these fields to a conversation. `effort` is from the API's own place for it."""
        switch, budget = self.thinking, None
        if isinstance(switch, ThinkingConfig):
            budget = switch.budget_tokens
            switch = switch.type not in _OFF if switch.type else None
        reasoning = self.reasoning
        if not isinstance(reasoning, ReasoningConfig):
            reasoning = ReasoningConfig(_word(reasoning))
        variables = _with_switches_read(self.chat_template_kwargs or {})
        own = [each for each in (budget, reasoning.max_tokens) if each is not None]

        # The first of these decides: a switch wins over an effort, and that over a budget.
        given = [switch, self.enable_thinking, self.think, reasoning.enabled]
        given += [effort, self.reasoning_effort, reasoning.effort, *map(bool, own)]
        words = [word for word in map(_word, given) if word]
        is_on = words[0] not in _OFF if words else None
        levels = (_EFFORTS.get(word, "medium") for word in words if word not in (*_ON, *_OFF))

        budgets = [*own, *(tokens for _, tokens in self.budgets())]
        if type(hint := variables.get("thinking_budget")) is int and hint < 2**63:
            budgets.append(hint)
        return replace(
            conversation,
            variables=variables,
            thinking=is_on,
            effort=next(levels, None) if is_on else None,
            reasoning_budget=min((each for each in budgets if each >= 0), default=None),
            budget_message=self.reasoning_budget_message or "",
            display=self._display(reasoning),
        )

    def _display(self, reasoning: ReasoningConfig) -> Display:
        if reasoning.exclude or self.include_reasoning is False:
            return "hidden"
        inline = self.separate_reasoning is False
        return _DISPLAYS.get(self.reasoning_format, "text" if inline else "apart")


REASONING_FIELDS = ReasoningFields.__struct_fields__[len(Constrained.__struct_fields__) :]


def _word(value: bool | str | None) -> str | None:
    return None if value is None else str(value).lower()


def _with_switches_read(variables: Json) -> Json:
    """Read switches that came as text, since a template takes even "false" for true."""
    read: dict[str, Any] = {}
    for name in SWITCHES:
        if isinstance(value := variables.get(name), str) and value.lower() in ("true", "false"):
            read[name] = value.lower() == "true"
    if variables.get("reasoning_effort") == "none" and variables.keys().isdisjoint(SWITCHES):
        read[SWITCHES[0]] = False
    return variables | read
