"""Reads a TOML sheet of prices, with optional peak hours, and prices usage by it."""

import re
import tomllib
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, tzinfo
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from rorqual.core.errors import StartupError
from rorqual.server.metering.ledger import PERIOD_SECONDS, Tally
from rorqual.util.files import read_text

_KINDS = ("hit", "miss", "output")
_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_STEP = PERIOD_SECONDS // 60
_DAY = 24 * 60
_TIME = r"(\d{1,2}):([0-5]\d)"
_HOURS = re.compile(rf"{_TIME}\s*[-\N{{EN DASH}}]\s*{_TIME}", re.ASCII)


class Prices(NamedTuple):
    """These are the prices of a million tokens."""

    hit: float
    miss: float
    output: float

    def of(self, hit: float, miss: float, output: float) -> dict[str, float]:
        """Give the revenue from so many tokens of each kind."""
        kinds = zip(self._fields, self, (hit, miss, output), strict=True)
        return {kind: price * tokens / 1e6 for kind, price, tokens in kinds}


V41_PRICES = Prices(0.003, 0.15, 0.60)


@dataclass(frozen=True, slots=True)
class Rates:
    hit: Decimal
    miss: Decimal
    output: Decimal

    def cost(self, tally: Tally) -> Decimal:
        return (tally.hit * self.hit + tally.miss * self.miss + tally.output * self.output) / 10**6


@dataclass(frozen=True, slots=True)
class Peak:
    rates: Rates
    minutes: Collection[int]  # Of the day, at which a peak period begins.
    days: Collection[int]  # Monday is 0.
    holidays: Collection[date]
    zone: tzinfo

    def covers(self, period: int) -> bool:
        local = datetime.fromtimestamp(period, self.zone)
        return (
            local.hour * 60 + local.minute in self.minutes
            and local.weekday() in self.days
            and local.date() not in self.holidays
        )


@dataclass(frozen=True, slots=True)
class PriceSheet:
    currency: str | None
    rates: Rates
    peak: Peak | None
    models: Mapping[str, "PriceSheet"] = field(default_factory=dict)  # Those with their own.

    @classmethod
    def flat(cls, dollars: Iterable[float]) -> "PriceSheet":
        return cls("USD", Rates(*(Decimal(str(each)) for each in dollars)), None)

    @classmethod
    def read(cls, path: Path) -> "PriceSheet":
        text = read_text(path, f"the price sheet {path}")
        try:  # Text that is pasted from a page may hold no-break spaces.
            table = tomllib.loads(text.replace("\N{NO-BREAK SPACE}", " "), parse_float=Decimal)
            _check_names(table, "", (*_KINDS, "currency", "peak", "models"))
            currency, models = table.get("currency"), table.get("models", {})
            if not (currency is None or (isinstance(currency, str) and currency.isprintable())):
                raise ValueError('currency must be a name such as "USD"')
            if not (isinstance(models, dict) and all(type(m) is dict for m in models.values())):
                raise ValueError('models takes a table for each model, written [models."NAME"]')
            own = {name: _of_model(name, prices, currency) for name, prices in models.items()}
            return cls(currency, _rates(table, ""), _peak(table.get("peak")), own)
        except tomllib.TOMLDecodeError as error:
            raise StartupError(f"the price sheet {path} is not valid TOML: {error}") from None
        except ValueError as error:
            raise StartupError(f"cannot use the price sheet {path}: {error}") from None

    def cost(self, period: int, tally: Tally, model: str = "") -> Decimal:
        sheet = self.models.get(model, self)
        rates = sheet.peak.rates if sheet.peak and sheet.peak.covers(period) else sheet.rates
        return rates.cost(tally)


def _of_model(name: str, table: Mapping[str, Any], currency: str | None) -> PriceSheet:
    try:
        _check_names(table, "", (*_KINDS, "peak"))
        return PriceSheet(currency, _rates(table, ""), _peak(table.get("peak")))
    except ValueError as error:
        dotted = any(type(value) is dict for key, value in table.items() if key != "peak")
        advice = "; a name with a dot needs quotes" if dotted else ""
        raise ValueError(f"for the model {name!r}, {error}{advice}") from None


def _check_names(table: Mapping[str, Any], prefix: str, known: Collection[str]) -> None:
    """Refuse unknown names, so that a misspelt one leaves no price at its default."""
    if unknown := table.keys() - known:
        raise ValueError(f"{prefix + min(unknown)!r} is none of {', '.join(known)}")


def _rates(table: Mapping[str, Any], prefix: str) -> Rates:
    return Rates(*(_price(table.get(kind), prefix + kind) for kind in _KINDS))


def _price(given: object, name: str) -> Decimal:
    with suppress(InvalidOperation):
        if 0 <= (price := Decimal(str(given))) < 10**15:
            return price
    found = "it is missing" if given is None else f"not {str(given)!r}"
    raise ValueError(f"{name} must be the price of a million tokens, such as 0.30; {found}")


def _peak(table: object) -> Peak | None:
    if table is None:
        return None
    if not isinstance(table, dict):
        raise ValueError("peak must be one table, written [peak]")
    _check_names(table, "peak.", (*_KINDS, "hours", "days", "holidays", "timezone"))
    if not (hours := _listed(table.get("hours", []))):
        raise ValueError('peak.hours is required, such as ["09:00-17:00"]')
    return Peak(
        _rates(table, "peak."),
        {minute for span in hours for minute in _minutes(span)},
        set(map(_weekday, _listed(table.get("days", list(_DAYS))))),
        set(map(_date, _listed(table.get("holidays", [])))),
        _zone(table.get("timezone", "UTC")),
    )


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _minutes(span: object) -> list[int]:
    if match := _HOURS.fullmatch(str(span).strip()):
        start, end = (int(match[at]) * 60 + int(match[at + 1]) for at in (1, 3))
        if start != end and start < _DAY >= end and not (start % _STEP or end % _STEP):
            return [m % _DAY for m in range(start, end if end > start else end + _DAY, _STEP)]
    raise ValueError(f'peak.hours takes whole quarter hours, like "09:00-17:15", not {span!r}')


def _weekday(name: object) -> int:
    for number, day in enumerate(_DAYS):
        if str(name).strip().lower() in (day, day[:3]):
            return number
    raise ValueError(f'peak.days takes names like "mon", not {name!r}')


def _date(day: object) -> date:
    try:
        return date.fromisoformat(str(day).strip())
    except ValueError:
        raise ValueError(f"peak.holidays takes dates like 2027-01-31, not {str(day)!r}") from None


def _zone(name: object) -> tzinfo:
    try:
        return UTC if name == "UTC" else ZoneInfo(str(name))
    except (KeyError, ValueError, OSError):
        raise ValueError(f'peak.timezone takes a name like "Europe/Oslo", not {name!r}') from None
