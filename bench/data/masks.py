"""Reads a segmentation set: a folder of pictures, and a folder of masks that have the same names."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from bench.core.errors import BenchError
from bench.core.graph import Array
from bench.data.decoding import files_digest
from bench.data.folders import read_loose
from bench.data.items import Item, children
from bench.data.pictures import Size, Unreadable
from bench.data.scenes import Scenes
from bench.data.sets import Net

IGNORED = 255
_PICTURES = ("images", "image", "pictures", "imgs", "img", "jpegimages")
_MASKS = ("masks", "mask", "labels", "annotations", "segmentationclass", "gt")
_ENDINGS = ("_mask", "_label", "_seg", "_gt")


def find_folders(path: Path) -> tuple[Path, Path] | None:
    """Returns the folders of the pictures and of the masks."""
    found = {child.name.lower(): child for child in children(path) if child.is_dir()} if path.is_dir() else {}
    pictures, masks = (
        next((found[name] for name in names if name in found), None) for names in (_PICTURES, _MASKS)
    )
    return (pictures, masks) if pictures and masks else None


class MaskedScenes(Scenes):
    def __init__(self, path: Path, workload: Net, classes: int) -> None:
        if not (folders := find_folders(path)):
            raise BenchError(f"{path}: no masks were found. Give a folder that holds images/ and masks/.")
        self._classes, self._skips_zero = classes, workload.card.skips_label_zero
        masks = {_stem(item.name): folders[1] / item.name for item in read_loose(folders[1], False)}
        masks |= {
            stem.removesuffix(end): file
            for stem, file in masks.items()
            for end in _ENDINGS
            if stem.endswith(end)
        }
        pictures = read_loose(folders[0], False)
        self._files = [masks.get(_stem(item.name)) for item in pictures]
        items = [
            Item(item.name, item.label, problem=None if file else "it has no mask of the same name")
            for item, file in zip(pictures, self._files, strict=True)
        ]
        super().__init__(path, workload, folders[0], items)
        self.require_a_readable_item()

    def mask_of(self, place: int) -> Array:
        """Returns the class of each pixel, with -1 for a pixel that does not count."""
        file = self._files[place]
        assert file
        values = _read(file).astype(np.int64)
        if self._classes == 2 and np.isin(values, (0, IGNORED)).all() and self._is_black_and_white:
            return np.asarray(values > 0, np.int64)
        is_ignored = (values < 0) | ((values == IGNORED) & (self._classes <= IGNORED))
        values = np.where(is_ignored, -1, values - self._skips_zero)
        if values.max(initial=0) >= self._classes:
            raise BenchError(
                f"{self.path}: the mask of {self.mention(place)} has the class "
                f"{values.max() + self._skips_zero}, but the net has {self._classes} classes. "
                f"Number them from 0, with {IGNORED} for pixels that do not count."
            )
        return values

    @cached_property
    def _is_black_and_white(self) -> bool:
        """Whether 255 is the second of two classes. It is void if any mask of the whole set numbers them."""
        numbers = {1, 2} if self._skips_zero else {1}
        for file in filter(None, self._files):
            with suppress(Unreadable):
                values = _read(file)
                others = set(np.unique(values[(values > 0) & (values != IGNORED)]).tolist())
                # A picture of one bit is black and white too, and a blurred edge has many values besides 1.
                if values.dtype != bool and others and others <= numbers:
                    return False
        return True

    def truth_of(self, place: int) -> str:
        return files_digest(file) if (file := self._files[place]) else ""

    def check(self, place: int, size: Size) -> None:
        if (shape := self.mask_of(place).shape) != size[::-1]:
            raise Unreadable(f"it is {size[0]}×{size[1]}, but its mask is {'×'.join(map(str, shape[::-1]))}")


def _stem(name: str) -> str:
    return Path(name).with_suffix("").as_posix().lower()


def _read(file: Path) -> Array:
    try:
        values: Array = np.load(file) if file.suffix.lower() == ".npy" else _pixels(file)
        if values.dtype.kind not in "biu":
            raise ValueError(f"it holds {values.dtype}, so save it with whole numbers")
    except Exception as error:  # each decoder raises different exception types
        cause = getattr(error, "strerror", None) or str(error).replace(repr(str(file)), "")
        raise Unreadable(f"its mask cannot be read: {cause}".strip()) from None
    return values


def _pixels(file: Path) -> Array:
    with Image.open(file) as picture:
        if picture.format == "JPEG":
            raise ValueError("JPEG changes the class numbers, so save it as PNG")
        values = np.asarray(picture)
    if values.ndim == 3 and values.shape[2] > 2 and (values[..., :3] != values[..., :1]).any():
        raise ValueError("it has colours, so save it with one class number for each pixel")
    return values[..., 0] if values.ndim == 3 else values
