"""Saves the device's and the reference's tensors, and the smallest failing network, for a bug report."""

import io
import json
import zipfile
from collections.abc import Mapping
from pathlib import Path

from numpy.lib import format as npy

from bench.core.external import save_graph
from bench.core.files import write_atomically
from bench.core.graph import Array, Graph
from bench.diagnosis.search import Search
from bench.results.diagnosis import Diagnosis

_MINIMAL = ("minimal.onnx", "minimal-as-built.onnx", "minimal-inputs.npz", "minimal-expected.npz")


def write_dump(folder: Path, diagnosis: Diagnosis, search: Search, minimal: Graph | None) -> None:
    for name, arrays in (("inputs", search.inputs), ("reference", search.expected), ("device", search.seen)):
        _save(folder / f"{name}.npz", arrays)
    write_atomically(folder / "diagnosis.json", [json.dumps(diagnosis.to_dict(), indent=1).encode()])
    net, as_built, inputs, expected = paths = [folder / name for name in _MINIMAL]
    if minimal is None:
        for path in paths:  # files from an earlier dump would be mistaken for part of this dump
            path.unlink(missing_ok=True)
        return
    save_graph(minimal, net)
    save_graph(search.trial.prepared(minimal), as_built)
    for path, ports in ((inputs, minimal.skeleton.graph.input), (expected, minimal.skeleton.graph.output)):
        _save(path, {port.name: search.known[port.name] for port in ports if port.name in search.known})


def _save(path: Path, arrays: Mapping[str, Array]) -> None:
    """Writes an .npz file. np.savez takes names as keywords, so it cannot save a blob called "file"."""
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, values in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, values)
    write_atomically(path, [content.getbuffer()])
