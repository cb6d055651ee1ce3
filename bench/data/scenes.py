"""Feeds whole pictures to a detector or a segmenter, and remembers where each lies in the input."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from bench.core.errors import BenchError
from bench.data.decoding import decoded, files_digest
from bench.data.items import Item
from bench.data.pictures import Place, Preparer, Size, Unreadable, open_picture
from bench.data.recipe import Preprocessing, sides_of
from bench.data.sets import ItemSet, Net, Tensors


class Scenes(ItemSet):
    """Pictures that are never cropped, since what they show near the edge counts too."""

    def __init__(self, path: Path, workload: Net, folder: Path, items: Sequence[Item]) -> None:
        super().__init__(path, workload)
        self.items, self._folder = list(items), folder
        pictures = {name: sides for name, spec in self._inputs.items() if (sides := sides_of(spec))}
        if not pictures:
            raise BenchError(f"{workload.name}: it takes no pictures. Choose another --task.")
        self._name, self.sides = next(iter(pictures.items()))
        spec = self._inputs[self._name].batch_first()
        self._masks = [name for name, other in self._inputs.items() if other.shape[1:] == self.sides]
        recipe = self.stated_recipe(spec)
        if recipe.resize not in ("fit", "letterbox"):
            recipe = replace(recipe, resize="squash", size=self.sides)
        self.recipe, self._preparer = recipe, Preparer(workload.name, spec, recipe, workload.mean_image)
        self.sizes: dict[int, Size] = {}  # of the pictures that have been read
        self._digests: dict[int, str] = {}

    @property
    def applied_recipe(self) -> Preprocessing:
        return self.recipe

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
        return self._preparer.place_of(self.sizes[place])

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
        picture = open_picture(self._folder / self.items[place].name)
        self.check(place, picture.size)
        self.sizes[place] = picture.size
        tensors = {self._name: self._preparer.from_pictures([picture])}
        tensors |= {name: self._preparer.mask_for(picture.size) for name in self._masks}
        return {name: tensor.astype(self._inputs[name].dtype, copy=False) for name, tensor in tensors.items()}
