"""The choices of a training run. The defaults suit a small model and an hour of a CPU."""

from collections.abc import Mapping
from dataclasses import dataclass

from rorqual.core.errors import StartupError

_BOUNDS = {
    "max_tokens": (2, 1 << 20),
    "layers": (1, 16),
    "block_size": (1, 16),
    "markov_rank": (1, 1024),
    "epochs": (1, 10_000),
    "seed": (0, 2**32 - 1),
}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    max_tokens: int = 256
    """Most tokens in each of the model's replies."""
    layers: int = 2
    """The drafter's layers."""
    block_size: int = 5
    """Tokens drafted in a round."""
    markov_rank: int = 64
    """The width of the Markov head, which is read once for every drafted token."""
    epochs: int = 3
    """Passes over the replies. Each samples new anchors from them."""
    seed: int = 0
    """Decides the first weights, and the order of training."""

    def __post_init__(self) -> None:
        check_bounds(self, _BOUNDS)


def check_bounds(options: object, bounds: Mapping[str, tuple[float, float]]) -> None:
    for name, (low, high) in bounds.items():
        if not low <= (value := getattr(options, name)) <= high:
            option = name.replace("_", "-")
            raise StartupError(f"{option} must be between {low} and {high}, not {value}")
