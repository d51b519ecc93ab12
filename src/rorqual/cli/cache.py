"""`rorqual cache`"""

import json
import logging
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from cyclopts import App, Parameter

from rorqual.cli.options import ConfigFile, Repeatable
from rorqual.core.errors import RorqualError, StartupError
from rorqual.core.request import DEFAULT_TENANT
from rorqual.server.auth.key import Key
from rorqual.server.auth.keys_file import KeyFile
from rorqual.util.units import format_size, parse_size

if TYPE_CHECKING:
    from rorqual.store.catalog.upkeep import Problem, Pruned, RecordCount, Stats, Verified
    from rorqual.store.purging.purge import Purged
    from rorqual.store.tiers import Tier

Result = TypeVar("Result", bound="RecordCount")

cache = App(name="cache", help="Inspect and prune the KV store. Safe beside a running server.")


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class CacheOptions:
    store: Repeatable = None
    """A folder or s3://BUCKET/PREFIX; repeat it for several. By default, the user's own store."""
    json: bool = False
    """Print JSON."""
    config: ConfigFile = None


_DEFAULTS = CacheOptions()


@cache.command(sort_key=1)
def stats(
    *, keys: Path | None = None, api_key: Repeatable = None, options: CacheOptions = _DEFAULTS
) -> None:
    """Count the records and their bytes, in all and by tenant.

    Parameters
    ----------
    keys
        The keys file, to show the tenants' names beside their ids.
    api_key
        A key as given to `rorqual serve`, for the same purpose.
    """
    from rorqual.store.catalog import upkeep

    names = _tenant_names(keys, api_key or ())

    def count(tier: "Tier") -> "Stats":
        found = upkeep.stats(tier)
        found.names = {tenant: names[tenant] for tenant in found.tenants if tenant in names}
        return found

    def lines(found: "Stats") -> Iterator[str]:
        free = "" if found.free_bytes is None else f"; {format_size(found.free_bytes)} free"
        yield _amount(found.records, found.bytes) + free
        for tenant, tally in sorted(found.tenants.items(), key=lambda item: -item[1].bytes):
            name = f" ({names[tenant]})" if tenant in names else ""
            yield f"tenant {tenant}{name}: {_amount(tally.records, tally.bytes)}"

    _run(_open(options), count, lines, options)


@cache.command(sort_key=2)
def verify(*, delete_damaged: bool = False, options: CacheOptions = _DEFAULTS) -> None:
    """Read every record whole and check it. Fails if damage remains.

    Parameters
    ----------
    delete_damaged
        Delete the records that are damaged.
    """
    from rorqual.store.catalog import upkeep

    def lines(result: "Verified") -> Iterator[str]:
        yield f"sound: {_amount(result.records, result.bytes)}"
        yield from map(_describe, result.problems)

    results = _run(
        _open(options), lambda tier: upkeep.verify(tier, delete=delete_damaged), lines, options
    )
    problems = [problem for result in results for problem in result.problems]
    if bad := sum(each.kind in ("damaged", "unreadable") and not each.deleted for each in problems):
        hint = "" if delete_damaged else "; --delete-damaged deletes the damaged ones"
        raise RorqualError(f"{_records(bad)} damaged or unreadable{hint}")


@cache.command(sort_key=3)
def prune(*, store_size: Repeatable = None, options: CacheOptions = _DEFAULTS) -> None:
    """Delete what has been idle for too long, and then what exceeds --store-size.

    Parameters
    ----------
    store_size
        Such as 20G: one for all stores, or one for each. By default, no limit.
    """
    from rorqual.store.catalog import upkeep

    def lines(result: "Pruned") -> Iterator[str]:
        deleted = _amount(result.deleted_records, result.deleted_bytes)
        yield f"deleted {deleted}; kept {_amount(result.records, result.bytes)}"

    tiers, sizes = _open(options), [parse_size("store-size", size) for size in store_size or ()]
    if len(sizes) not in (0, 1, len(tiers)):
        raise StartupError(
            f"give one store-size, or one for each store: not {len(sizes)} for {len(tiers)}"
        )
    caps = dict(zip(tiers, sizes * len(tiers), strict=False))
    results = _run(tiers, lambda tier: upkeep.prune(tier, caps.get(tier)), lines, options)
    for tier, result in zip(tiers, results, strict=True):
        if not result.finished:
            faults = ", ".join(kind for kind in result.faults if kind != "index")
            cause = f"faults: {faults}" if faults else "another process is using it; try again"
            raise RorqualError(f"could not finish pruning {tier.location}: {cause}")


@cache.command(sort_key=4)
def purge(
    *,
    tenant: str | None = None,
    dry_run: bool = False,
    yes: bool = False,
    options: CacheOptions = _DEFAULTS,
) -> None:
    """Erase every tenant or one, from the store and from the memory of all servers that use it.

    Parameters
    ----------
    tenant
        A tenant's name, or the id that `stats` shows. A server without keys has one, "default".
    dry_run
        Count what would be deleted, and change nothing.
    yes
        Erase every tenant without a question, which is asked only at a terminal.
    """
    from rorqual.store.catalog import upkeep
    from rorqual.store.purging import purge as purging

    def lines(result: "Purged") -> Iterator[str]:
        yield f"deleted {_amount(result.records, result.bytes)}"
        if count := result.confirmed:
            yield f"confirmed by {count:,} running process{'es' * (count > 1)}"
        yield from map(_describe, result.problems)

    def dry_lines(found: "RecordCount") -> Iterator[str]:
        yield f"would delete {_amount(found.records, found.bytes)}"

    tiers = _open(options)
    with _reporting(tiers):
        unused = [tier for tier in tiers if not purging.is_store(tier)]
        if unused and options.store:
            raise RorqualError(f"no server has used {unused[0].location}, so nothing was purged")
        chosen = None if tenant is None else _find_tenant(tiers, tenant)
        left_out = purging.left_out(tiers)
    if dry_run:
        tenants = [chosen] if chosen else None
        _run(tiers, lambda tier: upkeep.count(tier, tenants), dry_lines, options)
        results = []
    else:
        if not (chosen or unused or yes) and sys.stdin and sys.stdin.isatty():
            places = ", ".join(tier.location for tier in tiers)
            _ask(f"Erase every tenant's data from {places} and from the running servers?")
        with _reporting(tiers):
            results = [purging.Purged()] if unused else purging.purge(tiers, chosen)
        _run(tiers, lambda tier: results[tiers.index(tier)], lines, options)
    if faults := list(_shortcomings(results, left_out)):
        raise RorqualError("; ".join(faults))


def _find_tenant(tiers: Sequence["Tier"], given: str) -> bytes:
    """Give the id of the tenant with this name or id, which one of the tiers must know."""
    from rorqual.store.keys import tenant_id
    from rorqual.store.purging.purge import knows

    as_id = [bytes.fromhex(given)] if re.fullmatch("[0-9a-fA-F]{32}", given) else []
    for tenant in (tenant_id(given), *as_id):
        if any(knows(tier, tenant) for tier in tiers):
            return tenant
    raise RorqualError(
        f"there is no tenant {given!r} in {_places(tiers)}, so nothing was purged; "
        "`rorqual cache stats` lists those with records"
    )


def _ask(question: str) -> None:
    print(question, "[y/N] ", end="", file=sys.stderr, flush=True)
    try:
        answer = sys.stdin.readline()
    except KeyboardInterrupt:
        answer = ""
    if answer.strip().lower() not in ("y", "yes"):
        raise RorqualError("nothing was purged")


def _shortcomings(results: Sequence["Purged"], left_out: Sequence[str]) -> Iterator[str]:
    if left := sum(len(result.problems) for result in results):
        yield f"{_records(left)} could not be deleted"
    if servers := sorted({name for result in results for name in result.unconfirmed}):
        yield (
            f"the purge is not confirmed by {', '.join(servers)}: "
            "purge again once each has resumed or ended"
        )
    for location in left_out:
        yield f"a running server also stores in {location}: name that with --store too"


def _tenant_names(keys: Path | None, secrets: Sequence[str]) -> dict[str, str]:
    """Give the names that are known, by tenant id."""
    from rorqual.store.keys import tenant_id

    known = [*(KeyFile(keys).read() if keys else ()), *map(Key.from_secret, secrets)]
    return {tenant_id(name).hex(): name for name in (DEFAULT_TENANT, *(k.tenant for k in known))}


def _places(tiers: Sequence["Tier"]) -> str:
    return " or ".join(tier.location for tier in tiers)


@contextmanager
def _reporting(tiers: Sequence["Tier"]) -> Iterator[None]:
    """Turn a fault of these tiers into one line, and keep their lesser ones out of the log."""
    log = logging.getLogger("rorqual.store.faults")
    log.disabled, was_disabled = True, log.disabled  # The results say what went wrong.
    try:
        yield
    except OSError as error:
        raise RorqualError(f"store {_places(tiers)}: {error}") from None
    finally:
        log.disabled = was_disabled


def _open(options: CacheOptions) -> list["Tier"]:
    from rorqual.store.tiers import default_location, open_tier

    if "none" in (options.store or ()):
        raise StartupError("store is none, so there is nothing to work on")
    tiers = [open_tier(location) for location in options.store or [default_location()]]
    tiers = list({tier.location: tier for tier in tiers}.values())
    # A mistyped folder must not pass for a store that is empty, or that has been purged.
    for tier in tiers if options.store else ():
        if tier.kind == "directory" and not Path(tier.location).is_dir():
            raise StartupError(f"there is no folder {tier.location}")
    return tiers


def _run(
    tiers: Sequence["Tier"],
    job: Callable[["Tier"], Result],
    lines: Callable[[Result], Iterator[str]],
    options: CacheOptions,
) -> list[Result]:
    results = []
    for tier in tiers:
        with _reporting([tier]):
            results.append(job(tier))
        if not options.json:
            print(f"{tier.location}:", "\n  ".join(lines(results[-1])), flush=True)
    if options.json:
        stores = [
            {"location": t.location, **asdict(r)} for t, r in zip(tiers, results, strict=True)
        ]
        print(json.dumps({"stores": stores}, indent=1))
    return results


def _describe(problem: "Problem") -> str:
    # A foreign file's name may hold anything.
    name = problem.name if problem.name.isprintable() else ascii(problem.name)
    return f"{problem.kind}{', deleted' * problem.deleted}: {name}: {problem.reason}"


def _amount(records: int, size: int) -> str:
    return f"{_records(records)}, {format_size(size)}"


def _records(count: int) -> str:
    return f"{count:,} record{'s' * (count != 1)}"
