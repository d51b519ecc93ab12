"""The sizes of a fitted vocabulary's two layers."""

from dataclasses import dataclass

from rorqual.core.errors import StartupError


@dataclass(frozen=True, kw_only=True)
class Budget:
    pieces: int = 16_384
    """Most tokens kept from the model's vocabulary: those that the corpus uses, then the commonest.
    Bytes and control tokens always stay."""
    spans: int = 4096
    """Most new tokens. The vocabulary is never larger than the model's own."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value < 0:
                raise StartupError(f"{name} must be 0 or more, not {value}")
