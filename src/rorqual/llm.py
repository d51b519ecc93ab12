"""The Python API: a model in this process, with no server."""

import ctypes
import os
import secrets
import sys
import weakref
from collections.abc import Generator, Iterable, Mapping, Sequence, Set
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self, TypeVar, cast, overload

import numpy as np

from rorqual.core.errors import EngineError, RequestError
from rorqual.core.options import (
    BackendName,
    EngineOptions,
    Isa,
    KvFormat,
    PrefixRule,
    Replay,
    WeightFormat,
)
from rorqual.core.request import SAMPLING_FIELDS
from rorqual.frontend.conversation import Conversation, Format
from rorqual.frontend.generation import Generation
from rorqual.frontend.miss_analysis.miss import Miss
from rorqual.frontend.pipeline import Prompt
from rorqual.frontend.pooling import Vector
from rorqual.frontend.reply import Delta, Finish, Reply
from rorqual.frontend.settings import Settings
from rorqual.images.local import with_image_urls
from rorqual.loading import Place, Size, open_pipeline, read_store_options
from rorqual.prompt.parts import Part, Text, ToolCall
from rorqual.server.chat_completions.request import ChatHistory
from rorqual.server.common.reasoning import REASONING_FIELDS
from rorqual.server.parsing import convert
from rorqual.server.pooling import EmbeddingsBody, PoolingBody, RerankBody
from rorqual.util.loop_thread import LoopThread
from rorqual.util.units import parse_size

T = TypeVar("T")
B = TypeVar("B", bound=PoolingBody)
Messages = Sequence[Mapping[str, Any]]


_ENGINE = EngineOptions()
# The keywords of a call. These belong to the conversation, and are read as in Chat Completions.
_OF_CHAT = {
    *("tools", "tool_choice", "parallel_tool_calls", "continue_final_message"),
    *("response_format", "structured_outputs", *REASONING_FIELDS),
}
_OF_REPLY = {*SAMPLING_FIELDS, "max_tokens", "stop", "ignore_eos", "logprobs", "cache_salt"}
_OF_ANY_PROMPT = {"response_format", "structured_outputs", "chat_template_kwargs"}
_OF_ANSWERS = {"encoding_format", "return_documents"}  # They only shape an HTTP answer.


@dataclass(frozen=True, slots=True, kw_only=True)
class Completion:
    """A finished reply. `str()` gives its text."""

    text: str
    token_ids: list[int]  # All that were generated, a final stop token included.
    finish_reason: Finish
    prompt_tokens: int
    cached_tokens: int
    logprobs: list[float] | None  # One for each of `token_ids`, if asked for.
    top_logprobs: list[dict[int, float]] | None  # By token id, likeliest first.
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)  # Only those that are whole.
    miss: Miss | None = None  # Why the prompt lost tokens that an earlier one had computed.
    unenforced: Sequence[str] = ()  # Keywords of schemas that the reply was not held to.

    @property
    def message(self) -> dict[str, Any]:
        """The reply in OpenAI's shape, to append to the messages of the next turn."""
        extras = {
            "reasoning_content": self.reasoning,
            "tool_calls": [_as_sent(call) for call in self.tool_calls],
        }
        return {"role": "assistant", "content": self.text} | {k: v for k, v in extras.items() if v}

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, slots=True)
class Ranked:
    """A document, by its index among those that were given, and its score."""

    index: int
    relevance_score: float


class LLM:
    """A model, by its hub name or folder. The options are those of `rorqual serve`.

    Calls block, and may come from any thread of the process that made it; calls that overlap are
    batched.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        backend: BackendName = "cpu",
        device: str | None = None,
        threads: int | None = None,
        isa: Isa | None = None,
        weights: WeightFormat | None = None,
        lora: Place | None = None,
        kv: KvFormat | None = None,
        memory: int | str | None = None,
        max_context: int | None = None,
        draft: Place | None = None,
        replay: Replay | None = None,
        pipeline_parallel: int = _ENGINE.pipeline_parallel,
        expert_parallel: int = _ENGINE.expert_parallel,
        redundant_experts: int = _ENGINE.redundant_experts,
        rebalance_steps: int = _ENGINE.rebalance_steps,
        chat_template: Place | None = None,
        reasoning_budget: int | None = None,
        disable_rule: PrefixRule | Sequence[PrefixRule] | None = None,
        image_host: str | Sequence[str] | None = None,
        store: Place | Sequence[Place] | None = None,
        store_size: Size | Sequence[Size] | None = None,
        retention: str | None = None,
        store_writes: Size | None = None,
        store_key: Place | None = None,
    ) -> None:
        options = EngineOptions(
            backend=backend,
            device=device,
            threads=threads,
            isa=isa,
            weights=weights,
            lora=os.fspath(lora) if isinstance(lora, os.PathLike) else lora,
            kv=kv,
            memory=parse_size("memory", memory) if isinstance(memory, str) else memory,
            max_context=max_context,
            replay=replay,
            pipeline_parallel=pipeline_parallel,
            expert_parallel=expert_parallel,
            redundant_experts=redundant_experts,
            rebalance_steps=rebalance_steps,
            draft=os.fspath(draft) if isinstance(draft, os.PathLike) else draft,
            max_queue=sys.maxsize,  # A long list of prompts waits its turn.
        )
        template = None if chat_template is None else Path(chat_template)
        storing = read_store_options(store, store_size, retention, store_writes, store_key)
        with ExitStack() as stack:
            self._pipeline = stack.enter_context(
                open_pipeline(
                    os.fspath(model),
                    options,
                    template,
                    storing,
                    disable_rule,
                    image_host,
                    reasoning_budget,
                )
            )
            self._loop = stack.enter_context(closing(LoopThread()))
            self._pid = os.getpid()
            self._close = weakref.finalize(self, _close_in, self._pid, stack.pop_all())

    @overload
    def generate(self, prompt: str | Sequence[int], **settings: Any) -> Completion: ...
    @overload
    def generate(
        self, prompt: Sequence[str | Sequence[int]], **settings: Any
    ) -> list[Completion]: ...
    def generate(self, prompt: Any, **settings: Any) -> Completion | list[Completion]:
        """Continue a text or a list of token ids; or each of a list of such prompts."""
        single = not isinstance(prompt, list | tuple) or _starts_with(prompt, int)
        prompts = [_raw(each) for each in ([prompt] if single else prompt)]
        completions = self._complete(prompts, settings)
        return completions[0] if single else completions

    @overload
    def chat(self, messages: str | Messages, **settings: Any) -> Completion: ...
    @overload
    def chat(self, messages: Sequence[Messages], **settings: Any) -> list[Completion]: ...
    def chat(self, messages: Any, **settings: Any) -> Completion | list[Completion]:
        """Answer messages in OpenAI's shape, or one user's text; or each of a list of chats."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        single = not _starts_with(messages, list | tuple)
        chats = [_conversation(each, settings) for each in ([messages] if single else messages)]
        completions = self._complete(chats, settings)
        return completions[0] if single else completions

    def stream(
        self, prompt: str | Sequence[int] | Messages, **settings: Any
    ) -> Generator[str, None, None]:
        """The text of one reply, as it comes. Closing or dropping the generator cancels it.

        Messages are answered as by `chat`; text and token ids are continued as by `generate`.
        """
        return _text_of(self.stream_parts(prompt, **settings))

    def stream_parts(
        self, prompt: str | Sequence[int] | Messages, **settings: Any
    ) -> Generator[Part, None, None]:
        """As `stream`, with reasoning and tool calls too."""
        is_chat = _starts_with(prompt, Mapping)
        only = _conversation(prompt, settings) if is_chat else _raw(prompt)
        return self._stream(self._prepare([only], settings))

    def embed(self, texts: str | Iterable[str | Iterable[int]], **settings: Any) -> Vector:
        """Give a text's vector, or a row for each of a list. Settings are as in /v1/embeddings."""
        given = _listed(texts)
        single = isinstance(given, str) or _starts_with(given, int)
        body = self._pooling_body(EmbeddingsBody, settings, input=given)
        call = body.prepare(self._pipeline, secrets.token_hex(12), limited=False)
        vectors = np.array([*map(call.finish, _wait(self._loop.submit(call.pooling.results())))])
        return vectors[0] if single else vectors

    def rerank(self, query: str, documents: Iterable[str], **settings: Any) -> list[Ranked]:
        """Score documents for a query, and give the best first. Settings are as in /v1/rerank."""
        body = self._pooling_body(RerankBody, settings, query=query, documents=_listed(documents))
        call = body.prepare(self._pipeline, secrets.token_hex(12), limited=False)
        results = _wait(self._loop.submit(call.pooling.results()))
        return [Ranked(*each) for each in call.ranking(results, body.top_n)]

    def close(self) -> None:
        """Cancel what is running and free the model."""
        self._close()
        vars(self).pop("_pipeline", None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise EngineError(
                "this LLM was made before a fork, and its threads stayed in the parent process: "
                "call it from threads, or make an LLM in each process"
            )

    def _check_open(self, settings: Mapping[str, Any], known: Set[str]) -> None:
        if unknown := settings.keys() - known:
            raise TypeError(f"unknown setting {min(unknown)!r}")
        self._check_process()
        if not self._close.alive:
            raise EngineError("this LLM is closed")

    def _pooling_body(self, shape: type[B], settings: Mapping[str, Any], **inputs: object) -> B:
        self._check_open(settings, {*shape.__struct_fields__} - {*inputs, *_OF_ANSWERS})
        return convert({**settings, **inputs}, shape)

    def _prepare(self, prompts: Sequence[Prompt], settings: Mapping[str, Any]) -> Generation:
        self._check_open(settings, _OF_CHAT | _OF_REPLY)
        given = {name: _plain(value) for name, value in settings.items() if name in _OF_REPLY}
        if not isinstance(given.get("cache_salt") or "", str):
            raise RequestError("cache_salt must be a string", "cache_salt")
        if not all(isinstance(prompt, Conversation) for prompt in prompts):
            given["format"] = _raw_format(settings)
        return self._pipeline.prepare(secrets.token_hex(12), prompts, Settings.of(**given))

    def _complete(self, prompts: Sequence[Prompt], settings: Mapping[str, Any]) -> list[Completion]:
        generation = self._prepare(prompts, settings)

        async def run() -> list[Delta]:
            async with generation:
                return await generation.whole()

        wholes = _wait(self._loop.submit(run()))
        misses = map(generation.miss, range(len(prompts)))
        each = zip(generation.replies, wholes, misses, strict=True)
        return [_completion(*ended, generation.unenforced) for ended in each]

    def _stream(self, generation: Generation) -> Generator[Part, None, None]:
        parts: SimpleQueue[Part | None] = SimpleQueue()

        async def run() -> None:
            async with generation:
                while deltas := await generation.read():
                    for part in deltas[0].parts:
                        parts.put(part)

        self._check_process()
        future = self._loop.submit(run())
        future.add_done_callback(lambda _: parts.put(None))
        try:
            for part in iter(parts.get, None):
                yield part
                self._check_process()
            _wait(future)
        finally:
            future.cancel()


def _close_in(pid: int, stack: ExitStack) -> None:
    """Close a model, unless this is a forked child, which must leave its parent's alone."""
    if os.getpid() == pid:
        stack.close()
    else:  # Never freed, even at exit: that would wait for threads that are not here.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(stack))


def _wait(future: Future[T]) -> T:
    try:
        return future.result()
    except CancelledError:
        raise EngineError("this LLM is closed") from None
    finally:
        future.cancel()  # After Ctrl-C, the work must not go on.


def _text_of(parts: Generator[Part, None, None]) -> Generator[str, None, None]:
    with closing(parts):
        yield from (part.text for part in parts if isinstance(part, Text))


def _starts_with(items: object, kind: Any) -> bool:
    return isinstance(items, Sequence) and len(items) > 0 and isinstance(items[0], kind)


def _listed(items: object) -> object:
    """Turn arrays, columns and generators into lists. Bytes are left, to be refused."""
    if isinstance(items, np.ndarray | np.generic):
        items = items.tolist()
    if isinstance(items, Iterable) and not isinstance(items, str | bytes | Mapping):
        return list(map(_listed, items))
    return _plain(items)


def _raw(prompt: object) -> str | list[int]:
    if isinstance(prompt, str):
        return prompt
    if not isinstance(prompt, Sequence):
        raise RequestError("prompt must be text or a list of token ids", "prompt")
    return list(map(_plain, prompt))


def _plain(value: Any) -> Any:
    """Turn such as `True` or NumPy's floats into the types that other processes can be sent."""
    match value:
        case int():
            return int(value)
        case float():
            return float(value)
        case str():
            return "".join(value)  # `str` would give an enum's name.
        case Mapping():
            return {_plain(key): _plain(each) for key, each in value.items()}
    return value


def _conversation(messages: object, settings: Mapping[str, Any]) -> Conversation:
    fields = {name: value for name, value in settings.items() if name in _OF_CHAT}
    return convert(fields | {"messages": with_image_urls(messages)}, ChatHistory).conversation()


def _raw_format(settings: Mapping[str, Any]) -> Format | None:
    for name in sorted(_OF_CHAT - _OF_ANY_PROMPT):
        if settings.get(name):
            raise RequestError(f"{name} needs messages, not a raw prompt", name)
    return _conversation([{"role": "user", "content": ""}], settings).format


def _as_sent(call: ToolCall) -> dict[str, Any]:
    kind, key = ("custom", "input") if call.custom else ("function", "arguments")
    return {"id": call.id, "type": kind, kind: {"name": call.full_name, key: call.arguments}}


def _completion(
    reply: Reply, whole: Delta, miss: Miss | None, unenforced: Sequence[str]
) -> Completion:
    assert whole.finish
    scored = reply.request.logprobs is not None
    return Completion(
        text=whole.text,
        token_ids=[token.id for token in whole.tokens],
        finish_reason=whole.finish,
        prompt_tokens=len(reply.request.prompt),
        cached_tokens=reply.cached_tokens or 0,
        logprobs=[cast(float, token.logprob) for token in whole.tokens] if scored else None,
        top_logprobs=[dict(token.top) for token in whole.tokens] if scored else None,
        reasoning=whole.reasoning,
        tool_calls=whole.calls,
        miss=miss,
        unenforced=unenforced,
    )
