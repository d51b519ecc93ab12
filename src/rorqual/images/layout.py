"""All that the front end knows of a family's way with images."""

from typing import Protocol

from rorqual.core.request import Image


class ImageLayout(Protocol):
    @property
    def token(self) -> str:
        """The special token that a chat template writes for an image."""

    def spell(self, image: Image) -> str:
        """What takes its place, with the token once for each row that the encoder gives."""
