"""Pictures as people have them all become the same upright RGB pixels."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from jaxinfer import RequestError
from jaxinfer.pictures import Picture
from tests.vision import data_url, drawing, file_bytes, noise

ORIGINAL = drawing(60, 40)
GREY = ORIGINAL.convert("L")


def pixels(source):
    picture = Picture.open(source)
    assert picture.size == picture.image().size
    return np.asarray(picture.image()).astype(int)


def rotated_jpeg():
    exif = Image.Exif()
    exif[0x0112] = 6  # the viewer is to turn it clockwise
    return file_bytes(ORIGINAL.rotate(90, expand=True), "JPEG", exif=exif, quality=95, subsampling=0)


def transparent():
    """White becomes transparent black, as many programs store it."""
    array = np.array(ORIGINAL.convert("RGBA"))
    array[(array == 255).all(axis=-1)] = 0
    return Image.fromarray(array)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (rotated_jpeg(), ORIGINAL),
        (file_bytes(transparent()), ORIGINAL),
        (file_bytes(transparent(), "GIF"), ORIGINAL),
        (file_bytes(ORIGINAL.convert("CMYK"), "JPEG", quality=95), ORIGINAL),
        (file_bytes(ORIGINAL, "WEBP", lossless=True), ORIGINAL),
        (file_bytes(GREY), GREY),
        (file_bytes(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY),
        (data_url(ORIGINAL), ORIGINAL),
        (transparent(), ORIGINAL),
        (np.asarray(ORIGINAL), ORIGINAL),
        (np.asarray(ORIGINAL) / 255, ORIGINAL),
        (np.asarray(GREY)[..., None], GREY),
    ],
    ids=range(12),
)
def test_every_form_gives_the_picture(source, expected):
    assert np.abs(pixels(source) - np.asarray(expected.convert("RGB"))).mean() < 1.5


def test_a_picture_does_not_follow_later_changes(tmp_path):
    image = ORIGINAL.copy()
    image.save(path := tmp_path / "a.png")
    pictures = [Picture.open(source) for source in (image, path, str(path))]
    image.paste("blue", (0, 0, 60, 40))
    path.unlink()
    assert all(picture.image().tobytes() == ORIGINAL.tobytes() for picture in pictures)


def png_that_claims(width, height):
    data = file_bytes(ORIGINAL)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (png_that_claims(9000, 9000), "has 9000 x 9000 pixels"),
        (png_that_claims(10**5, 10**5), "more than the limit"),
        (file_bytes(noise(60, 40))[:2000], "damaged"),
        (file_bytes(noise(60, 40), "JPEG")[:1000], "damaged"),
        (file_bytes(ORIGINAL, "EPS"), "not in one of the formats"),
        ("data:image/png;base64,abcde", "not valid base64"),
        ("https://example.com/a.png", "not fetched"),
        ("missing.png", "no picture file 'missing.png'"),
        (np.zeros((3, 20, 20), np.uint8), r"shape \[3, 20, 20\]"),
        (np.full((20, 20), 200.0), "floats from 0 to 1"),
        (np.zeros((0, 20), np.uint8), "20 x 0 pixels"),
        (None, "not NoneType"),
    ],
    ids=range(12),
)
def test_what_is_no_picture_is_named(source, cause):
    with pytest.raises(RequestError, match=cause):
        Picture.open(source)
