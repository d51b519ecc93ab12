"""A tiny model over a store, one start at a time. Each reply is checked against a cold one."""

from contextlib import contextmanager
from pathlib import Path

from rorqual.core.options import StoreOptions
from rorqual.store.record import Header
from rorqual.store.store import Store
from tests.driving import Driver, alone, random_tokens, request_for

SEGMENT = 4  # Blocks in a record, so that short prompts make several.
PROMPT = random_tokens(400)
STORED = 384  # Its whole blocks.


class Host:
    def __init__(self, backend, reference, location):
        self.backend, self.reference, self.location = backend, reference, str(location)

    @contextmanager
    def start(self, *, wrap=None, pages=None, speculation=None, **options):
        """`wrap` may put a misbehaving tier in place of each real one."""
        store = Store.open(StoreOptions(**{"locations": (self.location,)} | options))
        for tier_io in store.tier_ios if wrap else ():
            tier_io.tier = wrap(tier_io.tier)
        driver = Driver(self.backend, store=store, pages=pages or 200, speculation=speculation)
        try:
            yield Run(driver, self.reference)
        finally:
            store.close()

    def hit(self, prompt=PROMPT, *, start=None, **fields):
        """The cached tokens of one request to a new process."""
        with self.start(**start or {}) as run:
            return run.ask(prompt, **fields).cached

    def records(self):
        """The files, in order of depth."""
        root = Path(self.location)
        paths = [path for path in root.glob("records/*/*/*") if path.is_file()]
        return sorted(paths, key=lambda path: header_of(path).depth)


class Run:
    def __init__(self, driver, reference):
        self.driver, self.reference = driver, reference

    def ask(self, prompt=PROMPT, max_tokens=4, **fields):
        return self.ask_all(request_for(prompt, max_tokens, **fields))[0]

    def ask_all(self, *requests):
        replies = self.driver.run(*requests)
        for request, reply in zip(requests, replies, strict=True):
            assert reply.tokens == alone(self.reference, request).tokens
        assert self.driver.pool.held == 0
        return replies

    def tier(self, name="directory"):
        return next(tier for tier in self.driver.loop.stats().tiers if tier.name == name)


class Wrapped:
    """A tier with some of its calls replaced. Each replacement gets the real call first."""

    def __init__(self, tier, **calls):
        self._tier, self._calls = tier, calls

    def __getattr__(self, name):
        real = getattr(self._tier, name)
        return (lambda *args: self._calls[name](real, *args)) if name in self._calls else real


def header_of(path):
    return Header.parse(path.read_bytes(), "/".join(path.parts[-4:]))
