import base64
import io
import random
import struct
import subprocess
import sys
import zlib
from contextlib import suppress
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from rorqual.core.errors import RequestError
from rorqual.images.data_urls import data_url, read_data_url
from rorqual.images.decoding import MAX_FILE_BYTES, decode
from tests.pictures import drawn, saved

PIXELS = drawn()
GREY = PIXELS.convert("L")
DEEP_GREY = Image.fromarray(np.asarray(GREY).astype(np.uint16) * 256 + 100)
OTHER_FRAME = {"save_all": True, "append_images": [drawn(seed=1)]}
PALETTE = PIXELS.quantize()


def distance(file, expected):
    pixels = decode(file)
    assert (pixels.mode, pixels.size) == ("RGB", expected.size)
    return np.abs(np.asarray(pixels, float) - np.asarray(expected.convert("RGB"))).mean()


@pytest.mark.parametrize(
    ("file", "expected", "loss"),
    [
        pytest.param(saved(PIXELS), PIXELS, 0, id="PNG"),
        pytest.param(saved(PIXELS, "JPEG", quality=95), PIXELS, 3, id="JPEG"),
        pytest.param(saved(PIXELS, "JPEG", quality=95, progressive=True), PIXELS, 3, id="scans"),
        pytest.param(saved(PIXELS, "MPO", quality=95, **OTHER_FRAME), PIXELS, 3, id="a phone's"),
        pytest.param(saved(PIXELS.convert("CMYK"), "JPEG", quality=95), PIXELS, 3, id="CMYK"),
        pytest.param(saved(PIXELS, "WEBP", lossless=True), PIXELS, 0, id="WebP"),
        pytest.param(saved(PIXELS, "WEBP", lossless=True, **OTHER_FRAME), PIXELS, 0, id="moving"),
        pytest.param(saved(PALETTE, "GIF", **OTHER_FRAME), PALETTE, 0, id="GIF"),
        pytest.param(saved(GREY), GREY, 0, id="grey"),
        pytest.param(saved(DEEP_GREY), GREY, 0, id="16 bits"),
        pytest.param(saved(GREY.convert("1")), GREY.convert("1"), 0, id="1 bit"),
        pytest.param(saved(PIXELS, exif=b"Exif\0\0broken"), PIXELS, 0, id="broken EXIF"),
    ],
)
def test_formats(file, expected, loss):
    assert distance(file, expected) <= loss


@pytest.mark.parametrize(
    ("mode", "kind", "options", "level"),
    [
        ("RGBA", "PNG", {}, 255),
        ("RGBA", "WEBP", {"lossless": True}, 255),
        ("LA", "PNG", {}, 255),
        ("RGB", "PNG", {"transparency": (0, 0, 0)}, 255),
        ("I;16", "PNG", {"transparency": 0}, 255),
        ("P", "GIF", {"transparency": 0}, 255),
        ("RGB", "PNG", {}, 0),
    ],
)
def test_what_is_clear_shows_white(mode, kind, options, level):
    file = saved(Image.new(mode, (8, 8)), kind, **options)
    assert distance(file, Image.new("L", (8, 8), level)) == 0


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_a_picture_is_turned_upright(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = saved(PIXELS, kind, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    assert expected.size == ((64, 96) if 5 <= orientation <= 8 else (96, 64))
    assert distance(file, expected) == 0


def png_claiming(width, height):
    file = saved(PIXELS)
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: png_claiming(8193, 8192), "too large at 8193x8192"),
        (lambda: png_claiming(10_000, 10_000), "too large"),
        (lambda: png_claiming(60_000, 60_000), "too large"),
        (lambda: png_claiming(1, 70_000), "65535 on a side"),
        (lambda: saved(PIXELS).ljust(MAX_FILE_BYTES + 1), "too large: the limit is 16"),
        (lambda: saved(drawn(512, 512), "JPEG") + b"\xff\xda" * 70_000, "too many scans"),
    ],
)
def test_limits_hold_before_any_pixel_is_read(make, complaint, monkeypatch):
    file = make()
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(RequestError, match=complaint):
        decode(file)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "WEBP"])
def test_a_damaged_file_is_refused(kind):
    file, dice = saved(PIXELS, kind), random.Random(0)
    for length in (0, 3, 20, len(file) // 2):
        with pytest.raises(RequestError, match="damaged"):
            decode(file[:length])
    for _ in range(100):
        mangled = bytearray(file)
        mangled[dice.randrange(200)] = dice.randrange(256)
        with suppress(RequestError):
            assert decode(bytes(mangled)).mode == "RGB"


@pytest.mark.parametrize("kind", ["TIFF", "EPS", "BMP"])
def test_other_formats_reach_no_reader(kind):
    with pytest.raises(RequestError, match="not PNG, JPEG, GIF or WebP"):
        decode(saved(PIXELS, kind))


def test_base64_as_programs_write_it():
    file = bytes(range(256)) * 2
    plain = base64.b64encode(file).decode()
    for data in (
        plain,
        plain.rstrip("="),
        quote(plain, safe=""),
        base64.urlsafe_b64encode(file).decode(),
        base64.encodebytes(file).decode().replace("\n", "\r\n"),
        f"DATA:image/jpg;charset=utf-8;BASE64,{plain}",
    ):
        assert read_data_url(data_url(data)) == file
    for data in (f"b'{plain}'", plain[:5], "é" + plain, "data:image/svg+xml,<svg/>"):
        with pytest.raises(RequestError, match="base64"):
            read_data_url(data_url(data))


@pytest.mark.slow
def test_serving_text_does_not_import_pillow():
    code = "import sys, rorqual.llm, rorqual.server.app; sys.exit('PIL' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_strips_give_the_pixels_of_the_whole(monkeypatch, mode):
    pixels = PIXELS.copy()
    pixels.putalpha(GREY)
    file = saved(pixels.convert(mode))
    whole = decode(file).tobytes()
    monkeypatch.setattr("rorqual.images.decoding._STRIP_PIXELS", 7 * PIXELS.width)
    assert decode(file).tobytes() == whole


def test_escapes_are_read_anywhere_in_a_long_data_url():
    file = random.Random(0).randbytes(200_000)
    assert read_data_url(data_url(quote(base64.b64encode(file), safe=""))) == file
