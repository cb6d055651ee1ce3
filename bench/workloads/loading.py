"""Finds a workload by name or path, and hands it to its frontend."""

import os
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from bench.core.errors import BenchError, did_you_mean
from bench.core.files import StrPath
from bench.core.fills import Given
from bench.core.given import InputValues, as_entries, matched, read_given
from bench.data.recipe import Changes, as_flags, changed, default_recipe, read_mean
from bench.frontends.base import (
    ImportOptions,
    InputShapes,
    Source,
    parse_input_shapes,
    spell_input_shapes,
)
from bench.frontends.table import USE_TF2ONNX, frontend_for, is_added_source
from bench.workloads.catalog import find_package, is_package, packages
from bench.workloads.download import Progress, download, place_of
from bench.workloads.manifest import MANIFEST, Manifest, Weights
from bench.workloads.naming import name_of, renamed
from bench.workloads.package import read_package
from bench.workloads.workload import Workload

TRAINED = "trained"


def load_workload(
    name_or_path: StrPath,
    weights: StrPath | None = None,
    *,
    input_shapes: InputShapes = (),
    outputs: Iterable[str] = (),
    stages: Iterable[str] = (),
    preprocessing: Changes | None = None,
    name: str | None = None,
    inputs: InputValues = (),
) -> Workload:
    """Loads a workload from a name in `bench list`, a package folder, a .prototxt file or an .onnx file.

    `weights` is a file, or "trained" for the weights from `bench fetch`. Without it, the weights are seeded
    unless the workload holds its own. `inputs` has values by input name, or strings in the form that --input
    and --inputs take.
    """
    given = os.fspath(name_or_path)
    asked = ImportOptions(parse_input_shapes(input_shapes), _tuple(outputs), _tuple(stages))
    path = _locate(given)
    package = read_package(path) if is_package(path) else None
    manifest = package.manifest if package else Manifest()
    options = _overlaid(manifest, asked, path)
    weights_path = Path(weights) if weights is not None else None
    asked_values = read_given(inputs)
    values = (package.given() if package else {}) | asked_values
    arguments = (
        given,
        *_flags(weights_path, asked),
        *as_flags(preprocessing or {}),
        *_input_flags(asked_values),
    )
    is_as_published = asked == ImportOptions() and (weights is None or is_trained(weights))
    if is_trained(weights):
        weights_path = _fetched(given, manifest, path)
    weights_path = weights_path or (package.weights if package else None)
    definition = package.definition if package else path
    frontend = frontend_for(definition).open(
        Source(definition, weights_path, options, manifest.parameters, values)
    )
    recipe = manifest.preprocessing
    if package and recipe and package.mean:
        recipe = replace(recipe, mean_file=str(package.mean))
    if preprocessing:
        first_input = next(iter(frontend.summary(None).inputs.values()))
        recipe = changed(recipe or default_recipe(first_input), preprocessing)
    workload = Workload(
        name=manifest.name or name_of(path),
        frontend=frontend,
        manifest=replace(manifest, preprocessing=recipe),
        definition=definition,
        folder=path if package else None,
        weights=weights_path,
        options=options,
        arguments=arguments,
        mean_image=read_mean(Path(recipe.mean_file)) if recipe and recipe.mean_file else None,
        package=package,
        published=manifest.published if is_as_published else None,
        given=matched(values, list(frontend.summary(None).inputs)) if values else {},
    )
    if values:
        workload.summary()  # raises an error straight away if the values do not fit the inputs
    return workload if name is None else renamed(workload, name)


def loaded_with(workload: StrPath | Workload, inputs: InputValues) -> Workload:
    """Loads a workload with these inputs, or returns it unchanged if it is already loaded."""
    if not isinstance(workload, Workload):
        return load_workload(workload, inputs=inputs)
    if inputs:
        raise BenchError("This workload is already loaded. Give the inputs to load_workload.")
    return workload


def _overlaid(manifest: Manifest, asked: ImportOptions, path: Path) -> ImportOptions:
    """Returns the import options from the flags, falling back on the package's options."""
    try:
        shapes = parse_input_shapes(manifest.input_shapes)
    except BenchError as error:
        raise BenchError(f"{path / MANIFEST}: {error}".replace("--input-shape", "input_shapes")) from None
    return ImportOptions(
        asked.input_shapes or shapes, asked.outputs or manifest.outputs, asked.stages or manifest.stages
    )


def is_trained(weights: StrPath | None) -> bool:
    """Returns whether `weights` is the keyword "trained". An existing file of that name takes priority."""
    return weights is not None and os.fspath(weights).lower() == TRAINED and not os.path.isfile(weights)


def fetch(name_or_path: StrPath, progress: Progress = lambda done, total: None) -> Path:
    """Returns the file of trained weights, downloading it if necessary, as `bench fetch` does."""
    given = os.fspath(name_or_path)
    path = _locate(given)
    own = read_package(path).weights if is_package(path) else None
    return own or download(_published(given, manifest_of(given)), progress)


def manifest_of(given: str) -> Manifest:
    path = _locate(given)
    return read_package(path).manifest if is_package(path) else Manifest()


def _published(given: str, manifest: Manifest) -> Weights:
    if not manifest.weights.url:
        raise BenchError(
            f"{given}: it gives no address for trained weights. Give a file with --weights FILE, "
            f"or put a url under [weights] in a package's {MANIFEST}."
        )
    return manifest.weights


def _fetched(given: str, manifest: Manifest, path: Path) -> Path | None:
    """Returns the file that `bench fetch` downloaded, or None if the workload holds its own weights."""
    definition = path / manifest.definition if is_package(path) else path
    if manifest.weights.file or frontend_for(definition).holds_its_weights:
        return None
    place = place_of(_published(given, manifest))
    if not place.is_file():
        raise BenchError(
            f"{given}: its trained weights are not here yet. Run: bench fetch {shlex.quote(given)}"
        )
    return place


def _tuple(names: Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _locate(given: str) -> Path:
    known, path = packages(), Path(given)
    if named := find_package(given):
        return named
    if is_added_source(given):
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
        raise BenchError(f"{path}: no such file or folder. Check the path.")
    raise BenchError(
        f'There is no workload "{given}".{did_you_mean(given.lower(), known)} '
        "`bench list` shows the names; a .prototxt, an .onnx file or a package folder works too."
    )


def _flags(weights: Path | None, options: ImportOptions) -> Iterator[str]:
    if weights:
        yield from ("--weights", str(weights))
    for shape in spell_input_shapes(options.input_shapes):
        yield from ("--input-shape", shape)
    for blob in options.outputs:
        yield from ("--output", blob)
    for stage in options.stages:
        yield from ("--stage", stage)


def _input_flags(values: Mapping[str, Given]) -> Iterator[str]:
    for entry in dict.fromkeys(as_entries(values)):
        is_archive = entry.lower().endswith(".npz")
        yield from ("--inputs", entry) if is_archive else ("--input", entry.removeprefix("="))
