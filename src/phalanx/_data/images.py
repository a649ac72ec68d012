"""Folders of images, one for each class."""

import io
from collections import Counter
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from phalanx._data import files
from phalanx._data.bundle import Bundle, Entry
from phalanx._data.numeric import PARTS
from phalanx._data.raw import Options, Parts, Raw, strings
from phalanx.errors import PhalanxError

_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm"}
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
_GREY = ("1", "L", "LA", "I", "I;16", "I;16B")
_TURNED, _ORIENTATION = (5, 6, 7, 8), 0x0112


def is_image(path: PurePosixPath) -> bool:
    return path.suffix.lower() in _SUFFIXES


def _open(entry: Entry, size: tuple[int, int] | None = None, mode: str = "") -> Any:
    """Without a size, only the header is read: the upright size, and whether it is grey."""
    try:
        with Image.open(io.BytesIO(entry.read()), formats=_FORMATS) as file:
            if size is None:
                turned = file.format == "JPEG" and file.getexif().get(_ORIENTATION) in _TURNED
                return file.size[:: -1 if turned else 1], file.mode in _GREY
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):  # Converting would clip 16-bit values, not scale them.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return np.atleast_3d(np.asarray(image.convert(mode).resize(size))).transpose(2, 0, 1)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = "its format is unknown" if "cannot identify" in str(error) else error
        raise PhalanxError(f"Cannot read the image {entry.source}: {reason}.") from None


def read_folder(bundle: Bundle, options: Options) -> Parts:
    """class/image, or train/class/image and the like."""
    paths = [path for path in bundle if is_image(path)]
    split = all(path.parts[0].lower() in PARTS for path in paths)
    depth = split + options.labelled
    paths = [path for path in paths if len(path.parts) > depth]
    if not paths:
        raise PhalanxError(
            f"{next(iter(bundle.values())).source}: put each class's images in a folder of its own."
        )
    if others := sorted(bundle.keys() - set(paths)):
        options.notes.append(
            f"Left out {len(others):,} files that are not images in a class's folder, such as "
            f"{bundle[others[0]].source}."
        )
    sizes, greys = zip(*(_open(bundle[path]) for path in paths), strict=True)
    size, channels = Counter(sizes).most_common(1)[0][0], 1 if all(greys) else 3
    if options.image_size:
        size = options.image_size, options.image_size
    if options.like is not None and options.like.x.ndim == 4:
        channels, size = options.like.x.shape[1], options.like.x.shape[:1:-1]
    if len(paths) * channels * size[0] * size[1] > files.size_limit():
        raise PhalanxError(
            f"{len(paths):,} images of {size[0]} × {size[1]} pass the limit of "
            f"{files.size_limit() / 2**30:g} GB. Give a smaller --image-size."
        )
    if resized := sum(own != size for own in sizes):
        options.notes.append(f"Resized {resized:,} images to {size[0]} × {size[1]}.")
    groups: dict[str, list[PurePosixPath]] = {}
    for path in paths:
        groups.setdefault(PARTS[path.parts[0].lower()] if split else "train", []).append(path)
    return {
        part: Raw(
            str(Path(bundle[own[0]].source).parent.parent),
            np.array([_open(bundle[path], size, "L" if channels == 1 else "RGB") for path in own]),
            strings([path.parts[split] for path in own]) if options.labelled else None,
        )
        for part, own in groups.items()
    }
