"""A set of items as a net's named inputs, streamed in batches."""

import hashlib
import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Protocol

import numpy as np

from bench.core.errors import BenchError, spell_shape
from bench.core.files import StrPath
from bench.core.graph import Array
from bench.core.net import Summary
from bench.data.items import NO_LABEL, Item
from bench.data.recipe import Preprocessing

Tensors = dict[str, Array]  # by the input's name


class Net(Protocol):
    """As much of a workload as a set needs to know."""

    @property
    def name(self) -> str: ...

    @property
    def recipe(self) -> Preprocessing | None: ...

    @property
    def mean_image(self) -> Array | None: ...

    def summary(self, batch: int | None = None) -> Summary: ...

    def inputs(self, batch: int) -> Tensors: ...


@dataclass(frozen=True)
class Batch:
    places: list[int]  # of its items in the set. There may be fewer items than rows
    tensors: Tensors

    @property
    def tensor(self) -> Array:
        return next(iter(self.tensors.values()))


class ItemSet:
    """A subclass sets `items`, and provides `read` and `contents`."""

    items: list[Item]

    def __init__(self, path: StrPath, workload: Net) -> None:
        self.path, self.workload = Path(path), workload
        self._inputs = workload.summary().inputs
        self.warnings: list[str] = []

    def read(self, skipped: dict[int, str], places: Collection[int]) -> Iterator[tuple[int, Tensors]]:
        """Gives each item with no batch axis, and notes in `skipped` why any other cannot be read."""
        raise NotImplementedError

    @cached_property
    def contents(self) -> list[str]:
        """For each item, a text that changes with its bytes and its label."""
        raise NotImplementedError

    @property
    def applied_recipe(self) -> Preprocessing | None:
        """The preprocessing that its items go through, if they are pictures."""
        return None

    @cached_property
    def sha256(self) -> str:
        """Of the items' bytes and labels, in order. What the files are called makes no difference."""
        return hashlib.sha256(json.dumps(self.contents).encode()).hexdigest()

    def sha256_of(self, places: Iterable[int]) -> str:
        """The same for some of the items, in any order."""
        return hashlib.sha256(json.dumps(sorted(self.contents[p] for p in places)).encode()).hexdigest()

    def batches(
        self, size: int, skipped: dict[int, str], start: int = 0, without: Collection[str] = ()
    ) -> Iterator[Batch]:
        """`without` has the digests of items to leave out."""
        readable = self.read(skipped, range(start, len(self.items)))
        if without:
            readable = (found for found in readable if digest_of(*found[1].values()) not in without)
        return in_batches(readable, size)

    def feed(self, batch: Batch) -> Tensors:
        """An input that the set does not hold gets the values that the check uses."""
        own = {
            name: np.ascontiguousarray(np.moveaxis(tensor, 0, self._inputs[name].batch_axis or 0))
            for name, tensor in batch.tensors.items()
        }
        return own if len(own) == len(self._inputs) else self.workload.inputs(len(batch.tensor)) | own


class ArraySet(ItemSet):
    """Items in memory. Each input has an array with one row for each item, and so may the targets."""

    def __init__(
        self, path: StrPath, workload: Net, inputs: Mapping[str, Array], targets: Array | None = None
    ) -> None:
        super().__init__(path, workload)
        self.targets = targets
        self._arrays = {name: self._fitted(name, values) for name, values in inputs.items()}
        counts = {len(values) for values in (*self._arrays.values(), targets) if values is not None}
        if len(counts) != 1 or 0 in counts:
            raise BenchError(
                f"{path}: its arrays have {' and '.join(map(str, sorted(counts)))} rows. "
                "Give each one row for every item, and at least one item."
            )
        self.items = [Item(f"row {row}", NO_LABEL) for row in range(counts.pop())]

    def read(self, skipped: dict[int, str], places: Collection[int]) -> Iterator[tuple[int, Tensors]]:
        return ((place, {name: rows[place] for name, rows in self._arrays.items()}) for place in places)

    @cached_property
    def contents(self) -> list[str]:
        columns = [*self._arrays.values(), *([] if self.targets is None else [self.targets])]
        return [digest_of(*row) for row in zip(*columns, strict=True)]

    def _fitted(self, name: str, values: Array) -> Array:
        if name not in self._inputs:
            raise BenchError(
                f'{self.path}: the net has no input "{name}". Name one of {", ".join(self._inputs)}.'
            )
        spec = self._inputs[name].batch_first()
        if values.shape[1:] != spec.shape[1:]:
            raise BenchError(
                f'{self.path}: each item of "{name}" is {spell_shape(values.shape[1:])}, but the net takes '
                f"{spell_shape(spec.shape[1:])}. Check the data, or give --input-shape."
            )
        return np.asarray(values, spec.dtype)


def in_batches(items: Iterator[tuple[int, Tensors]], size: int) -> Iterator[Batch]:
    """The last batch is filled up with copies of its last item."""
    while taken := list(islice(items, size)):
        rows = [item for _, item in taken + taken[-1:] * (size - len(taken))]
        yield Batch(
            [place for place, _ in taken], {name: np.stack([row[name] for row in rows]) for name in rows[0]}
        )


def digest_of(*tensors: Array) -> str:
    """Tells one item from another, whatever its file is called."""
    return hashlib.sha256(b"".join(tensor.tobytes() for tensor in tensors)).hexdigest()[:16]
