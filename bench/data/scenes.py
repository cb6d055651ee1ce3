"""Feeds whole pictures to a detector or a segmenter, and remembers where each lies in the input."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from PIL import Image

from bench.core.errors import BenchError
from bench.data.decoding import decoded, files_digest
from bench.data.items import Item
from bench.data.pictures import Place, Size, Unreadable, open_picture
from bench.data.processing import copy_of, library_of, preparer_for, settled
from bench.data.recipe import OWN_STEPS, Preprocessing, sides_of
from bench.data.sets import ItemSet, Net, Tensors
from bench.frontends.processor_sizes import sized_processor
from bench.frontends.processor_steps import SEGMENTERS, family_of
from bench.frontends.processors import Processor, Sides


class Scenes(ItemSet):
    """Pictures whose edges count too. Only a segmenter's own processor may crop them."""

    def __init__(self, path: Path, workload: Net, folder: Path, items: Sequence[Item]) -> None:
        super().__init__(path, workload)
        self.items, self._folder = list(items), folder
        pictures = {name: sides for name, spec in self._inputs.items() if (sides := sides_of(spec))}
        if not pictures:
            raise BenchError(f"{workload.name}: it takes no pictures. Choose another --task.")
        self.input_name, self.sides = next(iter(pictures.items()))
        spec = self._inputs[self.input_name].batch_first()
        self.masks = [name for name, other in self._inputs.items() if other.shape[1:] == self.sides]
        self.recipe = _for_scenes(self.stated_recipe(spec), self.sides)
        self._preparer = preparer_for(workload.name, spec, self.recipe, workload.mean_image)
        processor = self.recipe.named_processor
        # A net that takes no mask finds less in a padded picture than in a stretched one.
        self.is_stretched = bool(processor and self._preparer.has_own_sizes and not self.masks)
        if processor and self.is_stretched:
            squashing = sized_processor(processor, None, self.sides)
            self.recipe = settled(Preprocessing(processor=squashing.table), self.sides)
            self._preparer = preparer_for(workload.name, spec, self.recipe, None)
        self._placed: dict[int, Place] = {}
        self.sizes: dict[int, Size] = {}  # of the pictures that have been read
        self._digests: dict[int, str] = {}

    @property
    def applied_recipe(self) -> Preprocessing:
        return self.recipe

    @property
    def is_cropped(self) -> bool:
        processor = self.recipe.named_processor
        return bool(
            processor and processor.settings.get("do_center_crop") and not _is_whole(self.recipe, self.sides)
        )

    def require_a_readable_item(self) -> None:
        skipped: dict[int, str] = {}
        if next(self.read(skipped, self.places), None) is None:
            raise BenchError(
                f"{self.path}: none of its {len(self.items):,} pictures can be used. The first is "
                f"{self.items[0].name}: {skipped[0]}. Check the names, and the folder that they start from."
            )

    def read(self, skipped: dict[int, str], places: Collection[int]) -> Iterator[tuple[int, Tensors]]:
        return decoded(places, (partial(self._tensors, place) for place in places), skipped)

    def place_of(self, place: int) -> Place:
        """Returns the part of the input that is not padding, for a picture that has been read."""
        return self._placed[place]

    def picture_of(self, place: int) -> Image.Image:
        return open_picture(self._folder / self.items[place].name)

    def truth_of(self, place: int) -> str:
        """Returns a fingerprint of an item's annotations."""
        return ""

    def check(self, place: int, size: Size) -> None:
        """Raises Unreadable if an item's annotations do not fit its picture."""

    def content_of(self, place: int) -> str:
        if place not in self._digests:
            self._digests[place] = (
                f"{files_digest(self._folder / self.items[place].name)} {self.truth_of(place)}"
            )
        return self._digests[place]

    @cached_property
    def contents(self) -> list[str]:
        return list(map(self.content_of, range(len(self.items))))

    def _tensors(self, place: int) -> Tensors:
        if problem := self.items[place].problem:
            raise Unreadable(problem)
        picture = self.picture_of(place)
        self.check(place, picture.size)
        self.sizes[place] = picture.size
        pixels, found = self._preparer.placed(picture)
        self._placed[place] = found
        mask = np.zeros(self.sides, bool)
        mask[found.top : found.top + found.height, found.left : found.left + found.width] = True
        tensors = {self.input_name: pixels} | dict.fromkeys(self.masks, mask)
        return {name: tensor.astype(self._inputs[name].dtype, copy=False) for name, tensor in tensors.items()}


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
