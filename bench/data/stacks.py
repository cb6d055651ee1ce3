"""Reads a stack, which is one array in an .npy or .npz file that holds all the items, a row at a time."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from bench.core.errors import BenchError, spell_shape
from bench.core.graph import Array, Shape
from bench.data.items import NO_LABEL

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
                yield np.frombuffer(file.read(math.prod(shape[1:]) * dtype.itemsize), dtype).reshape(
                    shape[1:]
                )

    @contextmanager
    def _opened(self) -> Iterator[tuple[IO[bytes], Shape, np.dtype[Any]]]:
        with _blamed(self.path), ExitStack() as held:
            file = held.enter_context(
                held.enter_context(zipfile.ZipFile(self.path)).open(self.member)
                if self.member
                else self.path.open("rb")
            )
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
    if not needs_labels and not labels and len(items) == 1 and 0 < shapes[items[0]][0] <= _MAX_ITEMS:
        return items[0], [NO_LABEL] * shapes[items[0]][0]
    if (
        len(items) != 1
        or len(labels) != 1
        or not 0 < shapes[items[0]][0] == shapes[labels[0]][0] <= _MAX_ITEMS
    ):
        found = ", ".join(
            f"{stack.member or stack.path.name} ({spell_shape(shape)} {dtype})"
            for stack, (shape, dtype) in list(headers.items())[:6]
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
