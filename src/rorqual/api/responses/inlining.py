"""A stored response holds its images themselves, since a URL may expire or show another."""

from base64 import b64encode
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from rorqual.api.responses.items import Item
from rorqual.api.wire.content import ImageUrl, Part
from rorqual.errors import RequestError
from rorqual.images.data_urls import data_url, is_data_url
from rorqual.images.fetching import Downloads, check_total_size


def inline_images(items: Sequence[Item], downloads: Downloads) -> list[Item]:
    size = 0

    def inline(url: str) -> str:
        """Each part gets a copy of its own, so a file counts as often as it is named."""
        nonlocal size
        file = downloads.get(url)
        check_total_size(size := size + len(file))
        return data_url(b64encode(file).decode())

    inlined = []
    for index, item in enumerate(items):
        field = "content" if item.role else "output"
        if isinstance(parts := getattr(item, field), list):
            path = f"input[{index}].{field}"
            parts = [_inlined(part, inline, f"{path}[{n}]") for n, part in enumerate(parts)]
            item = replace(item, **{field: parts})
        inlined.append(item)
    return inlined


def _inlined(part: Part, inline: Callable[[str], str], path: str) -> Part:
    if not (image := part.image) or not image.url or is_data_url(url := image.url.strip()):
        return part
    try:
        return replace(part, image_url=ImageUrl(inline(url), image.detail))
    except RequestError as error:
        raise RequestError(f"{path}: {error}", path) from None
