"""A stored response holds its images themselves, since a URL may expire or show another."""

from base64 import b64encode
from collections.abc import Sequence

from msgspec.structs import replace

from rorqual.api.responses.items import Item
from rorqual.api.wire.content import ImageUrl, Part
from rorqual.errors import RequestError
from rorqual.images.data_urls import data_url, is_data_url
from rorqual.images.fetching import Downloads


def inline_images(items: Sequence[Item], downloads: Downloads) -> list[Item]:
    inlined = []
    for index, item in enumerate(items):
        field = "content" if item.role else "output"
        if isinstance(parts := getattr(item, field), list):
            path = f"input[{index}].{field}"
            parts = [_inlined(part, downloads, f"{path}[{n}]") for n, part in enumerate(parts)]
            item = replace(item, **{field: parts})
        inlined.append(item)
    return inlined


def _inlined(part: Part, downloads: Downloads, path: str) -> Part:
    if not (image := part.image) or not image.url or is_data_url(url := image.url.strip()):
        return part
    try:
        file = downloads.get(url)
    except RequestError as error:
        raise RequestError(f"{path}: {error}", path) from None
    return replace(part, image_url=ImageUrl(data_url(b64encode(file).decode()), image.detail))
