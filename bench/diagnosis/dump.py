"""Saves the device's and the reference's tensors, and the smallest failing network, for a bug report."""

import io
import json
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from numpy.lib import format as npy

from bench.core.external import save_graph
from bench.core.files import remember, require_no_input, require_ours, write_atomically
from bench.core.graph import Array, Graph
from bench.diagnosis.search import FaultSearch
from bench.results.diagnosis import Diagnosis

_MINIMAL = ("minimal.onnx", "minimal-as-built.onnx", "minimal-inputs.npz", "minimal-expected.npz")
_TENSORS = ("inputs.npz", "reference.npz", "device.npz")
_DIAGNOSIS = "diagnosis.json"
_NAMES = (*_TENSORS, _DIAGNOSIS, *_MINIMAL, "minimal.onnx.data", "minimal-as-built.onnx.data")


def require_room(folder: Path, inputs: Sequence[Path | None]) -> None:
    for path in (folder / name for name in _NAMES):
        require_no_input(path, inputs, "--dump")
        require_ours(path, "Move it, or give --dump an empty folder.")


def write_dump(folder: Path, diagnosis: Diagnosis, search: FaultSearch, minimal: Graph | None) -> None:
    require_room(folder, ())  # again, since a diagnosis takes minutes
    for name in _NAMES:  # files from an earlier dump would be mistaken for part of this dump
        (folder / name).unlink(missing_ok=True)
    try:
        for name, arrays in zip(_TENSORS, (search.inputs, search.expected, search.seen), strict=True):
            _save(folder / name, arrays)
        write_atomically(folder / _DIAGNOSIS, [json.dumps(diagnosis.to_dict(), indent=1).encode()])
        if minimal:
            net, as_built, inputs, expected = (folder / name for name in _MINIMAL)
            save_graph(minimal, net)
            save_graph(search.runner.prepared(minimal), as_built)
            source, known = minimal.skeleton.graph, search.known
            for path, ports in ((inputs, source.input), (expected, source.output)):
                _save(path, {port.name: known[port.name] for port in ports if port.name in known})
    finally:
        for name in _NAMES:
            remember(folder / name)


def _save(path: Path, arrays: Mapping[str, Array]) -> None:
    """Writes an .npz file. np.savez takes names as keywords, so it cannot save a blob called "file"."""
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, values in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, values)
    write_atomically(path, [content.getbuffer()])
