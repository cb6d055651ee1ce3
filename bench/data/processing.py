"""Prepares pictures with a model's own library, and holds our copy of its steps to that library."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from bench.agent.steps import processors
from bench.agent.steps.resizing import MAX_RESIZED_PIXELS
from bench.core.errors import BenchError, spell_shape
from bench.core.graph import Array
from bench.core.net import Input
from bench.data.items import Unreadable
from bench.data.picture_steps import processor_setup
from bench.data.pictures import Preparer, Region, Size, StepPreparer
from bench.data.recipe import CHANNEL_COUNTS, OWN_STEPS, Preprocessing, changed
from bench.data.steps import StepPlan, on_batch, on_each
from bench.frontends.processor_steps import (
    NoCopy,
    completed,
    own_sides,
    sized_processor,
    sized_transform,
    steps_of,
)
from bench.frontends.processors import Processor, Sides

if TYPE_CHECKING:
    from bench.frontends.torch.processing import Running

_TRIAL_SIZES = ((331, 250), (217, 300))
_MAX_GREY_LEVELS = 0.3  # the mean difference that two libraries' rounding explains
_MALFORMED = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError)


def library_of(processor: Processor | None) -> "Running | None":
    """Returns the library's own object, or None if the library is not installed."""
    if not processor or not processor.is_installed:
        return None
    from bench.frontends.torch.processing import running

    if not (processor.name or "model_type" in processor.settings):
        with _copying(processor):
            processor = completed(processor)
    return running(processor)


def settled(recipe: Preprocessing, sides: Sides | None) -> Preprocessing:
    """Returns the preprocessing that a processor amounts to for an input of these sides.

    It has steps only if they give the processor's tensor. A processor that cannot serve is refused later, by
    `preparer_for`, since a run without pictures does not need it.
    """
    processor = recipe.named_processor
    if not processor or not sides:
        return recipe
    if recipe.has_steps and recipe.steps != copy_of(processor):  # a package has changed them
        return recipe.steps
    with suppress(BenchError):
        processor = _sized(processor, sides)
        steps = copy_of(processor)
        if not processor.is_installed or _is_faithful(steps, processor, sides):
            return replace(steps, processor=processor.table)
    return Preprocessing(processor=processor.table)


def copy_of(processor: Processor) -> Preprocessing:
    with _copying(processor):
        return changed(Preprocessing(), steps_of(processor))


def preparer_for(name: str, spec: Input, recipe: Preprocessing, mean_image: Array | None) -> Preparer:
    processor = recipe.named_processor
    if library := library_of(processor):
        return LibraryPreparer(name, spec, library, recipe if recipe.has_steps else None)
    if processor and not recipe.has_steps:
        recipe = copy_of(processor)
    return StepPreparer(name, spec, recipe, mean_image)


@contextmanager
def _copying(processor: Processor) -> Iterator[None]:
    try:
        yield
    except NoCopy as cause:
        remedy = "Correct that" if processor.is_installed else "Run pip install 'archbench[torch]'"
        raise BenchError(
            f"bench has no copy of {processor.title}: {cause}. {remedy}, or {OWN_STEPS}."
        ) from None
    except _MALFORMED as error:
        raise BenchError(
            f"A setting of {processor.title} has the wrong form ({error!r}). Correct it."
        ) from None


def _sized(processor: Processor, sides: Sides) -> Processor:
    if processor.library != "transformers":
        with _copying(processor):
            return sized_transform(processor, sides)
    if library := library_of(processor):
        processor, own = library.processor, _fixed_sides(library)
        is_padded = library.detects
    else:
        with _copying(processor):
            processor = completed(processor)
            own, is_padded = own_sides(processor), "longest_edge" in processor.settings["size"]
    return processor if is_padded and not own else sized_processor(processor, own, sides)


def _fixed_sides(library: "Running") -> Sides | None:
    """Returns the height and width that a processor gives, or None if each picture gets its own."""
    try:
        shapes = {library.prepare(picture)[0].shape for picture in _trial_pictures(library.processor)}
    except Exception as error:  # the libraries raise no narrower type
        cause = " ".join(str(error).split())[:200].rstrip(".")
        raise BenchError(
            f"With {library.processor.title}, a picture does not become one tensor of the input's size "
            f"({cause}). Keep the net's own size, or {OWN_STEPS}."
        ) from None
    (_, height, width), *others = shapes
    return None if others else (height, width)


def _is_faithful(steps: Preprocessing, processor: Processor, sides: Sides) -> bool:
    """Whether our steps give the tensors of the installed release of the library."""
    library, pictures = library_of(processor), _trial_pictures(processor)
    assert library
    spec = Input((1, len(pictures[0].getbands()), *sides))
    ours, theirs = StepPreparer("", spec, steps, None), LibraryPreparer("", spec, library)
    grey_level = abs(steps.scale) / min(steps.std)
    with suppress(Unreadable):
        gaps = (abs(ours.placed(picture)[0] - theirs.placed(picture)[0]).mean() for picture in pictures)
        return all(gap < _MAX_GREY_LEVELS * grey_level for gap in gaps)
    return False


def _trial_pictures(processor: Processor) -> list[Image.Image]:
    """Returns pictures with enough detail to show a shift of one pixel, or another filter."""
    mean = processor.settings.get("image_mean", processor.settings.get("mean"))
    is_grey = isinstance(mean, list) and len(mean) == 1 and processor.library != "timm"
    is_grey = is_grey or processor.settings.get("input_size", [3])[0] == 1
    blotches = Image.fromarray(np.random.default_rng(0).integers(256, size=(60, 60, 3), dtype=np.uint8))
    pictures = [blotches.resize(size, Image.Resampling.BICUBIC) for size in _TRIAL_SIZES]
    return [picture.convert("L") for picture in pictures] if is_grey else pictures


class LibraryPreparer(Preparer):
    """Has a library make each tensor. If it gives each picture its own size, zeros fill the rest."""

    def __init__(self, name: str, spec: Input, library: "Running", copy: Preprocessing | None = None) -> None:
        """`copy` has our steps if they give the library's tensors. A device then needs no such library."""
        self._copy = partial(StepPreparer, name, spec, copy, None) if copy else None
        # The clips of transformers have their frames before their channels.
        self._frame_axis = 0 if len(spec.shape) == 5 and spec.shape[1] not in CHANNEL_COUNTS else 1
        super().__init__(name, spec, self._frame_axis)
        if self._copy and np.dtype(spec.dtype).kind in "iu":
            self._copy()  # it refuses values that such an input cannot hold
        self._library = library
        own = _fixed_sides(library)
        self.has_own_sizes = own is None and library.detects
        if own != self._sides and not self.has_own_sizes:
            raise BenchError(
                f"{name}: its input is {spell_shape(self._sides)}, and {library.processor.title} cannot be "
                f"set to give that size. Choose another --dim, or {OWN_STEPS}."
            )

    def from_pictures(self, pictures: list[Image.Image]) -> Array:
        planes = [self.placed(picture)[0] for picture in pictures]
        return planes[0] if self._frames is None else np.stack(planes, self._frame_axis)

    def placed(self, picture: Image.Image) -> tuple[Array, Region]:
        rows, columns = self._sides
        planes, (height, width) = self._prepared(picture)
        if self.has_own_sizes:
            if planes.shape[1] > rows or planes.shape[2] > columns:
                most = {"max_height": rows, "max_width": columns}
                planes, (height, width) = self._prepared(picture, size=most)
            room = np.subtract(self._sides, planes.shape[1:]).clip(0)
            planes = np.pad(planes, ((0, 0), (0, room[0]), (0, room[1])))
        if planes.shape != (self._channels, rows, columns):
            raise Unreadable(f"{self._library.processor.title} makes it {spell_shape(planes.shape)}")
        return planes.transpose(1, 2, 0) if self._channels_last else planes, Region(0, 0, width, height)

    def own_size(self, size: Size) -> Size:
        _, height, width = self._prepared(Image.new("RGB", size))[0].shape
        return width, height

    def _preparing(self, name: str, least: Sides | None) -> StepPlan:
        if self._copy and self._frame_axis:
            return self._copy()._preparing(name, least)
        processor = self._library.processor
        if self.has_own_sizes:
            raise BenchError(
                f"{processor.title} gives each picture its own size by steps that bench has no copy of, so a "
                f"device cannot pad them. Instead, {OWN_STEPS}."
            )
        setup, modules = processor_setup(processor)
        axes = [0, 2, 3, 1] if self._channels_last else [0, 1, 2, 3]
        if self._frames:
            axes = [0, 2, 1, 3, 4] if self._frame_axis else [0, 1, 2, 3, 4]
        shape = self._channels, *self._sides
        steps = [
            on_each("prepare", processors.apply_processor, processor=setup, shape=shape).needing(*modules),
            *self._joining("prepare"),
            on_batch("prepare", processors.stack_planes, name=name, dtype=self._dtype, axes=axes),
        ]
        return StepPlan(before=steps)

    def _prepared(self, picture: Image.Image, **settings: Any) -> tuple[Array, Sides]:
        if max(self._sides) ** 2 * max(picture.size) / min(picture.size) > MAX_RESIZED_PIXELS:
            raise Unreadable(f"it is {picture.height}×{picture.width}, which is too narrow to resize")
        try:
            return self._library.prepare(picture.convert("RGB" if self._channels == 3 else "L"), **settings)
        except Exception as error:  # the libraries raise no narrower type
            raise Unreadable(f"{self._library.processor.title} fails on it: {error}") from None
