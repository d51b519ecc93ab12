"""Embeds texts and scores documents. Each result is kept as metadata, and so is computed once."""

import asyncio
import math
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Self

import msgspec
import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from rorqual.core.errors import ContextOverflowError, EngineError, RequestError
from rorqual.core.events import Prefilled, Prefilling
from rorqual.core.metadata import MetadataStore
from rorqual.core.request import Request, Sampling
from rorqual.frontend.erasable import ErasableService
from rorqual.frontend.generation import Generation, Usage
from rorqual.frontend.pending import PendingResult
from rorqual.frontend.pipeline import CacheAccess, Pipeline
from rorqual.frontend.pooling_format import Limit
from rorqual.frontend.settings import Settings
from rorqual.util.cancellation import checkpoint

Input = str | Sequence[int]
Vector = NDArray[np.float32]

MAX_INPUTS = 2048
MAX_TOKENS = 2**21  # Of a call's inputs that have to be computed.
MAX_REPEATED_BYTES = 2**25  # Of a call's prompt and query, counted once for each input.
_SUBMITTED = 128  # A call's inputs that the service has at once.
_MISSING_SECONDS = 2.0  # That a call may spend on asking a slow store for what it lacks.
_LENGTH = struct.Struct("<I")  # A record is its input's tokens, and then the result as float32.
_GREEDY = Sampling(temperature=0)


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolingSettings:
    """What a caller asks of its vectors or scores, in any API."""

    prompt: str | None = None  # It goes before each text, or before the query.
    prompt_name: str | None = None  # Of one of the checkpoint's.
    truncate: bool = False
    max_tokens: int | None = None  # Of an input, if less than the context.
    dimensions: int | None = None
    cache_salt: str | None = None
    limited: bool = True  # The call's size is, since others share the server.


@dataclass(eq=False, slots=True)
class _Item:
    """One distinct input of a call."""

    name: bytes
    ids: Sequence[int] = ()  # Until it is computed.
    result: bytes | None = None
    pending: PendingResult | None = None  # Unless it was found.
    uses: int = 0
    tokens: int = 0  # As far as they are computed or found.
    cached_tokens: int = 0


@dataclass(eq=False, repr=False)
class Pooling(Generation):
    """A generation that has no replies, but a result for each of its inputs."""

    id: str
    access: CacheAccess
    metadata: MetadataStore
    items: Sequence[_Item] = field(default=())

    async def results(self) -> list[Vector]:
        """Compute what was not found. Each result is kept as it comes, even if the call ends."""
        missing = [item for item in dict.fromkeys(self.items) if item.result is None]
        queue = iter(missing)
        try:
            async with asyncio.TaskGroup() as group:
                for _ in missing[:_SUBMITTED]:
                    group.create_task(self._work_through(queue))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [np.frombuffer(item.result or b"", "<f4") for item in self.items]

    def usage(self) -> Usage:
        items = dict.fromkeys(self.items)
        tokens = sum(item.tokens * item.uses for item in items)
        return Usage(tokens, tokens - sum(item.tokens - item.cached_tokens for item in items), 0)

    def miss(self, prompt: int = 0) -> None:
        return None

    @classmethod
    def prepare(
        cls,
        pipeline: Pipeline,
        request_id: str,
        inputs: Sequence[Input],
        encode: Callable[[str], Sequence[int]],
        asked: Sequence[str],
        limit: Limit,
        settings: PoolingSettings,
        field: str,
    ) -> Self:
        """Find or encode each input, which follows the texts that were `asked`. It may be slow."""
        if settings.limited:
            _check_size(len(inputs), asked, field)
        access = pipeline.cache_access(Settings(cache_salt=settings.cache_salt))
        finder = _Finder(pipeline, access, asked, limit)
        items, total = [], 0
        with access.permit.hold():
            for index, given in enumerate(inputs):
                checkpoint()
                try:
                    item = finder.item(given, encode)
                except ContextOverflowError as error:
                    raise _overflow(error, f"{field}[{index}]", limit) from None
                total += len(item.ids) * (not item.uses)
                if settings.limited and total > MAX_TOKENS:
                    raise RequestError(f"{field} takes at most {MAX_TOKENS} new tokens", field)
                item.uses += 1
                items.append(item)
        service = ErasableService(pipeline.service, pipeline.erasures, access.permit)
        return cls(service, [], [], 0, request_id, access, pipeline.metadata, items)

    async def _work_through(self, queue: Iterator[_Item]) -> None:
        scope, retention, permit = self.access
        for item in queue:
            assert item.pending
            async with item.pending.turn:
                if item.pending.value is None:
                    item.pending.value = await self._compute(item)
                else:
                    item.cached_tokens = len(item.ids)
            item.tokens, item.result, item.ids = len(item.ids), item.pending.value, ()
            with permit.hold():
                record = _LENGTH.pack(item.tokens) + item.result
                self.metadata.put(scope, item.name, record, retention, "bulk")

    async def _compute(self, item: _Item) -> bytes:
        # The result makes the input's KV needless, so that stays off the store.
        request = Request(
            id=self.id,
            prompt=item.ids,
            sampling=_GREEDY,
            max_tokens=0,
            keep_logits=True,
            scope=self.access.scope,
            retention=0,
        )
        result = None
        async with aclosing(self.service.generate(request)) as events:
            async for event in events:
                if isinstance(event, Prefilling):
                    item.tokens, item.cached_tokens = event.done_tokens, event.cached_tokens
                elif isinstance(event, Prefilled):
                    item.tokens, item.cached_tokens = len(item.ids), event.cached_tokens
                    result = event.logits
        if not result or not np.isfinite(np.frombuffer(result, "<f4")).all():
            raise EngineError("the model gave no finite result")
        return result


class _Finder:
    """Looks a call's inputs up by their text, so that one that is known is not even tokenised."""

    def __init__(
        self, pipeline: Pipeline, access: CacheAccess, asked: Sequence[str], limit: Limit
    ) -> None:
        assert pipeline.processor.pooling
        self._metadata, self._access, self._limit = pipeline.metadata, access, limit
        self._info, self._pending = pipeline.service.info, pipeline.pending
        model = (self._info.numerics_id, pipeline.processor.pooling.digest)
        self._key = blake3(msgspec.msgpack.encode((model, [*map(_bytes, asked)]))).digest()
        self._items: dict[bytes, _Item] = {}
        self._patience = _MISSING_SECONDS

    def item(self, given: Input, encode: Callable[[str], Sequence[int]]) -> _Item:
        if not isinstance(given, str):
            given = self._fitted(given)
        content = msgspec.msgpack.encode(_bytes(given) if isinstance(given, str) else given)
        name = b"result:" + blake3(content, key=self._key).digest()
        if name not in self._items:
            self._items[name] = self._find_or_encode(name, given, encode)
        return self._items[name]

    def _find_or_encode(
        self, name: bytes, given: Input, encode: Callable[[str], Sequence[int]]
    ) -> _Item:
        most, truncate = self._limit
        cut = name + _LENGTH.pack(most)  # The name of an input that may have lost its end.
        names, (scope, _, permit) = (name, cut) if truncate else (name,), self._access
        # Held before the look-up, or a call that ended just after that would leave no trace.
        pending = {each: self._pending.get((permit, scope, each)) for each in names}
        for each in names:
            if (found := self._find(each)) and found.tokens <= most:
                return found
        if not (ids := encode(given) if isinstance(given, str) else given):
            raise RequestError("an input is empty", "input")
        name = cut if truncate and len(ids) == most else name
        return _Item(name, ids, pending=pending[name])

    def _fitted(self, ids: Sequence[int]) -> Sequence[int]:
        most, truncate = self._limit
        if len(ids) > most and not truncate:
            raise ContextOverflowError(len(ids), most)
        if (ids := ids[:most]) and not 0 <= min(ids) <= max(ids) < self._info.vocab_size:
            last = self._info.vocab_size - 1
            raise RequestError(f"input must be text, or this model's ids, 0 to {last}", "input")
        return ids

    def _find(self, name: bytes) -> _Item | None:
        if self._patience <= 0:
            return None
        began, (scope, retention, _) = time.monotonic(), self._access
        if not (record := self._metadata.get(scope, name, retention, "bulk")):
            self._patience -= time.monotonic() - began
            return None
        [tokens] = _LENGTH.unpack_from(record)
        return _Item(name, result=record[_LENGTH.size :], tokens=tokens, cached_tokens=tokens)


@dataclass(frozen=True, slots=True)
class Embedding:
    """A call that embeds texts."""

    pooling: Pooling
    dimensions: int | None
    normalised: bool

    @classmethod
    def prepare(
        cls, pipeline: Pipeline, request_id: str, inputs: Sequence[Input], settings: PoolingSettings
    ) -> Self:
        format_, limit = pipeline.pooling_format("embed"), _limit(pipeline, settings)
        width, dimensions = format_.config.width, settings.dimensions
        if dimensions is None:
            dimensions = format_.config.dimensions
        elif not 1 <= dimensions <= width:
            message = f"dimensions must be between 1 and {width}, not {dimensions}"
            raise RequestError(message, "dimensions")
        prompt = _prompt(pipeline, settings)
        try:
            encode = format_.texts(prompt, limit)
        except ContextOverflowError as error:
            raise ContextOverflowError(error.tokens, error.limit, "instruction") from None
        call = Pooling.prepare(
            pipeline, request_id, inputs, encode, [prompt], limit, settings, "input"
        )
        return cls(call, dimensions, format_.config.normalised)

    def finish(self, result: Vector) -> Vector:
        """Cut a result to its dimensions, and then normalise it if the model does."""
        vector = result[: self.dimensions].astype(np.float64)
        if self.normalised:
            vector /= max(math.sqrt(np.cumsum(vector * vector)[-1]), 1e-12)  # In a fixed order.
        return vector.astype("<f4")


@dataclass(frozen=True, slots=True)
class Reranking:
    """A call that scores documents for a query."""

    pooling: Pooling
    sigmoid: bool

    @classmethod
    def prepare(
        cls,
        pipeline: Pipeline,
        request_id: str,
        query: str,
        documents: Sequence[str],
        settings: PoolingSettings,
    ) -> Self:
        format_, limit = pipeline.pooling_format("rerank"), _limit(pipeline, settings)
        asked = _prompt(pipeline, settings), query
        try:
            encode = format_.pairs(*asked, limit)
        except ContextOverflowError as error:
            raise _overflow(error, "query", limit) from None
        call = Pooling.prepare(
            pipeline, request_id, documents, encode, asked, limit, settings, "documents"
        )
        return cls(call, format_.config.sigmoid)

    def ranking(self, results: Sequence[Vector], top_n: int | None) -> list[tuple[int, float]]:
        """Give the best documents' indices and scores. Among equals, the earliest comes first."""
        logits = [float(each[0]) for each in results]
        best = sorted(range(len(logits)), key=lambda index: -logits[index])[:top_n]
        return [(i, _sigmoid(logits[i]) if self.sigmoid else logits[i]) for i in best]


def _check_size(count: int, asked: Sequence[str], field: str) -> None:
    if count > MAX_INPUTS:
        raise RequestError(f"{field} takes at most {MAX_INPUTS} items, not {count}", field)
    # They are tokenised with each input, even if they make few tokens or are then cut.
    if (size := sum(len(_bytes(each)) for each in asked)) * count > MAX_REPEATED_BYTES:
        most = MAX_REPEATED_BYTES // size
        message = f"after an instruction or query of {size} bytes, {field} takes at most {most}"
        raise RequestError(f"{message} items, not {count}", field)


def _limit(pipeline: Pipeline, settings: PoolingSettings) -> Limit:
    context = pipeline.service.info.max_context
    return Limit(min(settings.max_tokens or context, context), settings.truncate)


def _prompt(pipeline: Pipeline, settings: PoolingSettings) -> str:
    assert pipeline.processor.pooling
    if settings.prompt is None:
        return pipeline.processor.pooling.prompt(settings.prompt_name)
    if settings.prompt_name is not None:
        raise RequestError("give instruction or prompt_name, not both", "prompt_name")
    return settings.prompt


def _overflow(error: ContextOverflowError, field: str, limit: Limit) -> ContextOverflowError:
    advice = "" if limit.truncate else "; shorten it, or set truncate to true"
    return ContextOverflowError(error.tokens, error.limit, field, advice)


def _sigmoid(logit: float) -> float:
    """It is rounded to float32, which hides how the C libraries' `exp` differ."""
    return float(np.float32(1 / (1 + math.exp(min(-logit, 700)))))


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
