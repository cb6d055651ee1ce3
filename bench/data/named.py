"""Reads an .npz file that has an array for each of a network's inputs, a row at a time."""

from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from bench.core.drawing import with_fills
from bench.core.errors import BenchError, did_you_mean, spell_shape
from bench.core.fills import Span, Values
from bench.core.graph import Array, Shape
from bench.data.items import NO_LABEL, Item
from bench.data.sets import Batch, ItemSet, Net, Tensors, digest_of
from bench.data.stacks import Stack, stacks_in

LABELS = ("labels", "label", "y", "targets", "target")
_MAX_ITEMS = 10**7


def arrays_in(path: Path) -> dict[str, Stack]:
    """Returns the arrays of an .npz file by name, or nothing if the path is not such a file."""
    if path.suffix.lower() != ".npz" or not path.is_file():
        return {}
    return {(stack.member or "").removesuffix(".npy"): stack for stack in stacks_in(path)}


def shapes_in(path: Path) -> dict[str, Shape]:
    return {name: stack.shape_and_type()[0] for name, stack in arrays_in(path).items()}


class NamedArrays(ItemSet):
    def __init__(
        self, path: Path, workload: Net, classes: int | None = None, has_several_labels: bool = False
    ) -> None:
        """With `classes`, an array called `labels` gives each item's class, or a 0 or 1 for each class."""
        super().__init__(path, workload)
        stacks = {name.lower(): stack for name, stack in arrays_in(path).items()}
        given = {name: stacks.pop(name.lower()) for name in self._inputs if name.lower() in stacks}
        labels = next((stacks.pop(name) for name in LABELS if name in stacks and classes), None)
        self._stacks = {
            name: stack for name, stack in given.items() if self._inputs[name].batch_axis is not None
        }
        self._check_names(given, list(stacks))
        # An input without a batch axis has one value for all the items.
        self._shared = {name: self._whole(name) for name in given.keys() - self._stacks.keys()}
        counts = {self._count(name, stack) for name, stack in self._stacks.items()}
        counts |= {(*labels.shape_and_type()[0], 0)[0]} if labels else set()
        if len(counts) != 1 or not 0 < min(counts) <= _MAX_ITEMS:
            raise BenchError(
                f"{path}: its arrays have {' and '.join(map(str, sorted(counts)))} rows. "
                f"Give each one row for every item, and 1 to {_MAX_ITEMS:,} items."
            )
        if has_several_labels:
            self.items = [
                Item(f"row {row}", labels=own) for row, own in enumerate(self._flags(labels, classes))
            ]
            return
        numbers = self._labels(labels, classes) if labels and classes else [NO_LABEL] * min(counts)
        self.items = [Item(f"row {row}", label) for row, label in enumerate(numbers)]

    def read(self, skipped: dict[int, str], places: Collection[int]) -> Iterator[tuple[int, Tensors]]:
        for place, rows in enumerate(zip(*(stack.rows() for stack in self._stacks.values()), strict=True)):
            if place in places:
                item = dict(zip(self._stacks, rows, strict=True))
                if problem := next(filter(None, map(self._problem, item, item.values())), None):
                    skipped[place] = problem
                else:
                    yield (
                        place,
                        {name: np.asarray(row, self._inputs[name].dtype) for name, row in item.items()},
                    )

    def feed(self, batch: Batch) -> Tensors:
        return super().feed(batch) | self._shared

    @cached_property
    def contents(self) -> list[str]:
        rows = zip(*(stack.rows() for stack in self._stacks.values()), strict=True)
        return [
            f"{digest_of(*row, *self._shared.values())} {item.labels or item.label}"
            for row, item in zip(rows, self.items, strict=True)
        ]

    def _check_names(self, given: Collection[str], others: list[str]) -> None:
        # Seeded values in one input would spoil the score and the calibration of the whole.
        missing = [name for name in self._inputs if name not in given and name not in self.workload.given]
        if missing or not self._stacks:
            raise BenchError(
                f'{self.path}: it has no array for the input "{(*missing, *self._inputs)[0]}".'
                f"{did_you_mean((*missing, '')[0], others)} Name its arrays {', '.join(self._inputs)}, "
                "or give --input for one that is the same for every item."
            )
        self.warnings += (
            f'{self.path}: "{name}" is not an input of the net, and was not used.' for name in others
        )

    def _count(self, name: str, stack: Stack) -> int:
        (shape, dtype), wanted = stack.shape_and_type(), self._inputs[name].batch_first().shape[1:]
        if dtype.kind not in "fiub" or not shape or shape[1:] != wanted:
            raise BenchError(
                f'{self.path}: each item of "{name}" is {spell_shape(shape[1:])} of {dtype}, but the net '
                f"takes {spell_shape(wanted)} of {self._inputs[name].dtype}. Put the items on the first "
                "axis, or give --dim or --input-shape."
            )
        return shape[0]

    def _problem(self, name: str, row: Array) -> str | None:
        spec = self._inputs[name]
        if row.dtype.kind == "f" and np.isnan(row).any():
            return f'"{name}" has NaN'
        if np.dtype(spec.dtype).kind != "f" and not np.array_equal(
            row, np.nan_to_num(row).astype(spec.dtype)
        ):
            return f'"{name}" has values that are not {spec.dtype}'
        if isinstance(spec.fill, Span) and spec.fill.is_whole and row.max() > spec.fill.high:
            return f'"{name}" has {row.max()}, and takes {spec.fill}'
        return None

    def _whole(self, name: str) -> Array:
        with np.load(self.path) as arrays:
            values = next(np.asarray(arrays[key]) for key in arrays if key.lower() == name.lower())
        spec = with_fills(self._inputs, {name: Values(values, self.path)})[name]
        return np.asarray(np.broadcast_to(values, spec.shape), spec.dtype, order="C")

    def _labels(self, stack: Stack, classes: int) -> list[int]:
        numbers = [row.item() if row.size == 1 else None for row in stack.rows()]
        if wrong := [row for row, number in enumerate(numbers) if number not in range(classes)]:
            raise BenchError(
                f"{self.path}: the label of row {wrong[0]} is not a class. Give 0 to {classes - 1}."
            )
        return [int(number or 0) for number in numbers]

    def _flags(self, stack: Stack | None, classes: int | None) -> list[tuple[int, ...]]:
        rows = list(stack.rows()) if stack else []
        if not rows or rows[0].shape != (classes,) or not np.isin(rows, (0, 1)).all():
            raise BenchError(
                f'{self.path}: give it an array "labels", with a 0 or 1 for each item and each of '
                f"the {classes} classes."
            )
        return [tuple(np.flatnonzero(row).tolist()) for row in rows]
