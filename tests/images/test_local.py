"""PIL images, as `LLM.chat` takes them."""

import io

import numpy as np
import pytest
from PIL import Image

from rorqual.core.errors import RequestError
from rorqual.images import decoding, local
from rorqual.images.data_urls import read_data_url
from tests.pictures import drawn, saved


def shown(image):
    [message] = local.with_image_urls([{"content": [{"type": "image", "image": image}]}])
    return decoding.decode(read_data_url(message["content"][0]["image_url"]))


def opened(file):
    return Image.open(io.BytesIO(file))


@pytest.mark.parametrize("mode", ["1", "L", "I", "F", "P", "PA", "RGBX", "RGBa", "CMYK", "HSV"])
def test_a_mode_shows_as_pillow_converts_it(mode):
    image = drawn().convert("RGBA").convert(mode) if mode == "RGBa" else drawn().convert(mode)
    assert shown(image).tobytes() == image.convert("RGB").tobytes()


def test_an_opened_file_shows_as_the_file_does():
    exif, clear = Image.Exif(), drawn()
    exif[0x0112] = 6
    clear.putalpha(drawn(seed=1).convert("L"))
    for file in (
        saved(drawn(), "JPEG", exif=exif),
        saved(clear, exif=exif),
        saved(drawn(), exif=b"Exif\0\0broken"),
        saved(drawn().convert("CMYK"), "JPEG", icc_profile=bytes(2 << 20)),
    ):
        ours, expected = shown(opened(file)), decoding.decode(file)
        assert (ours.size, ours.tobytes()) == (expected.size, expected.tobytes())


def test_a_photograph_need_not_fit_the_limit_as_png(monkeypatch):
    noise = np.random.default_rng(0).integers(0, 8, (256, 256, 3), np.uint8)
    photograph = Image.fromarray(np.asarray(drawn(256, 256)) // 2 + noise)
    for module in (decoding, local):
        monkeypatch.setattr(module, "MAX_FILE_BYTES", len(saved(photograph)) // 2)
    assert np.abs(np.asarray(shown(photograph), float) - np.asarray(photograph)).mean() < 3


def test_one_without_pixels_is_refused_with_its_place():
    with opened(saved(drawn())) as closed_unread:
        pass
    (closed := drawn()).close()
    for image in (closed_unread, closed, Image.new("RGB", (0, 0)), opened(saved(drawn())[:200])):
        with pytest.raises(RequestError, match=r"messages\[0\].content\[0\]: .*\w\Z"):
            shown(image)


def test_the_limit_on_pixels_holds_before_any_is_read(monkeypatch):
    image = opened(saved(drawn(70_000, 1)))
    monkeypatch.setattr(image, "load", lambda: pytest.fail("it was decoded"))
    with pytest.raises(RequestError, match="too large at 70000x1"):
        shown(image)
