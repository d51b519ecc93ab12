"""A corpus: a file of conversations or a request log, of which a part is held out."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from rorqual.core.errors import RequestError, StartupError
from rorqual.core.request import DEFAULT_TENANT
from rorqual.frontend.conversation import Conversation
from rorqual.tools.request_log import read_entries
from rorqual.tools.vocab.exchanges import read_exchange
from rorqual.tools.vocab.grouping import Entry, Grouping, links_of
from rorqual.train.progress import Progress

LEAST_CONVERSATIONS = 5  # One in so many is held out.


@dataclass(frozen=True, slots=True)
class Corpus:
    """Some conversations of a file. It holds their places, and reads them when they are wanted."""

    path: Path
    entries: tuple[Entry, ...]
    tenants: frozenset[str] = frozenset()  # All of the file's.

    @classmethod
    def open(cls, path: Path, tenants: Collection[str] = ()) -> Self:
        """Check every line, and find the conversations: all, or those of some tenants.

        A file that names no tenant is taken to be theirs.
        """
        if path.exists() and not path.is_file():
            raise StartupError(f"{path} must be a plain file, since it is read several times")
        given = {_tenant(value, "") for _, value in read_entries(path)}
        named = frozenset(each or DEFAULT_TENANT for each in given)
        others = named.difference(tenants) if tenants and any(given) else frozenset()
        grouping, passed_over = Grouping(), 0
        for number, (line, value) in enumerate(read_entries(path)):
            if isinstance(value, dict) and _tenant(value) in others:
                passed_over += 1
                continue
            with blaming(path, line):
                grouping.add(number, line, read_exchange(value).messages)
        if len(corpus := cls(path, grouping.entries(), named)) < LEAST_CONVERSATIONS:
            why = f"; {passed_over:,} entries are of other tenants, such as {min(others or [''])!r}"
            raise StartupError(
                f"{path} is too small to hold anything out: it has {len(corpus)} distinct "
                f"conversations with an assistant's reply, and needs {LEAST_CONVERSATIONS}"
                + why
                * bool(passed_over)
            )
        return corpus

    def __len__(self) -> int:
        """Count the conversations."""
        return len({entry.conversation for entry in self.entries})

    def numbers(self) -> list[int]:
        """Give the number of each entry's conversation, counted as they first appear."""
        seen: dict[bytes, int] = {}
        return [seen.setdefault(entry.conversation, len(seen)) for entry in self.entries]

    def split(self) -> tuple[Self, Self]:
        """Give the part to mine, and the held-out part. The order of the lines changes neither."""
        ranked = sorted({entry.conversation for entry in self.entries})
        held = set(ranked[: len(ranked) // LEAST_CONVERSATIONS])
        mined = tuple(entry for entry in self.entries if entry.conversation not in held)
        held_out = tuple(entry for entry in self.entries if entry.conversation in held)
        return replace(self, entries=mined), replace(self, entries=held_out)

    def read(self, what: str | None) -> Iterator[tuple[Entry, Conversation]]:
        """Stream the entries, and show the progress of `what` is done with them, if named."""
        wanted = {entry.number: entry for entry in self.entries}
        progress = Progress(what, len(wanted)) if what else None
        for number, (line, value) in enumerate(read_entries(self.path)):
            if entry := wanted.pop(number, None):
                with blaming(self.path, line):
                    conversation = read_exchange(value)
                if entry.digest not in links_of(conversation.messages):
                    break
                yield entry, conversation
                if progress:
                    progress.advance()
            if not wanted:
                return
        raise StartupError(f"{self.path} changed while it was being read")


@contextmanager
def blaming(path: Path, line: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise StartupError(f"{path}: line {line}: {error}") from None


def _tenant(value: object, default: str = DEFAULT_TENANT) -> str:
    return str((isinstance(value, dict) and value.get("tenant")) or default)
