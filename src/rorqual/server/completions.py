"""Parses and answers OpenAI's Completions API."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

from rorqual.core.errors import RequestError, UnsupportedError
from rorqual.core.events import Token
from rorqual.frontend.detokenizer import Detokenizer
from rorqual.frontend.generation import Generation
from rorqual.frontend.infill import Infill
from rorqual.frontend.pipeline import Pipeline
from rorqual.frontend.reply import Delta
from rorqual.frontend.tokenizer import Tokenizer
from rorqual.server.adapter import ParsedRequest
from rorqual.server.common.choices import ChoicesAdapter, ChoicesBody
from rorqual.server.common.constraints import OutputFormat
from rorqual.server.common.encoding import Json
from rorqual.server.common.logprobs import MAX_LOGPROBS, Alternatives, finite, token_name, written
from rorqual.server.common.reasoning import BudgetFields
from rorqual.server.common.sampling import MAX_REPLIES
from rorqual.server.parsing import JsonBody, parse

DEFAULT_MAX_TOKENS = 16  # As at OpenAI.


class CompletionBody(ChoicesBody, kw_only=True):
    prompt: str | list[int | str | list[int]]
    echo: bool | None = None
    logprobs: Alternatives | None = None
    suffix: str | None = None
    best_of: int | None = None
    response_format: OutputFormat | None = None

    def prompts(self) -> Sequence[str | list[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        kinds = set(map(type, self.prompt))
        if kinds <= {int}:
            return [cast(list[int], self.prompt)]
        if int in kinds:
            raise RequestError("prompt must be text, token ids, or a list of either", "prompt")
        return cast(list[str | list[int]], self.prompt)

    def infills(self) -> list[Infill]:
        """Give each prompt as the text before a gap, if there is a suffix."""
        if not self.suffix:
            return []
        if self.echo:
            raise UnsupportedError("echo", "echo together with a suffix")
        if not all(isinstance(prompt, str) for prompt in self.prompts()):
            raise RequestError("with a suffix, prompt must be text", "prompt")
        return [Infill(cast(str, prompt), self.suffix) for prompt in self.prompts()]


def parse_request(pipeline: Pipeline, request_id: str, data: JsonBody) -> ParsedRequest:
    body = parse(data, CompletionBody)
    if (body.best_of or 1) > (body.n_cmpl or body.n or 1):
        raise UnsupportedError("best_of", "more candidates than n")
    prompts, shared = body.prompts(), parse(data, BudgetFields)
    shared.refuse_budgets()
    is_limited = body.max_tokens is not None or body.n_predict is not None
    settings = body.choices_settings(
        pipeline,
        body.max_tokens if is_limited else DEFAULT_MAX_TOKENS,
        format=shared.format(body.response_format, "response_format"),
        logprobs=body.logprobs,
        score_prompt=bool(body.echo and (body.logprobs is not None or body.n_probs)),
    )
    if (replies := len(prompts) * settings.n) > MAX_REPLIES:
        message = f"n times the number of prompts must be at most {MAX_REPLIES}, not {replies}"
        raise RequestError(message, "prompt")

    def make_adapter(generation: Generation) -> CompletionsAdapter:
        tokens = sum(len(reply.request.prompt) for reply in generation.replies)
        if (
            settings.score_prompt
            and (count := tokens * (1 + (settings.logprobs or 0))) > MAX_LOGPROBS
        ):
            raise RequestError(
                f"the answer would hold {count} log-probabilities of prompts, and the limit is "
                f"{MAX_LOGPROBS}: that is their tokens, times n, times one more than logprobs",
                "logprobs",
            )
        echoed = prompts if body.echo else ()
        return CompletionsAdapter(pipeline, request_id, body, settings, generation, echoed)

    return ParsedRequest(body.infills() or prompts, settings, make_adapter)


@dataclass(eq=False, repr=False)
class CompletionsAdapter(ChoicesAdapter):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    echoed: Sequence[str | list[int]]  # The prompts, if the answer repeats them.
    _cursors: dict[int, "_Cursor"] = field(default_factory=dict)  # By reply.

    def choice(self, delta: Delta) -> Json:
        echo = ""
        if self.echoed and delta.first:
            prompt = self.echoed[delta.index // self.settings.n]
            echo = prompt if isinstance(prompt, str) else self.tokenizer.decode(prompt)
        return {
            "index": delta.index,
            "text": echo + delta.text,
            "logprobs": None if self.settings.logprobs is None else self._logprobs(delta, echo),
            "finish_reason": delta.finish,
        }

    def work(self, delta: Delta) -> int:
        prompt = self.generation.replies[delta.index].request.prompt
        return super().work(delta) + (len(prompt) if self.echoed and delta.first else 0)

    def _logprobs(self, delta: Delta, echo: str) -> Json:
        tokens: list[Token] = []
        offsets: list[int] = []
        if delta.first:
            self._cursors[delta.index] = _Cursor(self.tokenizer, len(echo))
            if self.echoed:
                prompt = self.generation.replies[delta.index].request.prompt
                tokens = [Token(prompt[0]), *delta.prompt_scores]  # Nothing predicts the first.
                offsets = _offsets_in(echo, prompt, self.tokenizer)
        # A stop token is listed too: evaluation harnesses count entries from the end.
        tokens += delta.tokens
        offsets += [self._cursors[delta.index].place(token.id) for token in delta.tokens]
        return {
            "tokens": [token_name(self.tokenizer.pieces[token.id]) for token in tokens],
            "token_logprobs": [None if t.logprob is None else finite(t.logprob) for t in tokens],
            "top_logprobs": [None if t.logprob is None else written(self._top(t)) for t in tokens],
            "text_offset": offsets,
        }

    def _top(self, token: Token) -> dict[str, float]:
        top: dict[str, float] = {}
        for token_id, logprob in (*token.top, (token.id, token.logprob)):
            top.setdefault(token_name(self.tokenizer.pieces[token_id]), finite(logprob))
        return top


class _Cursor:
    """A cursor finds where in the text each generated token begins."""

    def __init__(self, tokenizer: Tokenizer, start: int) -> None:
        self._detokenizer = Detokenizer(tokenizer, new_text=False)
        self._offset = start

    def place(self, token_id: int) -> int:
        start = self._offset
        self._offset += len(self._detokenizer.add(token_id))
        return start


def _offsets_in(text: str, ids: Sequence[int], tokenizer: Tokenizer) -> list[int]:
    """Find each token in a prompt. What the tokenizer added, such as BOS, takes no room."""
    detokenizer = Detokenizer(tokenizer, new_text=False, show_special=True)
    offsets, offset = [], 0
    for token_id in ids:
        offsets.append(offset)
        piece = detokenizer.add(token_id)
        if not text.startswith(piece, offset):
            piece = "" if token_id in tokenizer.special_ids else piece.removeprefix(" ")
        offset = min(offset + len(piece), len(text))
    return offsets
