"""An image layout is all that the front end knows of how a model family takes images."""

from typing import Protocol

from rorqual.core.request import Image


class ImageLayout(Protocol):
    @property
    def token(self) -> str:
        """The special token that a chat template writes for an image."""

    def spell(self, image: Image) -> str:
        """Give the text in an image's place, with the token once for each of its embeddings."""
