"""Decode images once, into a cached uint8 NCHW array that need not fit in memory."""

import hashlib
import io
import os
import statistics
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from secure_fcil.data.parts import EncodedImages, reading
from secure_fcil.errors import DataError
from secure_fcil.files import cache_directory, replacing

MAX_PIXELS = 64_000_000
MAX_DEFAULT_SIDE = 224
# Pillow opens many more, some of them by running other programs.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")

# Raise this whenever the same files would decode to other pixels.
_CACHE_VERSION = 1
_SIZE_SAMPLE = 64
_BATCH = 32
_WHITE = {"I": 65535, "F": 1}

Shape = tuple[int, int, int]


def decoded(images: EncodedImages, size: tuple[int, int] | None, channels: int | None) -> Path:
    """The path of the array. A size or a number of channels that is not given comes from the images."""
    key = _key(images, size, channels)
    try:
        path = cache_directory("images") / f"{key}.npy"
        if not _whole(path):
            shape = (channels or _channels(images), *(size or _usual_size(images)))
            header = {"descr": "|u1", "fortran_order": False, "shape": (images.count, *shape)}
            with replacing(path) as temporary, temporary.open("wb") as file:
                np.lib.format.write_array_header_1_0(file, header)
                file.writelines(decoded_batches(images, shape))
    except OSError as error:
        raise DataError(
            f"The decoded images cannot be cached: {error}. "
            "Set SECURE_FCIL_CACHE to a folder that you can write to and that has room."
        ) from error
    return path


def _key(images: EncodedImages, size: tuple[int, int] | None, channels: int | None) -> str:
    digest = hashlib.sha256(repr((_CACHE_VERSION, images.column, size, channels)).encode())
    for file in images.files:
        with reading(file, "a file"):
            status = os.stat(file)  # noqa: PTH116 - making a Path takes longer than the call
        place = os.path.abspath(file)  # noqa: PTH100 - likewise
        digest.update(ascii((place, status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()


def _whole(path: Path) -> bool:
    try:
        np.load(path, mmap_mode="r")
    except FileNotFoundError, EOFError, ValueError:
        return False
    return True


def _channels(images: EncodedImages) -> int:
    for item in images.items():
        with _opened(*item) as image:
            if Image.getmodebase(image.mode) != "L" and not _grey_palette(image):
                return 3
    return 1


def _grey_palette(image: Image.Image) -> bool:
    palette = image.getpalette() if image.mode == "P" else None
    return palette is not None and palette[0::3] == palette[1::3] == palette[2::3]


def _usual_size(images: EncodedImages) -> tuple[int, int]:
    """The height and width of most images or, if they vary, a square of the median area."""
    sizes = []
    for item in islice(images.items(), 0, None, max(1, images.count // _SIZE_SAMPLE)):
        with _opened(*item) as image:
            ImageOps.exif_transpose(image, in_place=True)
            sizes.append((image.height, image.width))
    (height, width), count = Counter(sizes).most_common(1)[0]
    if 2 * count <= len(sizes):
        height = width = round(statistics.median(h * w for h, w in sizes) ** 0.5)
    shrink = min(1, MAX_DEFAULT_SIDE / max(height, width))
    return max(1, round(height * shrink)), max(1, round(width * shrink))


def decoded_batches(images: EncodedImages, shape: Shape) -> Iterator[bytes]:
    """The pixels of a few images at a time, as NCHW bytes. Nothing is cached."""

    def decode(batch: list[tuple[str, str | bytes]]) -> bytes:
        return b"".join(_pixels(name, content, shape) for name, content in batch)

    workers = min(8, os.cpu_count() or 1)
    items = images.items()
    # Executor.map would take in every image at once.
    pending: deque[Future[bytes]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        while batch := list(islice(items, _BATCH)):
            pending.append(pool.submit(decode, batch))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _pixels(name: str, content: str | bytes, shape: Shape) -> bytes:
    channels, height, width = shape
    with _opened(name, content) as image:
        # Lets a large JPEG decode at a fraction of its size. The square allows for a rotation.
        image.draft(None, (2 * max(height, width),) * 2)
        ImageOps.exif_transpose(image, in_place=True)
        image = _opaque_8_bit(image).convert("L" if channels == 1 else "RGB")
        image = image.resize((width, height), Image.Resampling.BICUBIC)
        return b"".join(band.tobytes() for band in image.split())


def _opaque_8_bit(image: Image.Image) -> Image.Image:
    # Pillow's own conversion of deep images clips at 255 where it should scale.
    if white := _WHITE.get(image.mode.partition(";")[0]):
        values = np.asarray(image, dtype=np.float32)
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(
                f"its values run from {values.min():g} to {values.max():g}, not from 0 to {white}"
            )
        return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


@contextmanager
def _opened(name: str, content: str | bytes) -> Iterator[Image.Image]:
    """An image of which only the header has been read. Failures inside the block name it."""
    with reading(name, "an image", ValueError, SyntaxError, RuntimeError):
        try:
            with Image.open(
                io.BytesIO(content) if isinstance(content, bytes) else content, "r", FORMATS
            ) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                yield image
        except UnidentifiedImageError as error:
            raise ValueError("it is empty, damaged or in an unknown format") from error
        except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
            raise DataError(
                f"{name} has more than {MAX_PIXELS:,} pixels, the limit for one image. Shrink or remove it."
            ) from error
