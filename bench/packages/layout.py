"""Works out and writes the files of a self-contained package, which extends no other package."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import tomlkit

from bench.check import recorded
from bench.core.errors import BenchError
from bench.core.net import Values
from bench.frontends.base import spell_input_shapes
from bench.frontends.tokenizing import DEFINITION, SETTINGS
from bench.inputs.given import as_entries, is_a_short_list
from bench.workloads.manifest import MANIFEST
from bench.workloads.package import Package
from bench.workloads.workload import Workload

Contents = Mapping[str, Path | bytes]  # a source file or its bytes, keyed by the file's name in the package
_NOTICES = ("licen", "copying", "notice", "readme")


def package_of(workload: Workload) -> Package:
    """Describes a workload as a package, with the weights, options and preprocessing it was loaded with."""
    manifest, options, own = workload.manifest, workload.options, workload.package
    recipe, weights = manifest.preprocessing, manifest.weights
    mean = Path(recipe.mean_file) if recipe and recipe.mean_file else None
    if recipe and mean:
        kept = own.manifest.preprocessing if own and mean == own.mean else None
        recipe = replace(recipe, mean_file=kept.mean_file if kept else mean.name)
    definition, file = workload.frontend.portable(workload.source)
    if file and file != (own and own.weights):
        weights = replace(weights, file=file.name)
    place = definition.name if workload.frontend.file_of(definition) else str(definition)
    tokenizer = workload.card.tokenizer_file
    inputs, input_files = _inputs_of(workload)
    manifest = replace(
        manifest,
        name=workload.name,
        definition=manifest.definition if own and definition == own.definition else place,
        preprocessing=recipe,
        published=workload.published,
        weights=weights,
        input_shapes=spell_input_shapes(options.input_shapes),
        outputs=options.outputs,
        stages=options.stages,
        inputs=inputs,
        dims=dict(options.dims),
        tokenizer=(SETTINGS if tokenizer.name == SETTINGS else DEFINITION) if tokenizer else None,
    )
    return Package(
        manifest, definition, file, mean, own.folders if own else (), input_files, tokenizer=tokenizer
    )


def _inputs_of(workload: Workload) -> tuple[tuple[str, ...], Mapping[str, Path]]:
    """Returns the entries for the manifest's `inputs`, and the files that those entries name."""
    own = workload.package
    if own and not {"--input", "--inputs"}.intersection(workload.arguments):
        return own.manifest.inputs, own.input_files
    given, files = dict(workload.given), dict[str, Path]()
    for name, fill in workload.given.items():
        if isinstance(fill, Values) and fill.file:
            if files.setdefault(fill.file.name, fill.file) != fill.file:
                raise BenchError(f"{fill.file}: another file of inputs has this name. Rename one.")
            given[name] = replace(fill, file=Path(fill.file.name))
        elif isinstance(fill, Values) and not is_a_short_list(fill):
            raise BenchError(
                f'A package keeps its inputs as files. Save "{name}" with np.save, and give that.'
            )
    return tuple(dict.fromkeys(as_entries(given))), files


def contents_of(workload: Workload) -> Contents:
    package = package_of(workload)
    # Include licences and notices, which must be distributed with the files that they cover.
    found = (path for folder in reversed(package.folders) for path in sorted(folder.iterdir()))
    contents: dict[str, Path | bytes] = {
        path.name: path for path in found if path.name.lower().startswith(_NOTICES) and path.is_file()
    }
    contents |= package.files()
    if recording := recorded.recording_of(workload):
        contents[recorded.FILE_NAME] = recording
    manifest = package.manifest
    heading = {"format": manifest.format, "name": manifest.name, "version": manifest.version}
    return contents | {MANIFEST: tomlkit.dumps(heading | manifest.to_table()).encode()}


def write_folder(contents: Contents, folder: Path) -> None:
    try:
        for name, content in contents.items():
            target = folder / name
            target.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, bytes):
                target.write_bytes(content)
            else:
                shutil.copyfile(content, target)
    except OSError as error:
        raise BenchError(f"{error.filename or folder}: {error.strerror}. Check that place.") from None
