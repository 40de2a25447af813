"""Pictures as people have them: a file, its bytes, a PIL image or an array."""

import base64
import contextlib
import hashlib
import io
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from jaxinfer.errors import RequestError, first_line

MAX_PIXELS = 64_000_000
MAX_FILE_BYTES = 200_000_000
# Pillow has more, and starts another program for some of them.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_DECODING = threading.Semaphore(2)  # a small file can decode to hundreds of megabytes


@dataclass(frozen=True)
class Picture:
    """A picture that is known to decode. One from a file keeps the file's bytes, which are smaller than its pixels."""

    content: bytes | Image.Image = field(repr=False)
    size: tuple[int, int]  # the width and the height, when upright
    digest: bytes

    @classmethod
    def open(cls, source: Any) -> "Picture":
        """Takes a path, a `data:` URL, a file's bytes, a PIL image, or an array of [height, width, channels]."""
        if isinstance(source, str | PathLike | bytes | bytearray | memoryview):
            data = _read(source)
            return cls(data, _decode(data).size, hashlib.sha256(b"file:" + data).digest())
        with _explaining_errors():
            image = _upright_rgb(source if isinstance(source, Image.Image) else _from_array(source))
        return cls(image, image.size, hashlib.sha256(f"pixels {image.size}:".encode() + image.tobytes()).digest())

    def image(self) -> Image.Image:
        """The upright picture in RGB, with white behind any transparent part."""
        return _decode(self.content) if isinstance(self.content, bytes) else self.content


class SentPicture(NamedTuple):
    """A picture in a request to the server, which is fetched only if the context has room for it."""

    read: Callable[[], bytes]
    note: str | None  # what the model is told if the picture cannot be read; with None, the request is refused


def is_data_url(text: str) -> bool:
    return text[:5].lower() == "data:"


def read_data_url(url: str) -> bytes:
    header, _, encoded = url.partition(",")
    try:
        if not header.lower().endswith(";base64"):
            raise ValueError("it does not say ;base64")
        return base64.b64decode(encoded)
    except ValueError as error:
        raise RequestError(f"a picture's data: URL is not valid base64 ({error})") from None


def read_file(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise RequestError(f"there is no picture file {str(path)!r:.200}")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise RequestError(f"the picture {str(path)!r:.200} has over {MAX_FILE_BYTES:,} bytes")
        return path.read_bytes()
    except OSError as error:
        raise RequestError(f"cannot read the picture {str(path)!r:.200}: {error.strerror}") from None


def _read(source: "str | PathLike[str] | bytes | bytearray | memoryview") -> bytes:
    if isinstance(source, str) and is_data_url(source):
        return read_data_url(source)
    if isinstance(source, str) and "://" in source:
        raise RequestError("a picture is not fetched from a URL; download it, and give its path or its bytes")
    return read_file(Path(source).expanduser()) if isinstance(source, str | PathLike) else bytes(source)


def _decode(data: bytes) -> Image.Image:
    with _DECODING, _explaining_errors():
        return _upright_rgb(Image.open(io.BytesIO(data), formats=_FORMATS))


def _from_array(source: Any) -> Image.Image:
    array = np.asarray(source)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        forms = "a path, bytes, a PIL image, or an array of [height, width] or [height, width, 1, 3 or 4]"
        raise RequestError(f"a picture is {forms}, not {type(source).__name__} of shape {list(array.shape)}")
    if array.dtype.kind == "f" and ((array >= 0) & (array <= 1)).all():
        array = (array * 255).round().astype(np.uint8)
    elif array.dtype == np.uint16:
        array = (array >> 8).astype(np.uint8)
    if array.dtype != np.uint8:
        raise RequestError(f"a picture's array is uint8, uint16, or floats from 0 to 1, and this {array.dtype} is not")
    return Image.fromarray(array)


def _upright_rgb(image: Image.Image) -> Image.Image:
    """Returns a copy. The size is checked first, as Pillow has so far read only a file's header."""
    width, height = image.size
    if not 0 < width * height <= MAX_PIXELS:
        raise RequestError(f"a picture has {width} x {height} pixels, and may have from 1 to {MAX_PIXELS:,}")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16 bits, which Pillow would clip at 255
        image = _from_array(np.asarray(image).clip(0, 2**16 - 1).astype(np.uint16))
    elif image.mode == "F":
        image = _from_array(np.asarray(image))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@contextlib.contextmanager
def _explaining_errors() -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except UnidentifiedImageError:
        raise RequestError(f"a picture is damaged, or is not in one of the formats {', '.join(_FORMATS)}") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise RequestError(f"a picture has more than the limit of {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # each of Pillow's decoders raises its own kinds
        raise RequestError(f"a picture is damaged ({first_line(error)})") from None
