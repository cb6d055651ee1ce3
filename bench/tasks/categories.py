"""Pairs a detector's classes with the categories of its data."""

from collections.abc import Sequence
from pathlib import Path

from bench.core.errors import BenchError
from bench.data.coco import Category, Coco, find_annotations
from bench.frontends.card import Card

# COCO numbers its 80 classes from 1 to 90, with gaps. YOLO numbers them from 0, without.
_COCO_IDS = [number for number in range(1, 91) if number not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]


class Categories:
    """A set's categories. The first may only group the others, as in Roboflow's files."""

    def __init__(self, coco: Coco, path: Path) -> None:
        self._path = path
        self._all = sorted(coco.categories, key=lambda category: category.id)
        first, file = self._all[0], find_annotations(path)
        used = {box.category_id for box in coco.annotations}
        is_spare = first.id == 0 and 0 not in used and file is not None and file.suffix.lower() == ".json"
        is_a_group = is_spare and _is_a_group(first, self._all[1:])
        self._real = self._all[1:] if is_a_group else self._all
        # A net with one class too few can only lack the first, if that has no boxes and the last has some.
        self._may_be_a_group = is_a_group or (is_spare and self._all[-1].id in used)

    @property
    def counts(self) -> set[int]:
        """The numbers of classes that a network may have, if it was trained on these categories."""
        return {len(self._all), len(self._all) - self._may_be_a_group}

    def ids_for(self, classes: int, labels: Sequence[Sequence[str]]) -> dict[int, int]:
        """Returns the category for each class that the data has. `classes` is 0 if the count is not known."""
        names = Card(labels=labels).classes
        named = {names[name]: one.id for one in self._real if (name := one.name.strip().lower()) in names}
        if len(named) == len(self._real) or any(number != own for number, own in named.items()):
            return named
        listed, ids = [one.id for one in self._all], [one.id for one in self._real]
        if classes in self.counts:
            return dict(enumerate(listed[-classes:]))
        is_coco = ids == _COCO_IDS or any((one.id, one.name.lower()) == (1, "person") for one in self._real)
        if not classes and not is_coco:
            return dict(enumerate(ids))
        if classes in (0, len(_COCO_IDS)) and set(ids) <= set(_COCO_IDS) and (is_coco or ids[-1] >= classes):
            return {number: own for number, own in enumerate(_COCO_IDS) if own in ids}
        if named or (ids[-1] < classes and (classes != len(_COCO_IDS) or ids[0] == 0)):
            return {own: own for own in ids if own < classes}
        raise BenchError(
            f"{self._path}: it lists {len(ids)} categories and the net has {classes} classes, so they "
            'cannot be paired. List all the net\'s classes under "categories", in their order.'
        )


def _is_a_group(category: Category, others: Sequence[Category]) -> bool:
    is_background = category.name.strip("_ ").lower() == "background"
    return is_background or any(other.supercategory == category.name for other in others)
