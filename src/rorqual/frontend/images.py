"""Turns the images that a client sent into those that a model is shown."""

import re
import struct
from collections.abc import Callable
from dataclasses import replace

from blake3 import blake3

from rorqual.core.errors import ContextOverflowError, RequestError, UnsupportedError
from rorqual.core.request import Image
from rorqual.frontend.conversation import IMAGE, Attachment, Conversation, Message
from rorqual.frontend.prefix_rules.metadata import ScopedMetadata
from rorqual.images.data_urls import is_data_url, read_data_url
from rorqual.images.decoding import decode
from rorqual.images.fetching import Downloads, Hosts
from rorqual.images.layout import ImageLayout
from rorqual.util.lru import ScopedLru

MAX_IMAGES = 512

_PLACE = re.compile(rf"\n?{IMAGE}\n?")  # Parts are joined by newlines, but only text needs them.
_SIZE = struct.Struct("<II")


class ImageLoader:
    """The loader decodes each of a scope's images once, to learn its size and that it is sound.

    Nothing is shared between scopes, or the time taken would tell of another tenant's images.
    """

    def __init__(self, hosts: Hosts | None = None) -> None:
        self.hosts = hosts or Hosts()
        self._by_url: ScopedLru[Image] = ScopedLru(128 << 20)

    def load(
        self,
        conversation: Conversation,
        layout: ImageLayout | None,
        metadata: ScopedMetadata,
        limit: int,
    ) -> Conversation:
        """Turn the attachments into images. This may wait for the store and for downloads."""
        attachments = [each for message in conversation.messages for each in message.attachments]
        if not attachments:
            return conversation
        if not layout:
            return _rewritten(conversation, _without_images)
        if len(attachments) > MAX_IMAGES:
            path = attachments[MAX_IMAGES].path
            raise RequestError(f"{path}: a request may hold {MAX_IMAGES} images at most", path)

        downloads, images, rows = Downloads(self.hosts), list[Image](), 0
        for attachment in attachments:
            if rows > 2 * limit:  # An exact count is not worth decoding the rest for.
                raise ContextOverflowError(rows * len(attachments) // len(images), limit)
            try:
                images.append(self._read(attachment, metadata, downloads))
            except RequestError as error:
                raise RequestError(f"{attachment.path}: {error}", attachment.path) from None
            rows += layout.spell(images[-1]).count(layout.token)
        tags = (IMAGE + image.digest.hex() for image in images)
        tagged = _rewritten(conversation, lambda m: _PLACE.sub(lambda _: next(tags), m.content))
        return replace(tagged, images={image.digest.hex(): image for image in images})

    def erase(self, selects: Callable[[str], bool]) -> None:
        self._by_url.erase(selects)

    def _read(
        self, attachment: Attachment, metadata: ScopedMetadata, downloads: Downloads
    ) -> Image:
        url, coarse = attachment.url.strip(), attachment.coarse
        if not url:
            raise RequestError("the image has no data or URL; a file id cannot stand for it")
        if not is_data_url(url):
            return _examine(downloads.get(url), coarse, metadata)
        key = metadata.scope, coarse, blake3(url.encode(errors="replace")).digest()
        if not (image := self._by_url.get(key)):
            image = _examine(read_data_url(url), coarse, metadata)
            self._by_url.put(key, image, len(image.file) + len(metadata.scope.salt))
        return image


def _examine(file: bytes, coarse: bool, metadata: ScopedMetadata) -> Image:
    digest = blake3(bytes([coarse])).update(file).digest()
    name = b"image-size:" + digest
    if not (size := metadata.get_if_likely(name)):
        size = _SIZE.pack(*decode(file).size)
        metadata.put(name, size)
    width, height = _SIZE.unpack(size)
    return Image(file=file, coarse=coarse, digest=digest, width=width, height=height)


def _without_images(message: Message) -> str:
    """Refuse a user's image. A tool's gets a placeholder, since it comes back every turn."""
    if message.role != "tool":
        raise UnsupportedError(message.attachments[0].path, "images: its model reads only text")
    return message.content.replace(IMAGE, "[Unsupported Image]")


def _rewritten(conversation: Conversation, content: Callable[[Message], str]) -> Conversation:
    messages = [
        replace(message, content=content(message), attachments=())
        if message.attachments
        else message
        for message in conversation.messages
    ]
    return replace(conversation, messages=messages)
