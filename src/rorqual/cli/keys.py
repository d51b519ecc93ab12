"""`rorqual keys`"""

import json
import math
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, astuple, dataclass, field, replace
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from typing import Literal

from cyclopts import App, Parameter

from rorqual.cli.options import ConfigFile, Repeatable, UsageOptions
from rorqual.core.errors import StartupError
from rorqual.core.request import DEFAULT_TENANT
from rorqual.server.auth.key import Key, digest, now
from rorqual.server.auth.keys_file import KeyFile
from rorqual.server.metering.ledger import PERIOD_SECONDS, Ledger, Tally
from rorqual.server.metering.prices import PriceSheet

keys = App(name="keys", help="Manage API keys. A running server follows at once.")


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class KeysOptions:
    keys: Path | None = None
    """The keys file, as given to `rorqual serve`."""
    json: bool = False
    """Print JSON."""
    config: ConfigFile = None

    def file(self) -> KeyFile:
        if self.keys is None:
            raise StartupError("name the keys file with --keys FILE or RORQUAL_KEYS")
        return KeyFile(self.keys)


_DEFAULTS = KeysOptions()


@keys.command(sort_key=1)
def add(
    name: str,
    /,
    *,
    tenant: str | None = None,
    retention: str | None = None,
    concurrency: int | None = None,
    allow_model: Repeatable = None,
    options: KeysOptions = _DEFAULTS,
) -> None:
    """Make a key and show it, this once.

    Parameters
    ----------
    name
        What to call the key.
    tenant
        Keys of one tenant share a cache. By default, a new tenant with the key's name.
    retention
        How long this key's unused KV is kept, such as 12h; 0 stores none. By default, the server's.
    concurrency
        Requests that it may run at once. By default, the server's --max-concurrent.
    allow_model
        A served name that it may use. Repeat it for several. By default, all.
    """
    owner = name if tenant is None else tenant
    models = tuple(dict.fromkeys(allow_model or ())) or None
    key, secret = Key.generate(
        name, owner, retention=retention, concurrency=concurrency, models=models
    )
    with options.file().edit(create=True) as filed:
        if namesake := next((each for each in filed if each.name == name), None):
            raise StartupError(
                f"a {'revoked ' * (namesake.revoked is not None)}key is named {name} already; "
                f"choose another name, with --tenant {namesake.tenant} to share its cache"
            )
        if tenant is None and name in (DEFAULT_TENANT, *(each.tenant for each in filed)):
            raise StartupError(
                f"there is a tenant {name} already; choose another name, "
                f"or give --tenant {name} to share its cache"
            )
        filed.append(key)
    if options.json:
        print(json.dumps(_public(key) | {"key": secret}, indent=1))
    else:
        print(f"Added {name} for tenant {key.tenant}. It is shown only now:", file=sys.stderr)
        print(secret)


@keys.command(name="list", sort_key=2)
def list_(*, api_key: Repeatable = None, options: KeysOptions = _DEFAULTS) -> None:
    """Show the keys' names and tenants.

    Parameters
    ----------
    api_key
        A key as given to `rorqual serve`, to learn its tenant's name.
    """
    found = [Key.from_secret(secret) for secret in api_key or ()]
    if options.keys or not found:
        found += options.file().read()
    if options.json:
        print(json.dumps({"keys": list(map(_public, found))}, indent=1))
        return
    rows = [["NAME", "TENANT", "RETENTION", "CONCURRENCY", "CREATED", "REVOKED", "MODELS"]]
    for key in found:
        shown = _public(key) | {"models": ",".join(key.models or ())}
        rows.append([str(value or "-") for value in shown.values()])
    _print_table(rows)


@keys.command(sort_key=3)
def revoke(name: str, /, *, options: KeysOptions = _DEFAULTS) -> None:
    """End a key for good. Its tenant's cache stays until it expires or is purged.

    Parameters
    ----------
    name
        The key's name, or the key itself.
    """
    key = _change(options.file(), name, lambda key: replace(key, revoked=key.revoked or now()))
    said = f"Revoked {key.name} of tenant {key.tenant}."
    print(json.dumps(_public(key), indent=1) if options.json else said)


@keys.command(sort_key=4)
def limit(
    name: str, concurrency: int | Literal["none"], /, *, options: KeysOptions = _DEFAULTS
) -> None:
    """Change how many requests a key may run at once.

    Parameters
    ----------
    name
        The key's name, or the key itself.
    concurrency
        A number, or none for the server's --max-concurrent.
    """
    most = concurrency if isinstance(concurrency, int) else None
    key = _change(options.file(), name, lambda key: replace(key, concurrency=most))
    said = "The limit of {} is now {}.".format(key.name, most or "the server's")
    print(json.dumps(_public(key), indent=1) if options.json else said)


@keys.command(sort_key=5)
def allow(name: str, /, *models: str, options: KeysOptions = _DEFAULTS) -> None:
    """Change which models a key may use.

    Parameters
    ----------
    name
        The key's name, or the key itself.
    models
        Their served names, in place of those that it had; or all.
    """
    if not models:
        raise StartupError("name the models that the key may use, or give all")
    allowed = None if models == ("all",) else tuple(dict.fromkeys(models))
    key = _change(options.file(), name, lambda key: replace(key, models=allowed))
    said = f"{key.name} may now use {', '.join(allowed or ['all models'])}."
    print(json.dumps(_public(key), indent=1) if options.json else said)


@keys.command(sort_key=6)
def usage(
    *,
    since: str | None = None,
    until: str | None = None,
    files: UsageOptions = UsageOptions(),  # noqa: B008 (it is frozen)
    options: KeysOptions = _DEFAULTS,
) -> None:
    """Show the tokens that each key has used, and their cost.

    Parameters
    ----------
    since
        The start: a date or a time, such as 2027-01-01 or 2027-01-01T08:00+01:00. UTC by default.
    until
        The end, which is left out.
    """
    prices = PriceSheet.read(files.prices) if files.prices else None
    start = _moment("since", since) if since else 0
    end = _moment("until", until) if until else math.inf
    if start >= end:
        raise StartupError("until must be later than since")
    bills = defaultdict[tuple[str, str], defaultdict[str, _Bill]](lambda: defaultdict(_Bill))
    for (period, key, tenant, model), tally in Ledger(files.usage).read(start, end):
        cost = prices.cost(period, tally, model) if prices else Decimal()
        bills[key, tenant][model] += _Bill(tally, cost)
    lines = [(*names, dict(sorted(bills[names].items()))) for names in sorted(bills)]
    total = sum((bill for *_, own in lines for bill in own.values()), _Bill())
    currency = prices.currency if prices else None

    def record(bill: _Bill) -> dict[str, object]:
        return {
            "requests": bill.tally.requests,
            "hit_tokens": bill.tally.hit,
            "miss_tokens": bill.tally.miss,
            "output_tokens": bill.tally.output,
            "cost": float(bill.cost) if prices else None,
        }

    def row(names: list[str], bill: _Bill) -> list[str]:
        return [*names, *map(str, astuple(bill.tally)), *([f"{bill.cost:.6f}"] if prices else [])]

    if options.json:
        found = [
            {"name": key, "tenant": tenant}
            | record(sum(own.values(), _Bill()))
            | {"models": [{"model": name or None} | record(bill) for name, bill in own.items()]}
            for key, tenant, own in lines
        ]
        print(json.dumps({"keys": found, "total": record(total), "currency": currency}, indent=1))
        return
    if len({model for *_, own in lines for model in own} - {""}) > 1:
        heading = ["NAME", "TENANT", "MODEL"]
        rows = [row([k, t, m or "-"], bill) for k, t, own in lines for m, bill in own.items()]
    else:
        heading = ["NAME", "TENANT"]
        rows = [row([key, tenant], sum(own.values(), _Bill())) for key, tenant, own in lines]
    rows.append(row(["(total)", *[""] * (len(heading) - 1)], total))
    heading += [
        "REQUESTS",
        "HIT",
        "MISS",
        "OUTPUT",
        *([f"COST {currency or ''}"] if prices else []),
    ]
    _print_table([heading, *rows])


@dataclass(frozen=True)
class _Bill:
    tally: Tally = field(default_factory=Tally)
    cost: Decimal = Decimal()

    def __add__(self, other: "_Bill") -> "_Bill":
        return _Bill(self.tally + other.tally, self.cost + other.cost)


def _change(file: KeyFile, name: str, change: Callable[[Key], Key]) -> Key:
    sha256 = digest(name)
    with file.edit() as filed:
        key = next((each for each in filed if each.name == name or each.sha256 == sha256), None)
        if not key:  # What was typed may be a secret, so it is not repeated.
            raise StartupError(f"{file.path} has no such key; `rorqual keys list` shows the names")
        filed[filed.index(key)] = changed = change(key)
    return changed


def _moment(option: str, text: str) -> float:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise StartupError(f"{option} must be like 2027-01-31 or 2027-01-31T08:00") from None
    seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if seconds % PERIOD_SECONDS:
        raise StartupError(f"{option} must be on a quarter hour, since usage is summed by those")
    return seconds


def _print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _public(key: Key) -> dict[str, object]:
    return {name: value for name, value in asdict(key).items() if name != "sha256"}
