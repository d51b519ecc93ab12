"""Turns the images that a client sent into those that a model is shown."""

import re
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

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

_DROPPED_AT_ONCE = 64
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
        """Turn the attachments into images. This may wait for the store and for downloads.

        One that cannot be shown is refused only if its sender can take it back. The others come
        again with every turn, so they get a placeholder.
        """
        attachments = [each for message in conversation.messages for each in message.attachments]
        if not attachments:
            return conversation
        new = {id(each) for message in _revocable(conversation) for each in message.attachments}
        # The oldest make way, many at once, so that the prefix seldom changes.
        excess = max(len(attachments) - MAX_IMAGES, 0)
        dropped = min(excess + -excess % _DROPPED_AT_ONCE, len(attachments) - len(new))
        if excess > dropped:
            path = attachments[dropped + MAX_IMAGES].path
            raise RequestError(f"{path}: a request may hold {MAX_IMAGES} images at most", path)

        downloads, images, rows = Downloads(self.hosts), list[Image](), 0
        shown: list[Image | str] = [_placeholder(each) for each in attachments]
        for place, attachment in enumerate(attachments[dropped:], dropped):
            if rows > 2 * limit:  # An exact count is not worth decoding the rest for.
                raise ContextOverflowError(rows * len(attachments) // len(images), limit)
            if attachment.unreadable or not layout:
                if id(attachment) in new:
                    what = attachment.unreadable or "images: its model reads only text"
                    raise UnsupportedError(attachment.path, what)
                continue
            try:
                shown[place] = image = self._read(attachment, metadata, downloads)
            except RequestError as error:
                if id(attachment) in new:
                    raise RequestError(f"{attachment.path}: {error}", attachment.path) from None
                continue
            images.append(image)
            rows += layout.spell(image).count(layout.token)
        by_digest = {image.digest.hex(): image for image in images}
        return replace(conversation, messages=_placed(conversation, iter(shown)), images=by_digest)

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


def _revocable(conversation: Conversation) -> Sequence[Message]:
    """Give the messages that await an answer, unless they come with a tool's result."""
    messages = conversation.messages[: -1 if conversation.continue_final else None]
    last = list(takewhile(lambda message: message.role != "assistant", reversed(messages)))
    return () if any(message.role == "tool" for message in last) else last


def _placeholder(attachment: Attachment) -> str:
    return "[Unsupported Content]" if attachment.unreadable else "[Unsupported Image]"


def _placed(conversation: Conversation, shown: Iterator[Image | str]) -> list[Message]:
    def spell(place: re.Match[str]) -> str:
        each = next(shown)
        return place[0].replace(IMAGE, each) if isinstance(each, str) else IMAGE + each.digest.hex()

    return [
        replace(message, content=_PLACE.sub(spell, message.content), attachments=())
        if message.attachments
        else message
        for message in conversation.messages
    ]
