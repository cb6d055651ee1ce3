"""Saves an engine's or a reference's outputs as an .npz file, for metrics of the user's own."""

import shutil
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Self

import numpy as np
from numpy.lib import format as npy

from bench.core.files import replacing
from bench.core.graph import Array
from bench.core.net import Summary

ITEMS = "items"


class OutputFile:
    """Collects outputs on disk a batch at a time, so that memory does not limit the size of the set."""

    def __init__(self, path: Path, summary: Summary) -> None:
        """`summary` is of the batch size that gives the outputs."""
        self._path, self._summary = path, summary
        self._names: list[str] = []
        self._parts: dict[str, tuple[IO[bytes], Array]] = {}  # each output's rows so far, and its first row
        self._others: dict[str, Array] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        try:
            if kind is None and self._names:
                self._write()
        finally:
            for file, _ in self._parts.values():
                file.close()

    def add(self, names: Sequence[str], outputs: Mapping[str, Array], varying: Sequence[str] = ()) -> None:
        """`names` are the batch's items. An output in `varying`, or with no batch axis, is kept whole."""
        for name in (name for name in self._summary.outputs if name in outputs):
            values, batch = outputs[name], self._summary.batch
            if name in varying or batch not in values.shape:
                self._others[f"{name}/{len(self._names)}"] = values
                continue
            rows = np.moveaxis(values, values.shape.index(batch), 0)[: len(names)]
            if name not in self._parts:
                self._parts[name] = tempfile.TemporaryFile(dir=self._path.parent), rows[:1].copy()  # noqa: SIM115
            self._parts[name][0].write(rows.tobytes())
        self._names += names

    def _write(self) -> None:
        with replacing(self._path) as file, zipfile.ZipFile(file, "w") as archive:
            for name, (part, first) in self._parts.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    layout = {"fortran_order": False, "shape": (len(self._names), *first.shape[1:])}
                    npy.write_array_header_1_0(member, npy.header_data_from_array_1_0(first) | layout)
                    part.seek(0)
                    shutil.copyfileobj(part, member)
            key = ITEMS if ITEMS not in self._parts else f"{ITEMS}:names"
            for name, values in (self._others | {key: np.array(self._names)}).items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    npy.write_array(member, values)
