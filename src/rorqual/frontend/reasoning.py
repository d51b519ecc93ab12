"""Spells a budget for reasoning in one model's tokens, and shows reasoning as a caller wants it."""

from rorqual.core.request import Marker, ReasoningBudget
from rorqual.frontend.conversation import Conversation, Display
from rorqual.frontend.markup import THINK, Markup
from rorqual.frontend.reply_parser import ReplySpec
from rorqual.frontend.templates.control import ControlTokens
from rorqual.frontend.tool_parsers.harmony import ANALYSIS, ASSISTANT, CHANNEL, END, MESSAGE, START
from rorqual.prompt.parts import Part, Reasoning, Text


def reasoning_budget(
    conversation: Conversation, spec: ReplySpec, controls: ControlTokens, default: int | None
) -> ReasoningBudget | None:
    """Give the budget of a reply that can reason. If it is told not to, that is none at all."""
    thinking, tokens = spec.thinking, conversation.reasoning_budget
    tokens, message = default if tokens is None else tokens, conversation.budget_message
    if conversation.wants_thinking is False:
        tokens, message = 0, ""
    if tokens is None or not thinking or spec.start == "answer":
        return None
    endings, closers, reopener = [thinking.gap + thinking.closer], [thinking.closer], ""
    if thinking is ANALYSIS:  # The next header is forced too, or the model might reason on.
        channels = [] if conversation.tool_choice.mode == "required" else [f"final{MESSAGE}"]
        channels += ["commentary"] if spec.tools else []
        endings = [f"{END}{ASSISTANT}{CHANNEL}{channel}" for channel in channels]
        closers, reopener = [END, START, CHANNEL], ASSISTANT + thinking.opener
    # Where the closer is plain text, one in the message would end the reasoning early.
    message = controls.mark(message.partition(thinking.closer)[0])
    return ReasoningBudget(
        tokens=tokens,
        closings=[controls.encode(message + ending) for ending in endings],
        opener=_marker(thinking.opener if spec.start == "either" else "", spec.markup),
        closers=[_marker(closer, spec.markup) for closer in closers],
        reopener=_marker(reopener, spec.markup),
    )


def _marker(spelling: str, markup: Markup) -> Marker:
    pieces = enumerate(markup.split(spelling))
    return [markup.ids[piece] if place % 2 else piece for place, piece in pieces if piece]


class ReasoningDisplay:
    """A display passes one reply's parts on, with reasoning apart, in the text, or left out."""

    def __init__(self, display: Display) -> None:
        self._display = display
        self._pieces: list[str] = []  # Of reasoning that the text has yet to close.

    def show(self, part: Part) -> list[Part]:
        if not isinstance(part, Reasoning):
            return [self._close(), part] if self._pieces else [part]
        if self._display in ("text", "both"):
            self._pieces.append(part.text)
        if self._display == "text":
            return [Text(part.text if len(self._pieces) > 1 else f"{THINK.opener}\n{part.text}")]
        return [] if self._display == "hidden" else [part]

    def _close(self) -> Text:
        """A copy comes in one piece, since some APIs would begin a block at each change of kind."""
        pieces, self._pieces = self._pieces, []
        is_copy = self._display == "both"
        return Text(THINK.enclose("".join(pieces)) if is_copy else f"\n{THINK.closer}\n\n")
