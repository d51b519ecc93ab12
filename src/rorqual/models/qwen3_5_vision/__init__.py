"""Qwen3.5 as it is published: the text model, with M-RoPE, beside a vision tower."""

import msgspec

from rorqual.backends.ops import Ops, T
from rorqual.core.errors import StartupError
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.qwen3_5 import Config, MoeConfig, Qwen35
from rorqual.models.qwen3_5_vision.sizing import FIRST_TENSOR, Sizing
from rorqual.models.qwen3_5_vision.tower import Tower
from rorqual.models.towers import note_text_only

_SECTIONS = (11, 11, 10)  # Where a config names none.


def rope_axes(checkpoint: Checkpoint, config: Config) -> tuple[int, ...]:
    """Give the axis that each frequency follows: time, row and column in turn, and then time."""
    ropes = [each for each in (config.rope_scaling, config.rope_parameters) if each]
    source = f"{checkpoint.name}: {checkpoint.config_name}"
    if not all(each.mrope_interleaved for each in ropes):
        raise StartupError(f"{source}: mrope_interleaved = false is not supported")
    sections = next((each.mrope_section for each in ropes if each.mrope_section), _SECTIONS)
    if len(sections) != 3:
        raise StartupError(f"{source}: mrope_section must hold three numbers")
    return tuple(i % 3 if i // 3 < sections[i % 3] else 0 for i in range(config.rotary_size // 2))


class Qwen35Multimodal(Qwen35):
    def __init__(self, checkpoint: Checkpoint) -> None:
        text, sizing = checkpoint.text_model(), self.image_layout(checkpoint)
        config = self.config_type.read(text)
        axes = rope_axes(text, config) if sizing else ()
        if sizing and checkpoint.find(FIRST_TENSOR):
            self.tower = Tower(checkpoint, sizing, config.hidden_size)
            config = msgspec.structs.replace(config, rope_axes=axes)
        else:
            note_text_only(checkpoint)
        super().__init__(text, config)

    @staticmethod
    def image_layout(checkpoint: Checkpoint) -> Sizing | None:
        return Sizing.read(checkpoint)

    def embed(self, ops: Ops[T]) -> T:
        x = super().embed(ops)
        return ops.input_embeddings(self.tower.width, x) if hasattr(self, "tower") else x


class Qwen35MoeMultimodal(Qwen35Multimodal):
    config_type = MoeConfig
