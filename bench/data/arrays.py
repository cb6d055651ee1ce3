"""Reads .npy and .npz files a row at a time. A stack is one array that holds all the items."""

import math
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from bench.core.errors import BenchError, did_you_mean, spell_shape
from bench.core.graph import Array, Shape
from bench.core.net import Span, Values
from bench.core.notices import Warn
from bench.data.items import NO_LABEL, Item, Unreadable
from bench.data.sets import Batch, ItemSet, Tensors, WorkloadLike, digest_of
from bench.inputs.generating import with_fills

LABELS = ("labels", "label", "y", "targets", "target")
_MAX_ITEMS = 10**7


@dataclass(frozen=True)
class Stack:
    path: Path
    member: str | None  # the array's file name inside an .npz archive

    def shape_and_type(self) -> tuple[Shape, np.dtype[Any]]:
        with self._opened() as (_, shape, dtype):
            return shape, dtype

    def rows(self) -> Iterator[Array]:
        with self._opened() as (file, shape, dtype):
            for _ in range(shape[0]):
                content = file.read(math.prod(shape[1:]) * dtype.itemsize)
                yield np.frombuffer(content, dtype).reshape(shape[1:])

    @contextmanager
    def _opened(self) -> Iterator[tuple[IO[bytes], Shape, np.dtype[Any]]]:
        with _blamed(self.path), ExitStack() as held:
            file: IO[bytes] = held.enter_context(self.path.open("rb"))
            if self.member:
                file = held.enter_context(zipfile.ZipFile(file).open(self.member))
            is_first_version = npy.read_magic(file) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
            shape, is_fortran, dtype = read_header(file)
            if is_fortran:
                raise BenchError(f"{self.path}: it is in Fortran order. Save np.ascontiguousarray of it.")
            yield file, shape, dtype


@contextmanager
def _blamed(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError, OSError, zipfile.BadZipFile, zlib.error) as error:
        raise BenchError(f"{path}: not a whole NumPy file ({error}). Save it again.") from None


def read_stacks(paths: list[Path], needs_labels: bool = True) -> tuple[Stack, list[int]]:
    """Returns the stack of items and their labels, from one .npz file or a pair of .npy files."""
    stacks = [stack for path in paths for stack in stacks_in(path)]
    headers = {stack: stack.shape_and_type() for stack in stacks}
    shapes = {stack: shape for stack, (shape, dtype) in headers.items() if shape and dtype.kind in "iuf"}
    labels = [stack for stack, shape in shapes.items() if math.prod(shape[1:]) == 1]
    items = [stack for stack in shapes if stack not in labels]
    counts = [shapes[stack][0] for stack in (*items, *labels)]
    has_items = len(items) == 1 and 0 < counts[0] <= _MAX_ITEMS
    if has_items and not labels and not needs_labels:
        return items[0], [NO_LABEL] * counts[0]
    if not has_items or counts[1:] != counts[:1]:
        found = ", ".join(
            f"{stack.member or stack.path.name} ({spell_shape(shape)} {dtype})"
            for stack, (shape, dtype) in list(headers.items())[:6]
        )
        if len(paths) > 2:
            raise BenchError(
                f"{paths[0].parent}: its {len(paths):,} arrays have no labels. Add a val.txt with a file and "
                "its class number on each line, or give --task agreement."
            )
        raise BenchError(
            f"{paths[0]}: found {found or 'no array'}. Give one array of N items and one of N class numbers "
            f"(at most {_MAX_ITEMS:,}), in one .npz, or as data.npy beside labels.npy."
        )
    numbers = [row.item() for row in labels[0].rows()]
    if not all(float(number).is_integer() for number in numbers):
        raise BenchError(
            f"{labels[0].path}: its labels are not whole numbers. Give each item's class number."
        )
    return items[0], list(map(int, numbers))


def stacks_in(path: Path) -> list[Stack]:
    if path.suffix.lower() == ".npy":
        return [Stack(path, None)]
    with _blamed(path), zipfile.ZipFile(path) as archive:
        return [Stack(path, member) for member in archive.namelist()]


def arrays_in(path: Path) -> dict[str, Stack]:
    """Returns the arrays of an .npz file by name, or nothing if the path is not such a file."""
    if path.suffix.lower() != ".npz" or not path.is_file():
        return {}
    return {(stack.member or "").removesuffix(".npy"): stack for stack in stacks_in(path)}


def shapes_in(path: Path) -> dict[str, Shape]:
    return {name: stack.shape_and_type()[0] for name, stack in arrays_in(path).items()}


class NamedArrays(ItemSet):
    """An .npz file that has an array for each of a network's inputs."""

    def __init__(
        self, path: Path, workload: WorkloadLike, classes: int | None = None, has_several_labels: bool = False
    ) -> None:
        """With `classes`, an array called `labels` gives each item's class, or a 0 or 1 for each class."""
        super().__init__(path, workload)
        stacks = {name.lower(): stack for name, stack in arrays_in(path).items()}
        given = {name: stacks.pop(name.lower()) for name in self._inputs if name.lower() in stacks}
        labels = next((stacks.pop(name) for name in LABELS if name in stacks and classes), None)
        batched = {name for name, spec in self._inputs.items() if spec.batch_axis is not None}
        self._stacks = {name: stack for name, stack in given.items() if name in batched}
        self._check_names(given, list(stacks))
        # An input without a batch axis has one value for all the items.
        self._shared = {name: self._whole(name) for name in given.keys() - self._stacks.keys()}
        counts = {self._count(name, stack) for name, stack in self._stacks.items()}
        if labels:
            counts.add(next(iter(labels.shape_and_type()[0]), 0))
        if len(counts) != 1 or not 0 < min(counts) <= _MAX_ITEMS:
            raise BenchError(
                f"{path}: its arrays have {' and '.join(map(str, sorted(counts)))} rows. "
                f"Give each one row for every item, and 1 to {_MAX_ITEMS:,} items."
            )
        if has_several_labels:
            flagged = self._flags(labels, classes)
            self.items = [Item(f"row {row}", labels=own) for row, own in enumerate(flagged)]
        else:
            numbers = self._labels(labels, classes) if labels and classes else [NO_LABEL] * min(counts)
            self.items = [Item(f"row {row}", label) for row, label in enumerate(numbers)]

    def read(self, skipped: dict[int, str], places: Collection[int]) -> Iterator[tuple[int, Tensors]]:
        for place, rows in enumerate(self._rows()):
            if place in places:
                try:
                    yield place, dict(zip(self._stacks, map(self._checked, self._stacks, rows), strict=True))
                except Unreadable as problem:
                    skipped[place] = str(problem)

    def feed(self, batch: Batch) -> Tensors:
        return super().feed(batch) | self._shared

    def constants(self) -> Tensors:
        return super().constants() | self._shared

    @cached_property
    def contents(self) -> list[str]:
        return [
            f"{digest_of(*rows, *self._shared.values())} {item.labels or item.label}"
            for rows, item in zip(self._rows(), self.items, strict=True)
        ]

    def _rows(self) -> Iterator[tuple[Array, ...]]:
        return zip(*(stack.rows() for stack in self._stacks.values()), strict=True)

    def _check_names(self, given: Collection[str], others: list[str]) -> None:
        # Seeded values in one input would spoil the score and the calibration of the whole.
        missing = [name for name in self._inputs if name not in given and name not in self.workload.given]
        if missing or not self._stacks:
            name = missing[0] if missing else next(iter(self._inputs))
            raise BenchError(
                f'{self.path}: it has no array for the input "{name}".'
                f"{did_you_mean(name, others) if missing else ''} Name its arrays {', '.join(self._inputs)}, "
                "or give --input for one that is the same for every item."
            )
        for name in others:
            self.warnings.append(Warn.UNUSED_ARRAY(path=self.path, name=name))

    def _count(self, name: str, stack: Stack) -> int:
        (shape, dtype), wanted = stack.shape_and_type(), self._inputs[name].batch_first().shape[1:]
        if dtype.kind not in "fiub" or not shape or shape[1:] != wanted:
            raise BenchError(
                f'{self.path}: each item of "{name}" is {spell_shape(shape[1:])} of {dtype}, but the net '
                f"takes {spell_shape(wanted)} of {self._inputs[name].dtype}. Put the items on the first "
                "axis, or give --dim or --input-shape."
            )
        return shape[0]

    def _checked(self, name: str, row: Array) -> Array:
        """Returns the row in its input's type, unless the input cannot take its values."""
        dtype, fill = self._inputs[name].dtype, self._inputs[name].fill
        if row.dtype.kind == "f" and np.isnan(row).any():
            raise Unreadable(f'"{name}" has NaN')
        if np.dtype(dtype).kind != "f" and not np.array_equal(row, np.nan_to_num(row).astype(dtype)):
            raise Unreadable(f'"{name}" has values that are not {dtype}')
        if isinstance(fill, Span) and fill.is_whole and row.max() > fill.high:
            raise Unreadable(f'"{name}" has {row.max()}, and takes {fill}')
        return np.asarray(row, dtype)

    def _whole(self, name: str) -> Array:
        with np.load(self.path) as arrays:
            values = next(np.asarray(arrays[key]) for key in arrays if key.lower() == name.lower())
        spec = with_fills(self._inputs, {name: Values(values, self.path)})[name]
        return np.asarray(np.broadcast_to(values, spec.shape), spec.dtype, order="C")

    def _labels(self, stack: Stack, classes: int) -> list[int]:
        numbers = [row.item() if row.size == 1 else None for row in stack.rows()]
        for row, number in enumerate(numbers):
            if number not in range(classes):
                raise BenchError(
                    f"{self.path}: the label of row {row} is not a class. Give 0 to {classes - 1}."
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
