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
_FEWEST_LEVELS = 32  # that an input of integers must have between black and white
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
        if (
            path.suffix.lower() in _NEEDING_A_PLUGIN
            and path.suffix.lower() not in Image.registered_extensions()
        ):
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

    def steps(
        self, name: str, suffixes: Collection[str] = (), is_upright: bool = False, least: Sides | None = None
    ) -> StepPlan:
        """Returns the steps from files with these suffixes to the input `name`.

        `least` is the smallest size of an input that takes each picture at its own.
        """
        decode = [decoding_step(suffixes, self._channels == 1, is_upright)]
        if self._frames is not None:
            decode.insert(0, on_batch(DECODE, decoding.unpack_clips, frames=self._frames))
        return StepPlan("clip" if self._frames else "picture", decode) | self._preparing(name, least)

    def _preparing(self, name: str, least: Sides | None) -> StepPlan:
        """Returns the steps that follow the decoding."""
        raise NotImplementedError

    def _joining(self, stage: str) -> list[Step]:
        return [on_batch(stage, decoding.join_frames, frames=self._frames)] if self._frames else []

    def from_path(self, path: Path, first_frame: int | None) -> Array:
        return self.from_pictures([open_picture(file) for file in self._files_of(path, first_frame)])

    def item_of(self, path: Path, first_frame: int | None) -> bytes:
        """Returns a picture or a clip as the bytes from which the steps start."""
        if self._frames is None:
            return read_file(path)
        try:
            return decoding.pack_clip(self._files_of(path, first_frame))
        except OSError as error:
            raise Unreadable(error.strerror) from None

    def _files_of(self, path: Path, first_frame: int | None) -> list[Path]:
        if self._frames is None:
            return [path]
        try:
            frames = [frame for frame in children(path) if frame.is_file() and not is_companion(frame)]
        except OSError as error:
            raise Unreadable(f"not a folder of frames: {error.strerror}") from None
        return decoding.frames_of(frames, self._frames, first_frame)


class StepPreparer(Preparer):
    """Applies the steps of a `Preprocessing`.

    It resizes, crops the centre, orders the channels, subtracts the mean, multiplies by the scale and divides
    by the standard deviation.
    """

    def __init__(self, name: str, spec: Input, recipe: Preprocessing, mean_image: Array | None) -> None:
        super().__init__(name, spec)
        self._recipe = recipe
        self.has_own_sizes = recipe.resize == "fit"
        smallest = (min(recipe.size),) * 2 if recipe.resize == "short-side" else recipe.size
        has_a_border = recipe.resize in (*PADDED, "contain") or recipe.fill
        if not has_a_border and np.less(smallest, self._sides).any():
            raise BenchError(
                f"{name}: images are resized to {spell_shape(smallest)}, which is less than its input, "
                f"{spell_shape(self._sides)}. Give a larger --size."
            )
        self._std = self._per_channel(name, "std", recipe.std or (1.0,))
        self._mean = self._mean_of(name, mean_image)
        if np.dtype(self._dtype).kind in "iu":
            self._require_whole_numbers(name)
        plan = self._preparing("", None)
        # The host keeps to Pillow and numpy, so that its tensors do not depend on what else is installed.
        steps = [plans.chosen(step, lambda module: module == "PIL") for step in plan.to_json()["before"]]
        self._stage = plans.Stage(RESIZE, steps, plan.files)

    def from_pictures(self, pictures: list[Image.Image]) -> Array:
        return self._prepared(pictures)[0]

    def placed(self, picture: Image.Image) -> tuple[Array, Region]:
        tensor, note = self._prepared([picture])
        whole = (0, 0, self._sides[1], self._sides[0])
        return tensor, Region(*(note["region"] if self._recipe.resize in PADDED else whole))

    def own_size(self, size: Size) -> Size:
        return fitted(size, *self._recipe.size, self._recipe.multiple)

    def _prepared(self, pictures: list[Image.Image]) -> tuple[Array, dict[str, Any]]:
        mode = "RGB" if self._channels == 3 else "L"
        notes: plans.Notes = [{} for _ in pictures]
        inputs = self._stage([one if one.mode == mode else one.convert(mode) for one in pictures], notes)
        return inputs[""][0], notes[0]

    def _preparing(self, name: str, least: Sides | None) -> StepPlan:
        sides = self._sides[0], self._sides[1]
        least = least if isinstance(self._mean, list) else None  # a mean image has only the one size
        resize = [
            *resizing_steps(self._recipe, sides, self._channels, least or sides),
            *self._joining(RESIZE),
        ]
        port = {"name": name, "dtype": self._dtype, "channels_last": self._channels_last}
        normalize = normalizing_steps(self._recipe, self._mean, self._std, bool(self._frames), **port)
        return StepPlan(before=resize) | normalize

    def _mean_of(self, name: str, image: Array | None) -> list[float] | Array:
        """Returns a value for each channel, or the part of a mean image that lies under the crop."""
        recipe, shape = self._recipe, self._shape
        if image is None or image.size == self._channels:
            values = (recipe.mean or (0.0,)) if image is None else tuple(image.ravel().tolist())
            return self._per_channel(name, "mean", values)
        is_large_enough = image.ndim >= 3 and np.greater_equal(image.shape[-2:], self._sides).all()
        if not is_large_enough or image.shape[:-2] not in (shape[:1], shape[:-2]):
            raise BenchError(
                f"{recipe.mean_file}: this mean is {spell_shape(image.shape)}, which does not cover the "
                f"input, {spell_shape(shape)}. Give the net's own mean file, or a mean pixel."
            )
        halves = ((have - need) / 2 for have, need in zip(image.shape[-2:], self._sides, strict=True))
        top, left = (round(half) if recipe.crop_rounding == "nearest" else int(half) for half in halves)
        return image[..., top : top + self._sides[0], left : left + self._sides[1]]

    def _require_whole_numbers(self, name: str) -> None:
        """Normalised pixels would wrap round in an input of integers, or be cut to a few values."""
        factors, limits = self._recipe.scale / np.array(self._std), np.iinfo(self._dtype)
        shifts = np.reshape(self._mean, (len(factors), -1))
        ends = np.stack([-shifts, 255 - shifts]) * factors[:, None]
        low, high = ends.min(), ends.max()
        if low <= limits.min - 1 or high >= limits.max + 1 or high - low < _FEWEST_LEVELS:
            raise BenchError(
                f"{name}: its input is {np.dtype(self._dtype)}, which cannot hold pixels that are normalised "
                f"to between {low:.3g} and {high:.3g}. If the net normalises them itself, add "
                "--mean 0 --scale 1 --std 1."
            )

    def _per_channel(self, name: str, key: str, values: tuple[float, ...]) -> list[float]:
        if len(values) not in (1, self._channels):
            raise BenchError(
                f"{name}: the {key} has {len(values)} values, but the input has {self._channels} channels. "
                f"Give --{key} one value, or one for each channel."
            )
        return [*values * self._channels][: self._channels]
