"""Feeds whole pictures to a detector or a segmenter, and reads a segmenter's masks."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
from PIL import Image

from bench.agent.steps.normalizing import add_pixel_mask
from bench.agent.steps.resizing import Note
from bench.core.errors import BenchError, spell_shape
from bench.core.graph import Array
from bench.core.net import Input
from bench.core.sizes import HEIGHT, WIDTH
from bench.data.items import Item, Unreadable, children, files_digest, read_file, read_loose
from bench.data.pictures import Region, Size, open_picture
from bench.data.processing import copy_of, library_of, preparer_for, settled
from bench.data.recipe import OWN_STEPS, Preprocessing, has_channels_last, sides_of
from bench.data.sets import Batch, ItemSet, Padded, Tensors, WorkloadLike, decoded
from bench.data.steps import StepPlan, on_batch, with_other_inputs
from bench.frontends.processor_steps import SEGMENTERS, family_of, sized_processor
from bench.frontends.processors import Processor, Sides

IGNORED = 255
_PICTURES = ("images", "image", "pictures", "imgs", "img", "jpegimages")
_MASKS = ("masks", "mask", "labels", "annotations", "segmentationclass", "gt")
_ENDINGS = ("_mask", "_label", "_seg", "_gt")


class WholePictures(ItemSet):
    """Pictures whose edges count too. Only a segmenter's own processor may crop them."""

    is_upright = False  # whether a picture is turned as its EXIF data says

    def __init__(self, path: Path, workload: WorkloadLike, folder: Path, items: Sequence[Item]) -> None:
        super().__init__(path, workload)
        self.items, self._folder = list(items), folder
        for name, spec in self._inputs.items():
            if sides := sides_of(spec):
                self.input_name, self.sides = name, sides
                break
        else:
            raise BenchError(f"{workload.name}: it takes no pictures. Choose another --task.")
        spec = spec.batch_first()
        self.masks = [name for name, other in self._inputs.items() if other.shape[1:] == self.sides]
        recipe = _for_scenes(self.stated_recipe(spec), self.sides)
        self._preparer = preparer_for(workload.name, spec, recipe, workload.mean_image)
        processor = recipe.named_processor
        # With neither a processor nor a mask, nothing says that the net works at any size, as YOLO does not.
        varies = self._preparer.has_own_sizes and bool(processor or self.masks)
        self.has_own_sizes = varies and bool(workload.ranges)
        # A net that takes no mask finds less in a padded picture than in a stretched one.
        self.is_stretched = varies and not (self.masks or self.has_own_sizes)
        if processor and self.is_stretched:
            squashing = sized_processor(processor, None, self.sides)
            recipe = settled(Preprocessing(processor=squashing.table), self.sides)
            self._preparer = preparer_for(workload.name, spec, recipe, None)
            processor = recipe.named_processor
        crops = bool(processor and processor.settings.get("do_center_crop"))
        self.is_cropped = crops and not _is_whole(recipe, self.sides)
        self.applied_recipe: Preprocessing = recipe
        # For each picture that has been read: its own size, and the part of the input that is not padding.
        self.sizes: dict[int, Size] = {}
        self.regions: dict[int, Region] = {}
        self._digest_of = cache(files_digest)

    def read(self, skipped: dict[int, str], places: Collection[int]) -> Iterator[tuple[int, Tensors]]:
        return decoded(places, (partial(self._tensors, place) for place in places), skipped)

    def steps(self) -> StepPlan:
        ranges = self.workload.ranges if self.has_own_sizes else {}
        named = zip((HEIGHT, WIDTH), self.sides, strict=True)
        height, width = (ranges[name].least if name in ranges else side for name, side in named)
        suffixes = {Path(item.name).suffix for item in self.items}
        plan = self._preparer.steps(self.input_name, suffixes, self.is_upright, (height, width))
        stage = plan.before[-1].stage
        masks = [
            on_batch(stage, add_pixel_mask, name=name, dtype=self._inputs[name].dtype) for name in self.masks
        ]
        fed = self.input_name, *self.masks
        return with_other_inputs(plan | StepPlan(before=masks), self._inputs, fed, self.constants)

    def encoded(self, skipped: dict[int, str], places: Collection[int]) -> Iterator[tuple[int, bytes]]:
        return decoded(places, (partial(self._bytes_of, self.items[place]) for place in places), skipped)

    def _bytes_of(self, item: Item) -> bytes:
        if item.problem:
            raise Unreadable(item.problem)
        return read_file(self._folder / item.name)

    def note_of(self, place: int, sides: Sides) -> Note:
        """Returns what the steps before an engine would note about a picture that has been read."""
        return {"size": self.sizes[place], "region": self.regions[place], "input": sides[::-1]}

    def picture_of(self, place: int) -> Image.Image:
        """A subclass raises Unreadable if the item's annotations do not fit the picture."""
        return open_picture(self._folder / self.items[place].name, self.is_upright)

    def truth_of(self, place: int) -> str:
        """Returns a fingerprint of an item's annotations."""
        return ""

    def content_of(self, place: int) -> str:
        return f"{self._digest_of(self._folder / self.items[place].name)} {self.truth_of(place)}"

    def is_padded(self, place: int) -> bool:
        if self.has_own_sizes:
            return place in self.still_padded
        return (self.regions[place].height, self.regions[place].width) != self.sides

    def _tensors(self, place: int) -> Tensors:
        if problem := self.items[place].problem:
            raise Unreadable(problem)
        picture = self.picture_of(place)
        self.sizes[place] = picture.size
        pixels, found = self._preparer.placed(picture)
        self.regions[place] = found
        mask = np.zeros(self.sides, bool)
        mask[found.top : found.top + found.height, found.left : found.left + found.width] = True
        tensors = {self.input_name: pixels} | dict.fromkeys(self.masks, mask)
        tensors = {name: one.astype(self._inputs[name].dtype, copy=False) for name, one in tensors.items()}
        if not self.has_own_sizes:
            return tensors
        own, is_last = (
            (found.height, found.width),
            has_channels_last(self._inputs[self.input_name].batch_first()),
        )
        shape = (*own, pixels.shape[2]) if is_last else (len(pixels), *own)
        return Padded(tensors, {self.input_name: shape} | dict.fromkeys(self.masks, own))

    def sides_in(self, batch: Batch) -> Sides:
        """Returns the height and width at which the network saw a batch, with any padding."""
        shape = batch.run_at.get(self.input_name)
        sides = sides_of(Input((1, *shape))) if shape else None
        return sides or self.sides


def without_pictures(workload: WorkloadLike) -> WholePictures:
    """Returns an empty set, which knows how the network wants its pictures."""
    return WholePictures(Path(), workload, Path(), [])


def _for_scenes(recipe: Preprocessing, sides: Sides) -> Preprocessing:
    """Returns a classifier's preprocessing without its crop, and any other as it is."""
    processor = recipe.named_processor
    if processor and (_is_whole(recipe, sides) or _is_for_scenes(processor)):
        return recipe
    if processor and not recipe.has_steps:
        raise BenchError(
            f"bench cannot tell where {processor.title} puts a picture in the input, which boxes and masks "
            f"depend on. Instead, {OWN_STEPS}."
        )
    return recipe if _is_whole(recipe, sides) else replace(recipe.steps, resize="squash", size=sides, fill=())


def _is_whole(recipe: Preprocessing, sides: Sides) -> bool:
    is_padded = recipe.resize in ("fit", "letterbox")
    return recipe.has_steps and (is_padded or (recipe.resize, recipe.size) == ("squash", sides))


def _is_for_scenes(processor: Processor) -> bool:
    if library := library_of(processor):
        return library.detects or library.segments
    copy_of(processor)  # it says why, if there is none
    return family_of(processor) in SEGMENTERS


def find_folders(path: Path) -> tuple[Path, Path] | None:
    """Returns the folders of the pictures and of the masks."""
    found = {child.name.lower(): child for child in children(path) if child.is_dir()} if path.is_dir() else {}
    pictures = next((found[name] for name in _PICTURES if name in found), None)
    masks = next((found[name] for name in _MASKS if name in found), None)
    return (pictures, masks) if pictures and masks else None


class SegmentationSet(WholePictures):
    """A folder of pictures, and a folder of masks that have the same names."""

    def __init__(self, path: Path, workload: WorkloadLike, classes: int) -> None:
        if not (folders := find_folders(path)):
            raise BenchError(f"{path}: no masks were found. Give a folder that holds images/ and masks/.")
        self._classes, self._skips_zero = classes, workload.card.skips_label_zero
        masks = {_stem(item.name): folders[1] / item.name for item in read_loose(folders[1], False)}
        for stem, file in list(masks.items()):
            masks |= {stem.removesuffix(end): file for end in _ENDINGS if stem.endswith(end)}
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
        file = self._files[place]
        return self._digest_of(file) if file else ""

    def picture_of(self, place: int) -> Image.Image:
        picture = super().picture_of(place)
        if (size := self.mask_of(place).shape[::-1]) != picture.size:
            raise Unreadable(f"it is {spell_shape(picture.size)}, but its mask is {spell_shape(size)}")
        return picture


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
