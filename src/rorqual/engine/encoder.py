"""The stage before the engine: from a request's images to their rows, each encoded once."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from blake3 import blake3

from rorqual.backends.step import Backend
from rorqual.core.errors import EngineError, ErasedError, RequestError, RorqualError, StartupError
from rorqual.core.fairness import FairQueue
from rorqual.core.metadata import MetadataStore
from rorqual.core.options import StoreOptions, WeightFormat
from rorqual.core.request import Image, Request, Scope
from rorqual.core.service import ServiceStats
from rorqual.engine.sequence import ImageEmbedding, mark_of
from rorqual.images import decoding
from rorqual.models.vision import LoadedTower, Tower

log = logging.getLogger(__name__)

_Entry = tuple[Scope, bytes, float]  # The scope, name and retention of an image's rows as metadata.


@dataclass(eq=False, slots=True)
class _Job:
    tenant: str
    call: str
    image: Image
    entry: _Entry
    rows: Future[bytes] = field(default_factory=Future)
    erased: bool = False


class Encoder:
    """Encodes images, and keeps their rows as metadata. Any thread and event loop may call.

    Images are encoded one at a time, in fair turns, and one whose rows are known waits for none
    of them. One that has begun is finished even if its request leaves, so that a client which
    gives up and tries again gets further.
    """

    def __init__(self, tower: LoadedTower, metadata: MetadataStore) -> None:
        self.numerics_id = blake3(f"{tower.numerics} {decoding.version()}".encode()).hexdigest(16)
        self._tower, self._metadata = tower, metadata
        self.span = tower.placement.span  # The most tokens that must be computed in one step.
        self._thread = ThreadPoolExecutor(1, "rorqual-encoder")
        self._lock = threading.Lock()  # Guards the next four.
        self._running: _Job | None = None
        self._waiting = FairQueue[_Job]()
        self._counts = {"waiting": 0, "encoded": 0, "reused": 0}
        self._closed = False

    @classmethod
    def open(
        cls, tower: Tower, backend: Backend, weights: WeightFormat | None, metadata: MetadataStore
    ) -> Self:
        # In 4 bits a tower is hardly quicker, since it is not bound by memory, and is far worse.
        loaded = tower.load(backend, "q8" if weights == "q4" else weights)
        # Streams and their drafts take at most a row for each of a step's logits.
        span, room = loaded.placement.span, backend.limits.step_tokens - backend.limits.step_logits
        if span > room:
            raise StartupError(
                f"max_soft_tokens is {span}, but this model takes an image in one step, which "
                f"has room for {room} tokens on this back end"
            )
        return cls(loaded, metadata)

    def check(self, request: Request) -> None:
        layout, placement = self._tower.layout, self._tower.placement
        for image in request.images:
            if len(image.positions) != (rows := layout.spell(image).count(layout.token)):
                complaint = f"an image has {len(image.positions)} positions for its {rows} rows"
                raise RequestError(complaint, "images")
            is_scattered = image.positions[-1] - image.positions[0] >= rows
            if is_scattered and (placement.columns or placement.span):
                raise RequestError("an image's positions must be consecutive", "images")
            if request.score_prompt and placement.span:
                raise RequestError("this model cannot score a prompt with images", "images")

    async def embeddings(self, request: Request) -> list[ImageEmbedding]:
        """Give the request's embeddings. They are made one by one, so that requests take turns."""
        self._count("waiting")
        try:
            return [await self._embedding(image, request) for image in request.images]
        finally:
            self._count("waiting", -1)

    def mark(self, image: Image) -> int:
        return mark_of(self._digest(image))

    async def known_rows(self, image: Image, request: Request) -> bytes | None:
        """Find an image's rows: for another worker, or to see whether to ask one."""
        return await asyncio.to_thread(self._metadata.get, *self._entry(image, request))

    def keep_rows(self, image: Image, request: Request, rows: bytes) -> None:
        """Keep the rows that another worker has encoded."""
        if len(rows) == 4 * self._tower.width * len(image.positions):
            scope, name, retention = self._entry(image, request)
            self._metadata.put(scope, name, rows, retention)

    def add_to(self, stats: ServiceStats) -> ServiceStats:
        return replace(
            stats,
            waiting=stats.waiting + self._counts["waiting"],
            encoded_images=self._counts["encoded"],
            reused_images=self._counts["reused"],
        )

    def erase(self, selects: Callable[[str], bool]) -> None:
        """Keep no rows of the selected tenants' images that are waiting or being encoded."""
        with self._lock:
            for job in filter(None, (self._running, *self._waiting)):
                job.erased |= selects(job.tenant)

    def close(self) -> None:
        """Stop encoding. Requests that wait for an image fail."""
        with self._lock:
            self._closed = True
        self._thread.shutdown()

    async def _embedding(self, image: Image, request: Request) -> ImageEmbedding:
        job = _Job(request.tenant, request.call, image, self._entry(image, request))
        rows = await asyncio.to_thread(self._find, job) or await self._queue(job)
        matrix = np.frombuffer(rows, "<f4").reshape(-1, self._tower.width)
        columns, span, token = self._tower.placement
        grid = columns(image) if columns else 0
        return ImageEmbedding(self._digest(image), image.positions, matrix, grid, span > 0, token)

    def _digest(self, image: Image) -> bytes:
        return blake3(self.numerics_id.encode() + image.digest).digest()

    def _entry(self, image: Image, request: Request) -> _Entry:
        retention = StoreOptions().retention if request.retention is None else request.retention
        return request.scope, b"image-rows:" + self._digest(image), retention

    def _find(self, job: _Job) -> bytes | None:
        if rows := self._metadata.get(*job.entry):
            self._count("reused")
        return rows

    async def _queue(self, job: _Job) -> bytes:
        with self._lock:
            self._check_open()
            self._waiting.add(job, len(job.image.positions))
            self._thread.submit(self._run_next)
        return await asyncio.wrap_future(job.rows)

    def _run_next(self) -> None:
        with self._lock:
            self._waiting.serve(job := next(self._waiting.heads()))
            self._running = job
        try:
            if job.rows.set_running_or_notify_cancel():
                # A request before this one may have brought the same image.
                job.rows.set_result(self._find(job) or self._encode_and_keep(job))
        except Exception as error:
            job.rows.set_exception(error)
        finally:
            self._running = None

    def _encode_and_keep(self, job: _Job) -> bytes:
        rows = self._encode(job.image)
        scope, name, retention = job.entry
        with self._lock:
            if job.erased:
                raise ErasedError
            self._metadata.put(scope, name, rows, retention)
            self._counts["encoded"] += 1
        return rows

    def _encode(self, image: Image) -> bytes:
        runs = []
        try:
            self._check_open()
            for rows in self._tower.encode(image):
                self._check_open()
                runs.append(rows.astype("<f4").tobytes())
        except RorqualError:
            raise
        except Exception as error:
            log.exception("an image could not be encoded")
            raise EngineError(f"the image encoder failed: {error}") from error
        return b"".join(runs)

    def _check_open(self) -> None:
        if self._closed:
            raise EngineError("the engine was closed")

    def _count(self, name: str, change: int = 1) -> None:
        with self._lock:
            self._counts[name] += change
