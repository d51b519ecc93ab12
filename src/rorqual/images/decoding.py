"""Decodes an image's file to upright RGB pixels. Pillow is imported late, as text needs none."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import numpy as np

from rorqual.core.errors import RequestError
from rorqual.util.cancellation import checkpoint
from rorqual.util.units import format_size

if TYPE_CHECKING:
    from PIL.Image import Image as Pixels

MAX_FILE_BYTES = 16 << 20
MAX_PIXELS = 1 << 26  # A phone's 50 megapixels fit, and so do Anthropic's 8000 by 8000.
MAX_SIDE = (1 << 16) - 1  # Resizing takes memory by the side, however thin the image is.

# Pillow knows dozens more, some of which it hands to other programs.
_FORMATS = ("PNG", "JPEG", "GIF", "WEBP")
_JPEG_SCAN = b"\xff\xda"
_MAX_SCANNED = 256 * MAX_PIXELS  # A scan of a few bytes makes the decoder visit every pixel.
_ORIENTATION = 0x0112
_TOO_MANY_PIXELS = f"the limits are {MAX_PIXELS} pixels, and {MAX_SIDE} on a side"
_STRIP_PIXELS = 1 << 20
# How many images of up to so many pixels are decoded at once. None waits behind much larger ones.
_AT_ONCE = [
    (1 << 22, threading.BoundedSemaphore(4)),
    (1 << 24, threading.BoundedSemaphore(2)),
    (MAX_PIXELS, threading.BoundedSemaphore(1)),
]


def check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise RequestError(f"the image is too large: the limit is {format_size(MAX_FILE_BYTES)}")


def decode(file: bytes) -> "Pixels":
    """Decode the first frame, on white. The content tells the format, whatever it was called."""
    check_file_size(len(file))
    with _explained():
        from PIL import Image

        image = Image.open(io.BytesIO(file), formats=_FORMATS)
        _check_size(image)
        _check_scans(image, file)
        return _shown(image)


def as_shown(image: "Pixels") -> "Pixels":
    """Do as `decode` does, for an image that the caller opened or drew."""
    with _explained():
        _check_size(image)
        return _shown(image)


def version() -> str:
    """Name the decoder's release, since another may round a pixel differently."""
    import PIL

    return f"Pillow {PIL.__version__}"


@contextmanager
def _explained() -> Iterator[None]:
    from PIL import Image, UnidentifiedImageError

    try:
        yield
    except (RequestError, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise RequestError(f"the image is too large: {_TOO_MANY_PIXELS}") from None
    except UnidentifiedImageError:
        raise RequestError("the image is damaged, or is not PNG, JPEG, GIF or WebP") from None
    except Exception as error:  # Each of Pillow's readers fails in ways of its own.
        reason = str(error) or "it cannot be read"  # Pillow only asserts that a file is still open.
        raise RequestError(f"the image is damaged: {reason:.100}") from None


def _check_size(image: "Pixels") -> None:
    width, height = image.size
    if not width * height:
        raise RequestError("the image has no pixels")
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise RequestError(f"the image is too large at {width}x{height}: {_TOO_MANY_PIXELS}")


def _check_scans(image: "Pixels", file: bytes) -> None:
    width, height = image.size
    if image.format in ("JPEG", "MPO") and file.count(_JPEG_SCAN) * width * height > _MAX_SCANNED:
        raise RequestError("the image has too many scans; save it as a baseline JPEG")


def _shown(image: "Pixels") -> "Pixels":
    with next(turn for most, turn in _AT_ONCE if image.width * image.height <= most):
        checkpoint()
        image.load()
        return _upright(_as_rgb(image), _orientation(image))


def _as_rgb(image: "Pixels") -> "Pixels":
    """Convert to RGB strip by strip, since converting makes several copies of its input."""
    from PIL import Image

    if image.mode == "RGB" and not image.has_transparency_data:
        return image
    rgb, rows = Image.new("RGB", image.size), max(_STRIP_PIXELS // image.width, 1)
    for top in range(0, image.height, rows):
        checkpoint()
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        rgb.paste(_on_white(strip), (0, top))
    return rgb


def _on_white(image: "Pixels") -> "Pixels":
    from PIL import Image

    if image.mode.startswith("I;16"):  # Grey in 16 bits, which Pillow would clip to 255.
        grey = np.asarray(image)
        clear = grey == image.info.get("transparency", -1)
        image = Image.fromarray(np.where(clear, 255, grey >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _orientation(image: "Pixels") -> object:
    with suppress(Exception):  # Viewers show a picture whose EXIF data is broken.
        return image.getexif().get(_ORIENTATION)
    return None


def _upright(image: "Pixels", orientation: object) -> "Pixels":
    from PIL.Image import Transpose

    turns: dict[object, Transpose] = {
        2: Transpose.FLIP_LEFT_RIGHT,
        3: Transpose.ROTATE_180,
        4: Transpose.FLIP_TOP_BOTTOM,
        5: Transpose.TRANSPOSE,
        6: Transpose.ROTATE_270,
        7: Transpose.TRANSVERSE,
        8: Transpose.ROTATE_90,
    }
    return image.transpose(turns[orientation]) if orientation in turns else image
