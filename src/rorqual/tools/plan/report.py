"""Draws a simulation as one HTML page, which needs no script and no other file."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from html import escape

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rorqual.tools.plan.measures import first_token_seconds, per_token_seconds
from rorqual.tools.simulator.outcome import Outcome
from rorqual.tools.simulator.world import ROLES
from rorqual.util.units import format_count, format_seconds

_PERIODS = 60
_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))

_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 66rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.4rem; overflow-wrap: anywhere }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .2rem 1.5rem }
dt { opacity: .65 } dd { margin: 0; overflow-wrap: anywhere }
main { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(26rem, 100%), 1fr)) }
figure { margin: 1.2rem 1rem 0 0 }
figcaption span { margin-left: .8rem; font-size: .85rem; white-space: nowrap }
text { fill: currentColor; opacity: .65; font-size: 12px; text-anchor: middle }
text.y { text-anchor: end; dominant-baseline: middle }
.grid { stroke: currentColor; opacity: .15 }
polyline { fill: none; stroke: currentColor; stroke-width: 2; stroke-linejoin: round }
.line0 { color: #1f7fb8 } .line1 { color: #d2691e } .line2 { color: #2e9460 }
"""


def page(title: str, facts: Iterable[tuple[str, str]], outcome: Outcome) -> str:
    terms = (f"<dt>{escape(name)}</dt><dd>{escape(text)}</dd>" for name, text in facts)
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style><h1>{escape(title)}</h1>"
        f"<dl>{''.join(terms)}</dl><main>{''.join(_charts(outcome))}</main></html>\n"
    )


def _charts(outcome: Outcome) -> Iterator[str]:
    served = outcome.served
    arrived, prompt, output, cached, _, _ = np.array(served).T
    edges = np.linspace(0, outcome.measures.seconds, min(_PERIODS, len(served) + 1) + 1)
    unit, size = next((pair for pair in _UNITS if edges[-1] >= 3 * pair[1]), _UNITS[-1])
    middles = (edges[1:] + edges[:-1]) / 2 / size
    period = np.searchsorted(edges[1:-1], arrived)

    def over_time(title: str, lines: dict[str, NDArray[np.float64]], style: Format) -> str:
        return chart(title, middles, lines, lambda at: f"{at:g} {unit}", style)

    def rate(tokens: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.asarray(np.histogram(arrived, edges, weights=tokens)[0] / np.diff(edges))

    asked = {"cached": rate(cached), "computed": rate(prompt - cached), "output": rate(output)}
    yield over_time("Tokens a second", asked, format_count)
    with np.errstate(invalid="ignore"):
        yield over_time("Hit rate", {"of input tokens": rate(cached) / rate(prompt)}, _percent)
    waits = np.array(first_token_seconds(served))
    groups = [waits[period == each] for each in range(len(edges) - 1)]
    ranks = {
        name: np.array([np.percentile(each, rank) if len(each) else np.nan for each in groups])
        for name, rank in (("median", 50), ("99th percentile", 99))
    }
    yield over_time("First token", ranks, format_seconds)
    shares = np.linspace(0, 0.999, 334)
    for title, values in (("First token", waits), ("Per token", per_token_seconds(served))):
        if len(values):
            line = {"by percentile": np.quantile(values, shares)}
            yield chart(title, shares, line, _percent, format_seconds)
    for role in ROLES:
        if outcome.paid[role].seconds:
            spans = {"in a step": outcome.busy[role], "paid for": outcome.paid[role]}
            workers = {name: each.mean_between(edges) for name, each in spans.items()}
            yield over_time(f"{role.capitalize()} workers", workers, format_count)


def _percent(share: float) -> str:
    return f"{share * 100:.3g}%"


_WIDTH, _HEIGHT = 480, 230
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 24, 10, 26

Format = Callable[[float], str]


def chart(
    title: str, x: ArrayLike, lines: Mapping[str, ArrayLike], x_format: Format, y_format: Format
) -> str:
    """Draw a line chart whose axes start at 0. A line skips values that are not finite."""
    xs, series = np.asarray(x, float), [np.asarray(each, float) for each in lines.values()]
    x_ticks = _ticks(xs.max())
    y_ticks = _ticks(max(ys[np.isfinite(ys)].max(initial=0) for ys in series))

    def across(value: float) -> str:
        return f"{_LEFT + value / x_ticks[-1] * (_WIDTH - _LEFT - _RIGHT):.1f}"

    def up(value: float) -> str:
        return f"{_HEIGHT - _BOTTOM - value / y_ticks[-1] * (_HEIGHT - _TOP - _BOTTOM):.1f}"

    def marks() -> Iterator[str]:
        for tick in y_ticks:
            yield f'<path class="grid" d="M{_LEFT} {up(tick)}H{_WIDTH - _RIGHT}"/>'
            yield f'<text class="y" x="{_LEFT - 6}" y="{up(tick)}">{escape(y_format(tick))}</text>'
        for tick in x_ticks:
            yield f'<text x="{across(tick)}" y="{_HEIGHT - 6}">{escape(x_format(tick))}</text>'
        for number, ys in enumerate(series):
            points = (f"{across(a)},{up(b)}" for a, b in zip(xs, ys, strict=True) if np.isfinite(b))
            yield f'<polyline class="line{number}" points="{" ".join(points)}"/>'

    legend = (f'<span class="line{n}">{escape(name)}</span>' for n, name in enumerate(lines))
    return (
        f"<figure><figcaption><b>{escape(title)}</b>{''.join(legend)}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">'
        f"{''.join(marks())}</svg></figure>"
    )


def _ticks(most: float) -> list[float]:
    """Give round numbers from 0, of which the last is at least `most`."""
    most = most if most > 0 else 1
    power = 10.0 ** math.floor(math.log10(most / 5))
    step = next(power * each for each in (1, 2, 2.5, 5, 10) if power * each * 5.001 >= most)
    return [step * number for number in range(math.ceil(most / step - 1e-9) + 1)]
