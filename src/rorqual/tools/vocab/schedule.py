"""The choices of a fine-tuning run."""

from dataclasses import dataclass

from rorqual.train.recipe import check_bounds

_BOUNDS = {
    "epochs": (1, 10_000),
    "batch_size": (1, 4096),
    "learning_rate": (1e-8, 1),
    "max_tokens": (2, 1 << 20),
    "seed": (0, 2**32 - 1),
}


@dataclass(frozen=True, kw_only=True)
class Schedule:
    epochs: int = 3
    """Passes over the conversations."""
    batch_size: int = 8
    """Conversations in a step."""
    learning_rate: float = 2e-4
    """AdamW's peak. The embeddings and the output head get ten times as much."""
    max_tokens: int = 4096
    """Most tokens of a conversation. The turns that end beyond them are left out."""
    seed: int = 0
    """Decides the order of training."""

    def __post_init__(self) -> None:
        check_bounds(self, _BOUNDS)
