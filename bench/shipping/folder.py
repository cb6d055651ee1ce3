"""Writes the folder of `bench engine` with its manifest, replacing only what an earlier one wrote."""

import hashlib
import json
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO

from bench.core.errors import BenchError
from bench.core.files import (
    MIB,
    file_sha256,
    read_json,
    remember,
    remembered,
    replacing,
    require_no_input,
    require_ours,
)
from bench.core.options import PIXELS, TOP_K
from bench.core.sizes import Range
from bench.data.recipe import CHANNEL_COUNTS
from bench.precision.edges import TOP_CLASSES, TOP_SCORES
from bench.results.schema import DataScores, Result
from bench.results.store import load_results
from bench.shipping.decoders import generation_of
from bench.shipping.preprocessing import preprocessing_of
from bench.tasks.classification import TOP
from bench.workloads.engines import MANIFEST

FORMAT = 2
_OF_THE_MACHINE = ("gpu", "compute_capability", "cuda_driver", "l4t", "board", "architecture", "system")
_OF_THE_RUNTIME = ("provider", "chip", "cuda", "cudnn")
RESULT = "result.json"
SAFE_NAME = re.compile(r"\w[\w-]*(\.\w+){0,2}", re.ASCII)  # a result or a manifest may come from anyone


def manifest_of(
    result: Result,
    files: Mapping[str, str],
    objections: Sequence[str] = (),
    scores: Sequence[DataScores] = (),
    ports: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """`files` has the hash of each file that was written, the engine first."""
    net, device, backend = result.workload, result.device, result.backend
    name, sha256 = next(iter(files.items()))
    needs: dict[str, Any] = {"runtime": backend.name, "version": backend.version, "hardware": device.hardware}
    needs |= {key: device.details[key] for key in _OF_THE_MACHINE if device.details.get(key)}
    needs |= {key: backend.details[key] for key in _OF_THE_RUNTIME if backend.details.get(key)}
    if result.engine.load_options:
        needs["load_options"] = result.engine.load_options
    if result.is_quantized and result.engine.file_type == "onnx":
        needs["without_vnni"] = {"session.x64quantprecision": "1"}
    return {
        "format": FORMAT,
        "engine": name,
        "sha256": sha256,
        "files": dict(files),
        "workload": net.title,
        "weights": net.weights,
        "precision": result.precision,
        "batch": result.batch,
        "threads": result.thread_count,
        "options": result.options or {},
        "inputs": _engine_inputs(result),
        **({"input_ports": dict(ports)} if ports else {}),
        **({"ranges": _named(result.engine.ranges)} if result.engine.ranges else {}),
        **({"input_scales": result.engine.input_scales} if result.engine.input_scales else {}),
        "outputs": _engine_outputs(result),
        **({"generation": generation_of(result)} if net.generates else {}),
        "preprocessing": preprocessing_of(result),
        "needs": needs,
        "verdict": result.accuracy.verdict,
        "median_ms": result.timing.median_ms,
        "command": result.command,
        "objections": list(objections),
        "scores": [
            {
                "data": data.name,
                "items": data.items,
                "metrics": {name: asdict(metric) for name, metric in data.by_name.items()},
            }
            for data in scores
        ],
    }


def _engine_inputs(result: Result) -> dict[str, list[int]]:
    """A result has the network's shapes. An engine that takes a picture's bytes has the channels last."""
    shapes = dict(result.workload.inputs)
    for name, shape in shapes.items() if PIXELS in result.steps_in_engine else ():
        if len(shape) == 4 and shape[1] in CHANNEL_COUNTS:
            shapes[name] = [shape[0], *shape[2:], shape[1]]
    return shapes


def _engine_outputs(result: Result) -> dict[str, list[int]]:
    shapes = result.workload.outputs
    if TOP_K not in result.steps_in_engine:
        return shapes
    classes = max(math.prod(shape[1:]) for shape in shapes.values())
    return shapes | {name: [result.batch, min(TOP, classes)] for name in (TOP_CLASSES, TOP_SCORES)}


def _named(ranges: Mapping[str, Sequence[int]]) -> dict[str, dict[str, int]]:
    return {name: dict(zip(Range._fields, sizes, strict=False)) for name, sizes in ranges.items()}


def as_json(document: Any) -> bytes:
    return json.dumps(document, indent=1).encode() + b"\n"


class Folder:
    """Writes its files only when all of them are at hand, so that a failure leaves the earlier ones whole."""

    def __init__(self, path: Path, names: Collection[str]) -> None:
        self._path = path
        self._pending = ExitStack()
        ours = (file for file in path.glob("net.*") if SAFE_NAME.fullmatch(file.name) and remembered(file))
        self._earlier = dict.fromkeys((file.name for file in ours), "") | _written_earlier(path)
        self.hashes: dict[str, str] = {}
        for name in dict.fromkeys([*names, MANIFEST, RESULT, *self._earlier]):
            require_ours(path / name, "Move it, or give -o an empty folder.", self._earlier.get(name))

    def __enter__(self) -> "Folder":
        return self

    def __exit__(self, kind: Any, error: Any, trace: Any) -> None:
        # They would be taken for parts of the new engine. They go first, while their manifest is still there.
        for name in self._earlier.keys() - self.hashes.keys() if kind is None else ():
            (self._path / name).unlink(missing_ok=True)
        self._pending.__exit__(kind, error, trace)

    @contextmanager
    def adding(self, name: str, sha256: str) -> Iterator[BinaryIO]:
        with ExitStack() as stack:
            yield stack.enter_context(replacing(self._path / name))
            remember(self._path / name, sha256)
            self.hashes[name] = sha256
            self._pending.push(stack.pop_all())

    def add(self, name: str, content: bytes, source: Path | None = None) -> None:
        """`source` is a file that the command has read, which may stay but may not change."""
        sha256, path = hashlib.sha256(content).hexdigest(), self._path / name
        if path.is_file() and file_sha256(path) != sha256:
            require_no_input(path, [source])
        with self.adding(name, sha256) as file:
            file.write(content)


def _written_earlier(folder: Path) -> dict[str, str]:
    """Returns the hash of each file that the folder's manifest vouches for, since a folder may be moved."""
    with suppress(BenchError, LookupError, TypeError, AttributeError, ValueError, StopIteration):
        manifest = read_json(folder / MANIFEST, "manifest", MIB, "")
        files = {name: sha256 for name, sha256 in manifest["files"].items() if SAFE_NAME.fullmatch(name)}
        return files | _own_hashes(folder, manifest)
    return {}


def _own_hashes(folder: Path, manifest: dict[str, Any]) -> dict[str, str]:
    """The manifest and the result have no hash in the manifest. They are unchanged if one gives the other."""
    with suppress(BenchError, ValueError):
        if not remembered(folder / MANIFEST):
            (result,) = load_results(folder / RESULT)
            again = manifest_of(result, manifest["files"])
            if manifest.get("format") == 1:
                again |= {"format": 1, "preprocessing": result.workload.preprocessing}
            # An earlier release wrote fewer fields, and the last three do not come from this result alone.
            again["needs"] = {key: again["needs"].get(key) for key in manifest["needs"]}
            again |= {key: manifest.get(key) for key in ("objections", "scores", "input_ports")}
            is_whole = (folder / RESULT).read_bytes() == as_json(result.to_dict())
            if is_whole and manifest.items() <= again.items():
                return {name: file_sha256(folder / name) for name in (MANIFEST, RESULT)}
    return {}
