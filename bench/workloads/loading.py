"""Hands a workload to its frontend, with the options that the user and its package give."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from bench.core.errors import BenchError, did_you_mean
from bench.core.files import StrPath
from bench.core.fills import Given
from bench.core.given import InputValues, as_entries, matched, read_given
from bench.core.graph import Shape
from bench.core.sizes import NamedSizes, one_combination, spell_sizes
from bench.data.recipe import Changes, as_flags, changed, read_mean
from bench.frontends.base import (
    Frontend,
    ImportOptions,
    InputShapes,
    Source,
    UnknownSizes,
    parse_input_shapes,
    spell_input_shapes,
)
from bench.frontends.hub import file_and_key
from bench.frontends.table import frontend_for
from bench.frontends.torch.naming import as_source
from bench.workloads.catalog import is_package
from bench.workloads.engines import is_engine, read_engine
from bench.workloads.locating import fetched, is_seeded, is_trained, locate
from bench.workloads.manifest import MANIFEST, Manifest
from bench.workloads.naming import name_of, renamed
from bench.workloads.outside import Original, outside_reference
from bench.workloads.package import read_package
from bench.workloads.preprocess import card_for
from bench.workloads.workload import Workload

Loadable = Any  # a name, a path, a torch.nn.Module, or such a module paired with its example inputs


@dataclass(frozen=True)
class Asked:
    """The keywords of `load_workload`."""

    weights: StrPath | None = None
    input_shapes: InputShapes = ()
    outputs: Iterable[str] = ()
    stages: Iterable[str] = ()
    preprocessing: Changes | None = None
    name: str | None = None
    inputs: InputValues = ()
    preprocess: StrPath | None = None
    reference: Loadable = None
    task: str | None = None
    # The shapes of the arrays in the user's data, for a network that does not know its own.
    data_shapes: Mapping[str, Shape] = field(default_factory=dict)


def load_workload(
    name_or_path: Loadable,
    weights: StrPath | None = None,
    *,
    input_shapes: InputShapes = (),
    outputs: Iterable[str] = (),
    stages: Iterable[str] = (),
    preprocessing: Changes | None = None,
    name: str | None = None,
    inputs: InputValues = (),
    dims: NamedSizes = (),
    preprocess: StrPath | None = None,
    reference: Loadable = None,
    task: str | None = None,
) -> Workload:
    """Loads whatever `bench run` takes as a WORKLOAD, or a torch.nn.Module, or a module with example inputs.

    `weights` is a file, "trained" for the published weights, or "seeded". Without it, the weights are seeded
    unless the workload holds its own. `inputs` has values by input name, or strings in the form that --input
    and --inputs take.
    """
    asked = Asked(
        weights, input_shapes, outputs, stages, preprocessing, name, inputs, preprocess, reference, task
    )
    workload = load(name_or_path, asked, sizes := one_combination(dims))
    require_sizes(sizes, [workload])
    return workload


def load(net: Loadable, asked: Asked, dims: Mapping[str, int], earlier: Frontend | None = None) -> Workload:
    """Loads a workload, ignoring the `dims` that it lacks. `earlier` is its frontend at other sizes."""
    given, module = as_source(net)
    if module is None and is_engine(given):
        return _with_engine(Path(given), asked, dims, earlier)
    path = Path(given) if module is not None else locate(given)
    package = read_package(path) if is_package(path) else None
    manifest, definition = (package.manifest, package.definition) if package else (Manifest(), path)
    shapes = parse_input_shapes(asked.input_shapes)
    own = ImportOptions(shapes, _tuple(asked.outputs), _tuple(asked.stages), dims)
    asked = replace(asked, input_shapes=shapes, outputs=own.outputs, stages=own.stages)
    wants_trained, asked_values = is_trained(asked.weights), read_given(asked.inputs)
    wants_seeded = is_seeded(asked.weights)
    weights = None if asked.weights is None or wants_seeded else Path(asked.weights)
    weights = fetched(given, manifest, definition) if wants_trained else weights
    source = Source(
        definition,
        weights or (package.weights if package and not wants_seeded else None),
        _overlaid(manifest, own, path),
        manifest.parameters,
        (package.given() if package else {}) | asked_values,
        is_trained=wants_trained,
        published_at=manifest.weights.url,
        task=asked.task and asked.task.lower(),
        module=module,
        is_seeded=wants_seeded,
    )
    # A file that holds its own weights leaves --weights to the module that it is checked against.
    for_reference = source.weights if asked.reference is not None else None
    frontend, source = _opened(replace(source, weights=None) if for_reference else source, asked, earlier)
    if wants_seeded and not frontend.is_seeded:
        raise BenchError(
            f"{definition}: it holds its own weights, so they cannot be seeded. Leave --weights out."
        )
    own = replace(own, dims={name: size for name, size in dims.items() if name in frontend.size_names})
    workload = Workload(
        name=manifest.name or name_of(path),
        frontend=frontend,
        manifest=manifest,
        definition=definition,
        folder=path if package else None,
        weights=source.weights and file_and_key(source.weights)[0],
        options=source.options,
        arguments=(given, *_flags(asked, own), *_input_flags(asked_values)),
        package=package,
        published=manifest.published if own == ImportOptions() and (wants_trained or not weights) else None,
        given=matched(source.values, list(frontend.summary(None).inputs)) if source.values else {},
        source=source,
        card=frontend.card,
        reload=partial(load, net, asked),
    )
    if source.values:
        workload.summary()  # raises an error straight away if the values do not fit the inputs
    if asked.reference is not None:
        judged = replace(source, weights=for_reference, values=workload.given)
        outside = outside_reference(asked.reference, frontend, judged)
        card = outside.frontend.card if isinstance(outside, Original) else workload.card
        workload = replace(workload, outside=outside, card=card)
    workload = _with_preprocessing(workload, asked)
    return workload if asked.name is None else renamed(workload, asked.name)


def _with_engine(path: Path, asked: Asked, dims: Mapping[str, int], earlier: Frontend | None) -> Workload:
    """Loads the reference as the workload, to be run by an engine that was built elsewhere."""
    engine, named = read_engine(path), "" if asked.reference is None else as_source(asked.reference)[0]
    if not named or is_engine(named) or named.lower().endswith(".npz"):
        raise BenchError(
            f"{path}: this is a built engine, which needs the net that it came from to be checked. "
            "Give that to `bench run`, as in --reference net.onnx."
        )
    net = load(asked.reference, replace(asked, reference=None), dims, earlier)
    arguments = (str(path), "--reference", *net.arguments)
    return replace(net, engine=engine, arguments=arguments, reload=partial(load, path, asked))


def require_sizes(names: Iterable[str], workloads: Sequence[Workload]) -> None:
    known = list(dict.fromkeys(name for workload in workloads for name in workload.frontend.size_names))
    for name in (name for name in names if name not in known):
        remedy = f"Choose from {', '.join(known)}" if known else "Its sizes are fixed, so leave --dim out"
        raise BenchError(
            f"--dim: {workloads[0].name if len(workloads) == 1 else 'no workload'} has "
            f'{"no " * (len(workloads) == 1)}size "{name}".{did_you_mean(name, known)} {remedy}. '
            "The batch size is set with --batch."
        )


def loaded_with(workload: Loadable | Workload, inputs: InputValues) -> Workload:
    """Loads a workload with these inputs, or returns it unchanged if it is already loaded."""
    if not isinstance(workload, Workload):
        return load_workload(workload, inputs=inputs)
    if workload.engine:
        raise BenchError(
            f"{workload.engine.path}: only `bench run` takes a built engine. Give its net alone."
        )
    if inputs:
        raise BenchError("This workload is already loaded. Give the inputs to load_workload.")
    return workload


def _opened(source: Source, asked: Asked, earlier: Frontend | None) -> tuple[Frontend, Source]:
    """Returns the frontend, and the source with only the named sizes that the frontend has."""
    try:
        frontend = earlier.resized(source) if earlier else frontend_for(source.definition).open(source)
    except UnknownSizes as error:
        shapes = {
            name: (1, *asked.data_shapes[name][1:]) for name in error.inputs if name in asked.data_shapes
        }
        if shapes.keys() <= source.options.input_shapes.keys():
            raise
        shapes |= source.options.input_shapes
        return _opened(replace(source, options=replace(source.options, input_shapes=shapes)), asked, earlier)
    dims = {name: size for name, size in source.options.dims.items() if name in frontend.size_names}
    return frontend, replace(source, options=replace(source.options, dims=dims))


def _with_preprocessing(workload: Workload, asked: Asked) -> Workload:
    package, recipe = workload.package, workload.manifest.preprocessing
    if package and recipe and package.mean:
        recipe = replace(recipe, mean_file=str(package.mean))
    if given := asked.preprocess or (package and package.tokenizer):
        card = card_for(os.fspath(given), workload.sides)
        workload = replace(workload, card=card.over(workload.card))
        recipe = workload.card_recipe if card.preprocessing else recipe
    if asked.preprocessing:
        first_input = next(iter(workload.summary().inputs.values()))
        recipe = changed(
            recipe or workload.card_recipe or workload.usual_recipe(first_input), asked.preprocessing
        )
    return replace(
        workload,
        manifest=replace(workload.manifest, preprocessing=recipe),
        mean_image=read_mean(Path(recipe.mean_file)) if recipe and recipe.mean_file else None,
    )


def _overlaid(manifest: Manifest, asked: ImportOptions, path: Path) -> ImportOptions:
    """Returns the import options from the flags, falling back on the package's options."""
    try:
        shapes, dims = parse_input_shapes(manifest.input_shapes), one_combination(manifest.dims)
    except BenchError as error:
        text = f"{path / MANIFEST}: {error}".replace("--input-shape", "input_shapes")
        raise BenchError(text) from None
    return ImportOptions(
        asked.input_shapes or shapes,
        asked.outputs or manifest.outputs,
        asked.stages or manifest.stages,
        dims | dict(asked.dims),
    )


def _tuple(names: Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _flags(asked: Asked, options: ImportOptions) -> Iterator[str]:
    repeated = {
        "--weights": [str(Path(asked.weights))] if asked.weights is not None else [],
        "--input-shape": spell_input_shapes(options.input_shapes),
        "--output": options.outputs,
        "--stage": options.stages,
        "--dim": spell_sizes(options.dims),
        "--preprocess": [os.fspath(asked.preprocess)] if asked.preprocess else [],
        "--reference": [as_source(asked.reference)[0]] if asked.reference is not None else [],
    }
    yield from (word for flag, values in repeated.items() for value in values for word in (flag, value))
    yield from as_flags(asked.preprocessing or {})


def _input_flags(values: Mapping[str, Given]) -> Iterator[str]:
    for entry in dict.fromkeys(as_entries(values)):
        is_archive = entry.lower().endswith(".npz")
        yield from ("--inputs", entry) if is_archive else ("--input", entry.removeprefix("="))
