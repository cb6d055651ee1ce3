"""Finds the package or the file that a WORKLOAD argument names, and its published weights."""

import os
import shlex
from pathlib import Path

from bench.core.errors import BenchError, did_you_mean
from bench.core.files import StrPath
from bench.frontends.base import Source
from bench.frontends.hub import split_revision
from bench.frontends.table import USE_TF2ONNX, frontend_for, is_added_source
from bench.frontends.torch.frontend import TorchFrontend
from bench.results.schema import SEEDED
from bench.workloads.catalog import find_package, is_package, packages
from bench.workloads.download import Progress, download, place_of
from bench.workloads.manifest import MANIFEST, Manifest, Weights
from bench.workloads.package import read_package

TRAINED = "trained"


def locate(given: str) -> Path:
    known, path = packages(), Path(given)
    if named := find_package(given):
        return named
    if is_added_source(given) or (TorchFrontend.claims(given) and not is_package(path)):
        return path
    if os.path.isdir(given):
        if (path / "saved_model.pb").is_file():
            raise BenchError(f"{path}: this is a TensorFlow SavedModel. {USE_TF2ONNX}.")
        if not is_package(path):
            raise BenchError(
                f"{path}: this folder has no {MANIFEST}. Give the .prototxt or .onnx file in it."
            )
        return path
    if os.path.exists(given):
        return path.parent if path.name == MANIFEST else path
    frontend_for(path)  # raises a more helpful error for a format that bench does not read
    if os.sep in given or path.suffix.lower() in (".prototxt", ".onnx"):
        raise BenchError(f"{path}: no such file or folder. Check the path, or put hf: before a hub's name.")
    raise BenchError(
        f'There is no workload "{given}".{did_you_mean(given.lower(), known)} `bench list` shows the names; '
        "a .prototxt, an .onnx file, a package folder, timm:NAME or hf:REPO works too."
    )


def locate_at_revision(given: str) -> tuple[Path, str | None]:
    """Also reads PACKAGE@REVISION, which pins what the package takes from the Hugging Face hub."""
    name, revision = split_revision(given)
    if revision and not find_package(given) and (find_package(name) or is_package(Path(name))):
        return locate(name), revision
    return locate(given), None


def is_trained(weights: StrPath | None) -> bool:
    """Returns whether `weights` is the keyword "trained". An existing file of that name takes priority."""
    return weights is not None and os.fspath(weights).lower() == TRAINED and not os.path.isfile(weights)


def is_seeded(weights: StrPath | None) -> bool:
    return weights is not None and os.fspath(weights).lower() == SEEDED and not os.path.isfile(weights)


def fetch(name_or_path: StrPath, progress: Progress = lambda done, total: None) -> Path:
    """Returns the file of trained weights, downloading it if necessary, as `bench fetch` does."""
    given = os.fspath(name_or_path)
    path, revision = locate_at_revision(given)
    manifest = manifest_of(given)
    package = read_package(path) if is_package(path) else None
    if package and package.weights:
        return package.weights
    definition = package.definition if package else path
    if not is_downloaded_by_bench(manifest, definition):
        return frontend_for(definition).fetch(
            Source(definition, published_at=manifest.weights.url, revision=revision)
        )
    is_pytorch = frontend_for(definition) is TorchFrontend
    return download(_published(given, manifest), progress, "checkpoint" if is_pytorch else "weights")


def manifest_of(given: str) -> Manifest:
    path, _ = locate_at_revision(given)
    return read_package(path).manifest if is_package(path) else Manifest()


def is_downloaded_by_bench(manifest: Manifest, definition: Path) -> bool:
    is_an_address = (manifest.weights.url or "").lower().startswith("http")
    return is_an_address or not frontend_for(definition).gets_its_own_weights


def fetched(given: str, manifest: Manifest, definition: Path) -> Path | None:
    """Returns the file that `bench fetch` downloaded, or None if the workload finds its own weights."""
    has_its_own = manifest.weights.file or frontend_for(definition).holds_its_weights
    if has_its_own or not is_downloaded_by_bench(manifest, definition):
        return None
    place = place_of(_published(given, manifest))
    if not place.is_file():
        raise BenchError(
            f"{given}: its trained weights are not here yet. Run: bench fetch {shlex.quote(given)}"
        )
    return place


def _published(given: str, manifest: Manifest) -> Weights:
    if not manifest.weights.url:
        raise BenchError(
            f"{given}: it gives no address for trained weights. Give a file with --weights FILE, "
            f"or put a url under [weights] in a package's {MANIFEST}."
        )
    return manifest.weights
