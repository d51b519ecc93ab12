"""Checkpoints, and the model families that read them."""

from collections.abc import Callable

from rorqual.backends.ops import Model
from rorqual.errors import StartupError
from rorqual.models.checkpoint import Checkpoint
from rorqual.models.granite_moe import GraniteMoe
from rorqual.models.llama import Llama

# By the `model_type` of config.json.
FAMILIES: dict[str, Callable[[Checkpoint], Model]] = {"llama": Llama, "granitemoe": GraniteMoe}


def load_model(checkpoint: Checkpoint) -> Model:
    """Check the config, then fetch the weights if need be and check their names and shapes."""
    kind = checkpoint.config.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        fault = "has no model_type" if kind is None else f"has unsupported model_type {kind!r:.60}"
        raise StartupError(
            f"{checkpoint.name}: config.json {fault}; supported are {', '.join(FAMILIES)}"
        )
    return FAMILIES[kind](checkpoint)
