"""Gemma 4 as it is published: the text model beside its towers, of which vision's is loaded."""

from typing import ClassVar

from rorqual.backends.ops import Ops, T
from rorqual.models import vision
from rorqual.models.gemma4 import Gemma4, UnifiedConfig
from rorqual.models.gemma4_vision.sizing import Sizing
from rorqual.models.gemma4_vision.tower import Tower
from rorqual.models.gemma4_vision.unified import Embedder
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.towers import note_text_only


class Gemma4Multimodal(Gemma4):
    tower_type: ClassVar[type[Tower | Embedder]] = Tower

    def __init__(self, checkpoint: Checkpoint) -> None:
        text, sizing = checkpoint.text_model(), self.image_layout(checkpoint)
        super().__init__(text)
        if not sizing or not any(map(checkpoint.find, self.tower_type.first_tensors)):
            note_text_only(checkpoint)
            return
        config = self.config_type.read(text)
        # Only the per-layer embeddings read the ids of an image's tokens.
        placement = vision.Placement(
            span=sizing.most_tokens if config.images_see_ahead else 0,
            token=config.pad_token_id if self.per_layer else None,
        )
        self.tower = self.tower_type(checkpoint, sizing, config.hidden_size, placement)

    @classmethod
    def image_layout(cls, checkpoint: Checkpoint) -> Sizing | None:
        return Sizing.read(checkpoint, cls.tower_type.config_type, cls.tower_type.first_tensors)

    def embed(self, ops: Ops[T]) -> T:
        x = super().embed(ops)
        return ops.input_embeddings(self.tower.width, x) if hasattr(self, "tower") else x


class Gemma4UnifiedMultimodal(Gemma4Multimodal):
    config_type, tower_type = UnifiedConfig, Embedder
