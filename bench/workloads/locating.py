"""Finds the package or the file that a WORKLOAD argument names, and its published weights."""

import os
import shlex
from pathlib import Path

from bench.core.errors import BenchError, did_you_mean
from bench.core.files import StrPath
from bench.frontends.base import Frontend, Source
from bench.frontends.hub import split_revision
from bench.frontends.table import USE_TF2ONNX, frontend_for, is_added_source
from bench.frontends.torch.frontend import TorchFrontend
from bench.results.schema import SEEDED
from bench.workloads.catalog import find_package, is_package, packages
from bench.workloads.download import Progress, download, place_of
from bench.workloads.manifest import MANIFEST, Manifest, Weights
from bench.workloads.package import Package, read_package

TRAINED = "trained"


def locate(given: str) -> tuple[Package, str | None]:
    """Also reads PACKAGE@REVISION, which pins what the package takes from the Hugging Face hub.

    A network that is not in a package is returned as one with no folder and an empty manifest.
    """
    name, revision = split_revision(given)
    if not revision or find_package(given) or not (find_package(name) or is_package(Path(name))):
        name, revision = given, None
    path = _path_of(name)
    package = read_package(path) if is_package(path) else Package(Manifest(), path)
    return package, revision


def _path_of(given: str) -> Path:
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


def is_trained(weights: StrPath | None) -> bool:
    """Returns whether `weights` is the keyword "trained". An existing file of that name takes priority."""
    return weights is not None and os.fspath(weights).lower() == TRAINED and not os.path.isfile(weights)


def is_seeded(weights: StrPath | None) -> bool:
    return weights is not None and os.fspath(weights).lower() == SEEDED and not os.path.isfile(weights)


def fetch(name_or_path: StrPath, progress: Progress = lambda done, total: None) -> Path:
    """Returns the file of trained weights, downloading it if necessary, as `bench fetch` does."""
    given = os.fspath(name_or_path)
    package, revision = locate(given)
    if package.weights:
        return package.weights
    kind, published = frontend_for(package.definition), package.manifest.weights
    if _gets_its_own_weights(kind, published):
        return kind.fetch(Source(package.definition, published_at=published.url, revision=revision))
    _require_address(given, published)
    return download(published, progress, "checkpoint" if kind is TorchFrontend else "weights")


def manifest_of(given: str) -> Manifest:
    return locate(given)[0].manifest


def _gets_its_own_weights(kind: type[Frontend], published: Weights) -> bool:
    """Returns whether the frontend downloads them. Those at a web address are always left to bench."""
    return kind.gets_its_own_weights and not (published.url or "").lower().startswith("http")


def fetched(given: str, package: Package) -> Path | None:
    """Returns the file that `bench fetch` downloaded, or None if the workload finds its own weights."""
    kind, published = frontend_for(package.definition), package.manifest.weights
    if published.file or kind.holds_its_weights or _gets_its_own_weights(kind, published):
        return None
    _require_address(given, published)
    place = place_of(published)
    if not place.is_file():
        raise BenchError(
            f"{given}: its trained weights are not here yet. Run: bench fetch {shlex.quote(given)}"
        )
    return place


def _require_address(given: str, published: Weights) -> None:
    if not published.url:
        raise BenchError(
            f"{given}: it gives no address for trained weights. Give a file with --weights FILE, "
            f"or put a url under [weights] in a package's {MANIFEST}."
        )
