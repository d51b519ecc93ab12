"""Turns the images that a Python program holds into data URLs."""

import io
import os
from base64 import b64encode
from collections.abc import Mapping
from pathlib import Path

from rorqual.core.errors import RequestError
from rorqual.images.data_urls import data_url
from rorqual.images.decoding import MAX_FILE_BYTES, as_shown

# The first that fits the limit on files is taken. As PNG, a phone's photograph does not.
_ENCODINGS = (("PNG", {"compress_level": 1}), ("JPEG", {"quality": 95}), ("JPEG", {"quality": 75}))


def with_image_urls(messages: object) -> object:
    """Respell each part like {"type": "image", "image": ...} as Chat Completions has it."""
    if not isinstance(messages, list | tuple):
        return messages
    return [_message(each, f"messages[{index}].content") for index, each in enumerate(messages)]


def _message(message: object, path: str) -> object:
    if not (isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple)):
        return message
    parts = [
        {**part, "image_url": _url(part["image"], f"{path}[{index}]")}
        if isinstance(part, Mapping) and "image" in part
        else part
        for index, part in enumerate(message["content"])
    ]
    return {**message, "content": parts}


def _url(image: object, path: str) -> str:
    """Give an image's URL. Text is never taken for a file's name: it may be a stranger's."""
    if isinstance(image, str):
        return image
    try:
        return data_url(b64encode(_file(image)).decode())
    except OSError as error:
        raise RequestError(f"{path}: cannot read the image: {error}", path) from None
    except RequestError as error:
        raise RequestError(f"{path}: {error}", path) from None


def _file(image: object) -> bytes:
    from PIL import Image

    if isinstance(image, bytes):
        return image
    if isinstance(image, os.PathLike):
        with Path(image).open("rb") as stream:
            return stream.read(MAX_FILE_BYTES + 1)
    if not isinstance(image, Image.Image):
        raise RequestError("an image is a Path, bytes, a PIL image or a URL")
    pixels = as_shown(image).copy()
    pixels.info.clear()  # Pillow writes some of it, such as a colour profile too large to be read.
    for kind, options in _ENCODINGS:
        pixels.save(file := io.BytesIO(), kind, **options)
        if file.tell() <= MAX_FILE_BYTES:
            break
    return file.getvalue()
