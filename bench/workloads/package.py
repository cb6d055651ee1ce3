"""Reads a package, and merges in everything that it inherits from the packages that it extends."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from bench.core.errors import BenchError, did_you_mean
from bench.core.files import file_sha256, read_text, read_toml
from bench.core.net import Given
from bench.frontends import tokenizing
from bench.frontends.caffe.definition import MAX_DEFINITION_BYTES
from bench.frontends.hub import file_and_key, shards_of
from bench.frontends.table import frontend_for
from bench.frontends.torch.naming import name_in
from bench.inputs.given import read_given
from bench.workloads.catalog import CK_META, built_ins, find_package, is_package, modern, packages
from bench.workloads.ck import read_ck_table
from bench.workloads.manifest import MANIFEST, Manifest, manifest_from

MAX_ANCESTORS = 16
# `published` is here because a base package's accuracy does not apply to a package that changes it.
_NOT_INHERITED = ("name", "version", "extends", "published")
_MERGED_BY_KEY = ("preprocessing", "parameters", "dims")
Tags = str | Iterable[str]


@dataclass(frozen=True)
class Package:
    manifest: Manifest
    definition: Path
    weights: Path | None = None
    mean: Path | None = None
    folders: tuple[Path, ...] = ()  # the package's own folder, then the folders of the packages it extends
    input_files: Mapping[str, Path] = field(default_factory=dict)  # by their names in the manifest
    inputs_home: Path = Path()  # the folder of the manifest that gives the inputs
    tokenizer: Path | None = None

    def given(self) -> dict[str, Given]:
        try:
            return read_given(self.manifest.inputs, self.inputs_home)
        except BenchError as error:
            raise BenchError(f"{self.inputs_home / MANIFEST}: in `inputs`, {error}") from None

    def files(self) -> dict[str, Path]:
        """Returns the path of each file that the workload needs, keyed by its name in the package."""
        manifest, recipe = self.manifest, self.manifest.preprocessing
        kind, named = frontend_for(self.definition), {}
        if file := kind.file_of(self.definition):
            home = PurePosixPath(manifest.definition)
            home = home if self.definition.is_dir() else home.parent
            for name in (file.name, *kind.files_beside(self.definition)):
                named[home / name] = file.parent / name
        if manifest.weights.file and self.weights:
            file, home = file_and_key(self.weights)[0], PurePosixPath(manifest.weights.file).parent
            named |= {home / name: file.parent / name for name in (file.name, *shards_of(file))}
        if recipe and recipe.mean_file and self.mean:
            named[PurePosixPath(recipe.mean_file)] = self.mean
        if manifest.tokenizer and self.tokenizer:
            own = PurePosixPath(manifest.tokenizer)
            for name in tokenizing.files_beside(self.tokenizer):
                named.setdefault(own.parent / name, self.tokenizer.parent / name)
            named[own] = self.tokenizer
        named |= {PurePosixPath(name): path for name, path in self.input_files.items()}
        return {str(name): path for name, path in named.items()}

    @cached_property
    def sha256(self) -> str:
        """Returns a hash of the package's contents.

        The hash is the same whether the package is a folder, packed or added. It ignores the package's name
        and the definition's line endings.
        """
        table = {key: value for key, value in self.manifest.to_table().items() if key != "name"}
        digests = {name: self._digest(path) for name, path in self.files().items()}
        return hashlib.sha256(json.dumps([table, digests], sort_keys=True).encode()).hexdigest()

    def _digest(self, path: Path) -> str:
        if (path == self.definition and frontend_for(path).is_text) or path.suffix == ".py":
            return hashlib.sha256(read_text(path, "definition", MAX_DEFINITION_BYTES).encode()).hexdigest()
        return file_sha256(path) if path.is_file() else ""  # a flag may replace a missing file


def read_package(folder: Path) -> Package:
    lineage = _lineage(folder)
    table: dict[str, Any] = {}
    for home, own in reversed(lineage):
        table = _overridden(table, own if home == folder else _as_inherited(home, own))
    manifest = manifest_from(table | {"extends": None}, folder / MANIFEST)

    def place(section: str, name: str | None, key: str) -> Path | None:
        """Resolves a file name relative to the folder of the manifest that gives it."""
        owner = next((home for home, own in lineage if (own.get(section) or {}).get(key)), folder)
        return owner / name if name else None

    def home_of(key: str) -> Path | None:
        return next((home for home, own in lineage if key in own), None)

    recipe, folders = manifest.preprocessing, tuple(home for home, _ in lineage)
    holders = (home for home in folders if (home / manifest.definition).exists())
    definition = (home_of("definition") or next(holders, folders[-1])) / manifest.definition
    if (name := name_in(manifest.definition)) and not name.file:
        definition = Path(manifest.definition)
    tokenizer_home = home_of("tokenizer") or folder
    inputs_home = home_of("inputs") or folder
    return Package(
        manifest,
        definition,
        place("weights", manifest.weights.file, "file"),
        place("preprocessing", recipe.mean_file if recipe else None, "mean_file"),
        folders,
        {name: inputs_home / name for name in manifest.input_files},
        inputs_home,
        tokenizer_home / manifest.tokenizer if manifest.tokenizer else None,
    )


def _lineage(folder: Path) -> list[tuple[Path, dict[str, Any]]]:
    """Returns the folder and manifest table of the package and each of its ancestors, the package first."""
    lineage: list[tuple[Path, dict[str, Any]]] = []
    for _ in range(MAX_ANCESTORS + 1):
        if (folder / CK_META).exists() and not (folder / MANIFEST).exists():
            table, path = read_ck_table(folder), CK_META
        else:  # with Decimal, version = 1.10 is not read as 1.1
            table, path = read_toml(folder / MANIFEST, Decimal), MANIFEST
        lineage.append((folder, table))
        if not (parent := manifest_from(table, folder / path).extends):
            return lineage
        folder = _parent(folder, parent)
    raise BenchError(
        f"{lineage[0][0] / MANIFEST}: `extends` goes round in a circle, or through more than "
        f"{MAX_ANCESTORS} packages. Extend the first of them directly."
    )


def _parent(folder: Path, name: str) -> Path:
    parent = find_package(name, folder) or (folder / name).resolve()
    if not is_package(parent):
        raise BenchError(
            f'{folder / MANIFEST}: it extends "{name}", which is not here.{did_you_mean(name, packages())} '
            'Add that first with `bench add`, or give its folder, as in "../base".'
        )
    return parent


def _as_inherited(folder: Path, table: dict[str, Any]) -> dict[str, Any]:
    """Returns the table that a package inherits from `folder`, without a built-in's OpenCV interpolation.

    Stored packages that extend a built-in were scored with Pillow's resize, so they must keep using it.
    """
    recipe = table.get("preprocessing", {})
    if recipe.get("interpolation") != "opencv" or folder.resolve() not in built_ins().values():
        return table
    return table | {"preprocessing": {key: value for key, value in recipe.items() if key != "interpolation"}}


def _overridden(base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    table = {key: value for key, value in base.items() if key not in _NOT_INHERITED} | own
    for section in _MERGED_BY_KEY:
        if section in base and section in own:
            table[section] = base[section] | own[section]
    if "mean" in own.get("preprocessing", ()):
        table["preprocessing"] = table["preprocessing"] | {"mean_file": own["preprocessing"].get("mean_file")}
    return table


def split_tags(tags: Tags) -> list[str]:
    texts = [tags] if isinstance(tags, str) else tags
    return [tag for text in texts for word in text.split(",") if (tag := word.strip().lower())]


def with_tags(tags_by_name: Mapping[str, Iterable[str]], tags: Tags) -> list[str]:
    """Returns the names that have every given tag, and none of the tags written as ~tag."""
    wanted = split_tags(tags)
    known = {name: set(map(str.lower, own)) for name, own in tags_by_name.items()}
    chosen = [
        name
        for name, own in known.items()
        if all(tag[1:] not in own if tag.startswith("~") else tag in own for tag in wanted)
    ]
    if not chosen:
        every = sorted(set().union(*known.values()))
        hint = "".join(did_you_mean(tag, every) for tag in wanted if tag not in every)
        raise BenchError(
            f"No package has the tags {', '.join(wanted)}.{hint} There are: {', '.join(every) or 'none'}."
        )
    return chosen


def tagged(tags: Tags) -> list[str]:
    """Returns the names of the built-in and added packages that match the tags."""
    # The PyTorch packages need an extra, so leaving out other tags is not enough to choose them.
    unasked = modern().values() if all(tag.startswith("~") for tag in split_tags(tags)) else ()
    folders = {name: folder for name, folder in packages().items() if folder not in unasked}
    return with_tags({name: read_package(folder).manifest.tags for name, folder in folders.items()}, tags)
