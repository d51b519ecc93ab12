"""Rorqual: an LLM inference service built around its KV cache."""

from typing import TYPE_CHECKING

from rorqual.core.errors import (
    ContextOverflowError,
    EngineError,
    RequestError,
    RorqualError,
    StartupError,
)

__all__ = [
    "LLM",
    "Completion",
    "ContextOverflowError",
    "EngineError",
    "Ranked",
    "RequestError",
    "RorqualError",
    "StartupError",
]

if TYPE_CHECKING:
    from rorqual.llm import LLM, Completion, Ranked
else:

    def __getattr__(name: str) -> object:
        """`LLM` brings in the whole engine, which most imports of the package do not need."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from rorqual import llm

        return getattr(llm, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
