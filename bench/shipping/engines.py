"""Implements `bench engine`, which writes out the very engine that a result was measured on."""

import json
import re
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.core.errors import BenchError
from bench.core.external import SUFFIX
from bench.core.files import MIB, StrPath, read_json, write_atomically
from bench.devices.config import find_device
from bench.devices.connection import probe
from bench.devices.downloads import Missing, download
from bench.devices.link import AgentError, Link
from bench.results.schema import Result
from bench.results.store import load_results, nothing_in, prepare_folder
from bench.shipping.manifest import manifest_of
from bench.workloads.companions import kept_companion
from bench.workloads.engines import MANIFEST

RESULT = "result.json"
_GRAPH = "net.onnx"
_SAFE_NAME = re.compile(r"\w+(\.\w+)?", re.ASCII)  # a result may come from anyone


@dataclass(frozen=True)
class Shipped:
    path: Path  # of the engine
    files: list[Path]  # everything that was written, the engine first
    manifest: dict[str, Any]
    warnings: list[str]


def engine(result: StrPath | Result, out: StrPath, *, device: str | None = None) -> Shipped:
    """Writes a result's engine into the folder `out`, with its graph, preprocessing and a manifest.

    The files come from the cache of the device that the result names, or of `device`.
    """
    found, folder = result if isinstance(result, Result) else _only_result(Path(result)), Path(out)
    place = "The result" if isinstance(result, Result) else str(result)
    wanted, companions = _files_of(found, place), found.engine.companions or {}
    if not all(map(_SAFE_NAME.fullmatch, [*wanted, *companions])):
        raise BenchError(f"{place}: it names a file that bench never writes. Run the cell again.")
    prepare_folder(folder, "-o")
    _require_room(folder, [*wanted, *companions, MANIFEST, RESULT])
    written, warnings = _download_all(found, device or found.device.name, wanted, folder)
    for name, sha256 in companions.items():
        if content := kept_companion(sha256):
            write_atomically(folder / name, [content])
            written[name] = sha256
        else:
            warnings.append(f"{name} is not in this machine's cache. Copy it from the net's own files.")
    manifest = manifest_of(found, written)
    for name, document in ((RESULT, found.to_dict()), (MANIFEST, manifest)):
        write_atomically(folder / name, [json.dumps(document, indent=1).encode(), b"\n"])
    if found.outcome != "pass":
        warnings.append(f"Its check is {found.outcome}, so nothing shows that this engine is right.")
    if found.workload.weights == "seeded":
        warnings.append(
            "Its weights are seeded, so its answers mean nothing. Run it with --weights to ship it."
        )
    files = [folder / name for name in (*written, MANIFEST, RESULT)]
    return Shipped(files[0], files, manifest, warnings)


def _only_result(path: Path) -> Result:
    if not (results := load_results(path, on_skip=lambda message: None)):
        raise nothing_in(path)
    if results[1:]:
        raise BenchError(f"{path}: it holds {len(results):,} results. Give the .json file of one of them.")
    return results[0]


def _files_of(result: Result, place: str) -> dict[str, str]:
    """Returns the hash of each file that is needed from the device, the engine first."""
    facts = result.engine
    if result.status != "ok":
        raise BenchError(
            f"{place}: that cell has no engine to ship, as it is {result.status}: {result.reason}"
        )
    if facts.sha256 and not facts.source_sha256:  # a result from before these fields, always of TensorRT
        graph = result.workload.graph_sha256
        return {"net.engine": facts.sha256} | ({_GRAPH: graph} if graph else {})
    if not facts.source_sha256:
        raise BenchError(f"{place}: it has no hash of its engine. Run it again: {result.command}")
    if not (facts.sha256 and facts.file_type):
        raise BenchError(
            f"{place}: {result.backend.name} runs the net's own files and builds no engine. "
            "`bench export` writes the net as ONNX."
        )
    files = {f"net.{facts.file_type}": facts.sha256}
    if facts.source_sha256 != facts.sha256:
        files[_GRAPH] = facts.source_sha256
    return files | ({facts.weights_sha256 + SUFFIX: facts.weights_sha256} if facts.weights_sha256 else {})


def _require_room(folder: Path, names: Iterable[str]) -> None:
    """Raises an error rather than write over a file, unless an earlier `bench engine` wrote that file."""
    ours: list[str] = []
    with suppress(BenchError, LookupError, TypeError):
        ours = [*read_json(folder / MANIFEST, "manifest", MIB, "")["files"], MANIFEST, RESULT]
    for name in names:
        if name not in ours and (folder / name).exists():
            raise BenchError(f"{folder / name}: this file would be lost. Give -o an empty folder.")


def _download_all(
    result: Result, device_name: str, wanted: dict[str, str], folder: Path
) -> tuple[dict[str, str], list[str]]:
    device, written, warnings = find_device(device_name), dict[str, str](), list[str]()
    try:
        with closing(Link(device)) as link:
            probe(link, device)
            for name, sha256 in wanted.items():
                try:
                    download(link, sha256, folder / name)
                    written[name] = sha256
                except Missing as how:
                    problem = f'{name} {how} the cache of "{device.name}".'
                    # An engine that is itself a graph needs its weights too.
                    if not written or result.engine.sha256 == result.engine.source_sha256:
                        raise BenchError(f"{problem} Measure it again: {result.command}") from None
                    warnings.append(f"{problem} The engine runs without it, and `bench export` writes it.")
    except AgentError as error:
        raise BenchError(f'Device "{device.name}": {error}') from None
    return written, warnings
