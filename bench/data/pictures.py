"""Applies a workload's preprocessing to images, for both the engine and the reference."""

import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from bench.agent.steps import decoding, plans
from bench.agent.steps.resizing import Size as Size
from bench.agent.steps.resizing import fitted
from bench.core.errors import BenchError, spell_shape
from bench.core.graph import Array
from bench.core.net import Input
from bench.data.items import Unreadable, children, is_companion, read_file
from bench.data.picture_steps import DECODE, RESIZE, decoding_step, normalizing_steps, resizing_steps
from bench.data.recipe import CHANNEL_COUNTS, Preprocessing, has_channels_last
from bench.data.steps import Step, StepPlan, on_batch
from bench.frontends.processors import Sides

PADDED = ("fit", "letterbox")
_NEEDING_A_PLUGIN = (".heic", ".heif", ".avif", ".jxl")


class Region(NamedTuple):
    left: int
    top: int
    width: int
    height: int


def open_picture(path: Path, is_upright: bool = False) -> Image.Image:
    """Opens an image, detecting its format from the content rather than the file name."""
    content = read_file(path)
    try:
        picture: Image.Image = decoding.decode_picture(content, upright=is_upright)
    except Unreadable:
        if path.suffix.lower() in _NEEDING_A_PLUGIN and path.suffix.lower() not in Image.registered_extensions():
            raise Unreadable(f"this Pillow cannot decode {path.suffix}; convert it to JPEG or PNG") from None
        raise
    return picture


class Preparer:
    """Turns pictures into input tensors. A subclass knows the steps."""

    has_own_sizes: bool  # whether each picture gets its own size, with padding below and to the right

    def __init__(self, name: str, spec: Input, frame_axis: int = 1) -> None:
        """`frame_axis` is 0 if a clip has its frames before its channels."""
        self._dtype, self._channels_last = spec.dtype, has_channels_last(spec)
        shape = self._shape = (spec.shape[3], *spec.shape[1:3]) if self._channels_last else spec.shape[1:]
        if len(shape) not in (3, 4) or shape[1 - frame_axis] not in CHANNEL_COUNTS:
            raise BenchError(
                f"{name}: its input is {spell_shape(spec.shape)}, which is not images of 1 or 3 channels. "
                "Give --data as .npy or .npz tensors of that shape."
            )
        self._channels, self._sides = shape[1 - frame_axis], shape[-2:]
        self._frames = shape[frame_axis] if len(shape) == 4 else None
        # Pillow only warns about metadata and large sizes. An unusable image is reported separately.
        warnings.filterwarnings("ignore", module=r"PIL\.")

    def from_pictures(self, pictures: list[Image.Image]) -> Array:
        """Returns the tensor of one picture, or of the frames of a clip."""
        raise NotImplementedError

    def placed(self, picture: Image.Image) -> tuple[Array, Region]:
        """Returns a picture's tensor, and the part of it that is not padding."""
        raise NotImplementedError

    def own_size(self, size: Size) -> Size:
        """Returns the size that a picture gets in an input that is large enough, if `has_own_sizes`."""
        raise NotImplementedError

    def from_path(self, path: Path, first_frame: int | None) -> Array:
        if self._frames is None:
            return self.from_pictures([open_picture(path)])
        try:
            frames = [frame for frame in children(path) if frame.is_file() and not is_companion(frame)]
        except OSError as error:
            raise Unreadable(f"not a folder of frames: {error.strerror}") from None
        frames.sort(key=lambda frame: [int(number) for number in re.findall(r"\d+", frame.stem)])
        start = (len(frames) - self._frames) // 2 if first_frame is None else max(first_frame - 1, 0)
        end = max(start, 0) + self._frames
        if end > len(frames):
            raise Unreadable(f"it has {len(frames)} frames, and the clip needs {end}")
        return self.from_pictures([open_picture(frame) for frame in frames[start:end]])


class StepPreparer(Preparer):
    """Applies the steps of a `Preprocessing`.

    It resizes, crops the centre, orders the channels, subtracts the mean, multiplies by the scale and divides
    by the standard deviation.
    """

    def __init__(self, name: str, spec: Input, recipe: Preprocessing, mean_image: Array | None) -> None:
        super().__init__(name, spec)
        self._recipe, shape = recipe, self._shape
        self.has_own_sizes = recipe.resize == "fit"
        smallest = (min(recipe.size),) * 2 if recipe.resize == "short-side" else recipe.size
        has_a_border = recipe.resize in (*_PADDED, "contain") or recipe.fill
        if not has_a_border and np.less(smallest, self._sides).any():
            raise BenchError(
                f"{name}: images are resized to {spell_shape(smallest)}, which is less than its input, "
                f"{spell_shape(self._sides)}. Give a larger --size."
            )
        self._std = self._per_channel(name, "std", recipe.std or (1.0,))
        if mean_image is None or mean_image.size == self._channels:
            values = (recipe.mean or (0.0,)) if mean_image is None else tuple(mean_image.ravel())
            self._mean = self._per_channel(name, "mean", values)
            return
        is_large_enough = mean_image.ndim >= 3 and np.greater_equal(mean_image.shape[-2:], self._sides).all()
        if not is_large_enough or mean_image.shape[:-2] not in (shape[:1], shape[:-2]):
            raise BenchError(
                f"{recipe.mean_file}: this mean is {spell_shape(mean_image.shape)}, which does not cover the "
                f"input, {spell_shape(shape)}. Give the net's own mean file, or a mean pixel."
            )
        cropped = self._crop(mean_image)
        self._mean = cropped[:, None] if cropped.ndim < len(shape) else cropped

    def from_pictures(self, pictures: list[Image.Image]) -> Array:
        planes = [self._planes(picture) for picture in pictures]
        # Work in one array, since getting fresh memory costs more than the arithmetic.
        prepared: Array = (planes[0] if self._frames is None else np.stack(planes, 1)).astype(np.float32, "C")
        prepared -= self._mean
        prepared *= np.float32(self._recipe.scale)
        prepared /= self._std
        if self.has_own_sizes:  # DETR pads with zeros after normalising
            place = self._place_of(pictures[0].size)
            prepared[..., place.height :, :] = prepared[..., place.width :] = 0
        return prepared.transpose(1, 2, 0) if self._channels_last else prepared

    def placed(self, picture: Image.Image) -> tuple[Array, Region]:
        whole = Region(0, 0, self._sides[1], self._sides[0])
        is_padded = self._recipe.resize in _PADDED
        return self.from_pictures([picture]), self._place_of(picture.size) if is_padded else whole

    def own_size(self, size: Size) -> Size:
        return fitted(size, *self._recipe.size, self._recipe.multiple)

    def _place_of(self, size: Size) -> Region:
        """Returns where a picture of this width and height lies in the input, before any crop."""
        recipe, (rows, columns) = self._recipe, self._sides
        if recipe.resize == "squash":
            return Region(0, 0, recipe.size[1], recipe.size[0])
        if recipe.resize == "short-side":
            return Region(0, 0, *(side * min(recipe.size) // min(size) for side in size))
        if recipe.resize in ("cover", "contain"):
            ratios = size[0] / recipe.size[1], size[1] / recipe.size[0]
            ratio = min(ratios) if recipe.resize == "cover" else max(ratios)
            return Region(0, 0, *(max(1, round(side / ratio)) for side in size))
        factor = min(columns / size[0], rows / size[1])
        if recipe.resize == "letterbox":
            width, height = (max(1, round(side * factor)) for side in size)
            return Region((columns - width) // 2, (rows - height) // 2, width, height)
        width, height = self.own_size(size)
        if width > columns or height > rows:
            width, height = (int(side * factor) for side in size)
        return Region(0, 0, max(1, width), max(1, height))

    def _planes(self, picture: Image.Image) -> Array:
        recipe = self._recipe
        left, top, width, height = self._place_of(picture.size)
        if width * height > MAX_RESIZED_PIXELS:
            raise Unreadable(f"it would be resized to {height}×{width}")
        mode = "RGB" if self._channels == 3 else "L"
        picture = picture if picture.mode == mode else picture.convert(mode)
        if recipe.interpolation == "opencv":
            pixels = resize_as_opencv(np.atleast_3d(np.asarray(picture)), height, width)
        else:
            how = Image.Resampling[recipe.interpolation.upper()]
            pixels = np.asarray(picture.resize((width, height), how))
        pixels, (rows, columns) = np.atleast_3d(pixels), self._sides
        if height < rows or width < columns:
            canvas = np.empty((max(height, rows), max(width, columns), self._channels), np.uint8)
            if recipe.resize in _PADDED:
                canvas[:] = _LETTERBOX_GREY
            else:  # the picture goes in the middle of a border
                canvas[:] = np.resize(recipe.fill or 0, self._channels)
                top, left = (canvas.shape[0] - height) // 2, (canvas.shape[1] - width) // 2
            canvas[top : top + height, left : left + width] = pixels
            pixels = canvas
        planes = self._crop(pixels.transpose(2, 0, 1))
        return planes[::-1] if recipe.channels == "BGR" else planes

    def _crop(self, planes: Array) -> Array:
        halves = ((have - need) / 2 for have, need in zip(planes.shape[-2:], self._sides, strict=True))
        top, left = (round(half) if self._recipe.crop_rounding == "nearest" else int(half) for half in halves)
        return planes[..., top : top + self._sides[0], left : left + self._sides[1]]

    def _per_channel(self, name: str, key: str, values: tuple[float, ...]) -> Array:
        if len(values) not in (1, self._channels):
            raise BenchError(
                f"{name}: the {key} has {len(values)} values, but the input has {self._channels} channels. "
                f"Give --{key} one value, or one for each channel."
            )
        return np.array(values, np.float32).reshape(-1, *[1] * (len(self._shape) - 1))
