"""`rorqual cache`"""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

from cyclopts import App, Parameter

from rorqual.cli.options import ConfigFile
from rorqual.errors import RorqualError, StartupError
from rorqual.sizes import format_size, parse_size

if TYPE_CHECKING:
    from rorqual.store.catalog.upkeep import Problem, Pruned, Purged, Stats, Tally, Verified
    from rorqual.store.tiers import Tier

Result = TypeVar("Result", bound="Tally")

cache = App(name="cache", help="Inspect and tidy the KV store. Safe beside a running server.")


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class CacheOptions:
    store: Annotated[list[str] | None, Parameter(consume_multiple=False)] = None
    """A folder or s3://BUCKET/PREFIX; repeat it for several. By default, the user's own store."""
    json: bool = False
    """Print JSON."""
    config: ConfigFile = None


_DEFAULTS = CacheOptions()


@cache.command(sort_key=1)
def stats(*, options: CacheOptions = _DEFAULTS) -> None:
    """Count the records and their bytes, in all and by tenant."""
    from rorqual.store.catalog import upkeep

    def lines(found: "Stats") -> Iterator[str]:
        free = "" if found.free_bytes is None else f"; {format_size(found.free_bytes)} free"
        yield _amount(found.records, found.bytes) + free
        for tenant, tally in sorted(found.tenants.items(), key=lambda item: -item[1].bytes):
            yield f"tenant {tenant}: {_amount(tally.records, tally.bytes)}"

    _run(_open(options), upkeep.stats, lines, options)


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
def prune(
    *,
    store_size: Annotated[list[str] | None, Parameter(consume_multiple=False)] = None,
    options: CacheOptions = _DEFAULTS,
) -> None:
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
def purge(*, tenant: str | None = None, options: CacheOptions = _DEFAULTS) -> None:
    """Delete every record, or all of one tenant's.

    Parameters
    ----------
    tenant
        A tenant's name. A server without keys has one, named "default".
    """
    from rorqual.store.catalog import upkeep

    def lines(result: "Purged") -> Iterator[str]:
        yield f"deleted {_amount(result.records, result.bytes)}"
        yield from map(_describe, result.problems)

    results = _run(_open(options), lambda tier: upkeep.purge(tier, tenant), lines, options)
    if left := sum(len(result.problems) for result in results):
        raise RorqualError(f"{_records(left)} could not be deleted")


def _open(options: CacheOptions) -> list["Tier"]:
    from rorqual.store.tiers import default_location, open_tier

    if "none" in (options.store or ()):
        raise StartupError("store is none, so there is nothing to work on")
    tiers = [open_tier(location) for location in options.store or [default_location()]]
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
    results, log = [], logging.getLogger("rorqual.store.faults")
    log.disabled, was_disabled = True, log.disabled  # The results say what went wrong.
    try:
        for tier in tiers:
            results.append(job(tier))
            if not options.json:
                print(f"{tier.location}:", "\n  ".join(lines(results[-1])), flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise RorqualError(f"store {tier.location}: {error}") from None
    finally:
        log.disabled = was_disabled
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
