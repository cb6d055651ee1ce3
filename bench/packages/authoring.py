"""Implements `bench new` and `bench pack`."""

import os
import re
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomlkit

from bench.check import recorded
from bench.check.reference import open_caffe
from bench.core.errors import BenchError
from bench.core.files import StrPath, remember, require_no_input, require_ours
from bench.core.notices import Warn
from bench.data.recipe import Preprocessing
from bench.packages import archive
from bench.packages.layout import Contents, contents_of, package_of, write_folder
from bench.workloads import catalog
from bench.workloads.loading import load_workload
from bench.workloads.manifest import FORMAT, MANIFEST
from bench.workloads.package import Package, Tags, split_tags
from bench.workloads.workload import Workload


def new(workload: StrPath | Workload, output: StrPath | None = None, *, tags: Tags = ()) -> Path:
    """Creates a package from a network's files, or a package that extends another, as `bench new` does."""
    loaded = workload if isinstance(workload, Workload) else load_workload(workload)
    folder = Path(output if output is not None else f"{_file_name(loaded.name)}-package")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise BenchError(f"{folder}: something is already there. Give a new folder with -o.")
    name = folder.resolve().name
    if name.lower() in catalog.built_ins():
        raise BenchError(f"{folder}: a built-in has this name. Give another folder with -o.")
    loaded = replace(loaded, name=name)
    if chosen := split_tags(tags):
        loaded = replace(loaded, manifest=replace(loaded.manifest, tags=tuple(chosen)))
    contents = _extension(loaded, loaded.package, folder) if loaded.package else contents_of(loaded)
    write_folder(contents, folder)
    return folder


def _extension(workload: Workload, base: Package, folder: Path) -> Contents:
    """Returns the files of a package that extends `base`, holding only what differs from `base`."""
    package, home = package_of(workload), base.folders[0]
    names = {place: name for name, place in catalog.packages().items()}
    parent = names.get(home) or Path(os.path.relpath(home.resolve(), folder.resolve())).as_posix()
    table: dict[str, Any] = {"format": FORMAT, "name": workload.name, "version": "1", "extends": parent}
    own, inherited = package.manifest, base.manifest
    changes = _changes(own, inherited)
    keys = ("tags", "input_shapes", "outputs", "stages", "inputs", "dims", "tokenizer")
    table |= {key: changes[key] for key in keys if key in changes}
    if package.definition != base.definition:
        table["definition"] = own.definition
    if package.weights != base.weights:
        table["weights"] = {"file": own.weights.file}
    if own.preprocessing and (own.preprocessing, package.mean) != (inherited.preprocessing, base.mean):
        table["preprocessing"] = _changes(own.preprocessing, inherited.preprocessing or Preprocessing())
        if package.mean and package.mean != base.mean:
            table["preprocessing"]["mean_file"] = own.preprocessing.mean_file
    # A package does not inherit this setting from a built-in, so write it out.
    if own.preprocessing and own.preprocessing.interpolation == "opencv":
        table.setdefault("preprocessing", {})["interpolation"] = "opencv"
    shared = set(base.files().values())
    files = {name: path for name, path in package.files().items() if path not in shared}
    files |= package.input_files if "inputs" in table else {}
    return {**files, MANIFEST: tomlkit.dumps(table).encode()}


def _changes(own: object, inherited: object) -> dict[str, Any]:
    return {key: value for key, value in vars(own).items() if value not in (None, vars(inherited)[key])}


def pack(
    workload: StrPath | Workload,
    output: StrPath | None = None,
    *,
    on_warning: Callable[[str], None] = warnings.warn,
) -> Path:
    """Writes a package as one archive, as `bench pack` does.

    If the package lacks a recording and Caffe can make one, the recording is added to the archive.
    """
    loaded = workload if isinstance(workload, Workload) else load_workload(workload)
    name = _file_name(f"{loaded.name}-{loaded.manifest.version}") + archive.SUFFIX
    target = Path(name if output is None else output)
    if output is None or target.is_dir():
        target = Path(output or "", name)
        require_ours(target)
    if target.suffix.lower() != ".zip":
        raise BenchError(f"{target}: a package's archive is a zip file. Give a name that ends in .zip.")
    require_no_input(target, loaded.files)
    contents = dict(contents_of(loaded))
    with tempfile.TemporaryDirectory() as scratch:
        if recorded.FILE_NAME not in contents and loaded.frontend.can_be_recorded:
            try:
                with open_caffe() as caffe:
                    contents[recorded.FILE_NAME] = recorded.record(
                        caffe, replace(loaded, folder=Path(scratch))
                    )
            except BenchError as error:
                on_warning(Warn.NO_RECORDING(path=target, cause=error))
        archive.write_archive(contents, target)
    remember(target)
    return target


def _file_name(text: str) -> str:
    return re.sub(r"[^\w.-]", "_", text).lstrip(".-")[:100]
