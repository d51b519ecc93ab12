"""Line charts as inline SVG."""

import math
from collections.abc import Callable, Iterator, Mapping
from html import escape

import numpy as np
from numpy.typing import ArrayLike

_WIDTH, _HEIGHT = 480, 230
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 24, 10, 26

Format = Callable[[float], str]


def chart(
    title: str, x: ArrayLike, lines: Mapping[str, ArrayLike], x_format: Format, y_format: Format
) -> str:
    """Both axes start at 0. A line passes over values that are not finite."""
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
    """Round numbers from 0, of which the last is at least `most`."""
    most = most if most > 0 else 1
    power = 10.0 ** math.floor(math.log10(most / 5))
    step = next(power * each for each in (1, 2, 2.5, 5, 10) if power * each * 5.001 >= most)
    return [step * number for number in range(math.ceil(most / step - 1e-9) + 1)]
