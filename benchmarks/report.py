"""Figures as Markdown for people, and as JSON with every run."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median


@dataclass(frozen=True)
class Figure:
    value: float
    style: str

    def __str__(self) -> str:
        return format(self.value, self.style)


@dataclass(frozen=True)
class Runs:
    value: list[float]
    style: str

    def __str__(self) -> str:
        middle = median(self.value)
        spread = (max(self.value) - min(self.value)) / 2 / middle
        return format(middle, self.style) + (f" ± {spread:.0%}" if len(self.value) > 1 else "")


Row = dict[str, str | Figure | Runs]


def markdown(title: str, caption: str, rows: Sequence[Row]) -> str:
    rules = ["---" if isinstance(cell, str) else "--:" for cell in rows[0].values()]
    lines = [rows[0].keys(), rules, *(map(str, row.values()) for row in rows)]
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return f"## {title}\n\n{caption}\n\n{table}"
