"""Defines and reads a package's manifest, workload.toml."""

from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, TypeAdapter, with_config

from bench.core.errors import BenchError
from bench.core.files import leaves_its_folder
from bench.core.validation import ONE_OR_MANY, require_format, validate
from bench.data.recipe import Preprocessing
from bench.inputs.given import names_a_file, split_entry

MANIFEST = "workload.toml"
FORMAT = 1


def _as_text(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float | Decimal) else value


def _as_entries(value: object) -> object:
    """Converts a TOML table of values by input name to NAME=SPEC entries, the form that --input takes."""
    if not isinstance(value, dict):
        return [value] if isinstance(value, str) else value
    lists = {name: f"[{','.join(map(str, spec))}]" for name, spec in value.items() if isinstance(spec, list)}
    return [f"{name}={_as_text(spec)}" for name, spec in (value | lists).items()]


Text = Annotated[str, BeforeValidator(_as_text)]
Texts = Annotated[tuple[str, ...], ONE_OR_MANY]


@with_config(extra="forbid")
@dataclass(frozen=True)
class Published:
    """The network's accuracy in percent, as published by others."""

    dataset: str
    source: str
    top1: float
    top5: float | None = None


@with_config(extra="forbid")
@dataclass(frozen=True)
class Weights:
    file: str | None = None  # a file in the package, used instead of seeded weights
    url: str | None = None
    checksum: str | None = None  # as in "sha256:9ff8..."
    bytes: int | None = None
    licence: str | None = None


@with_config(extra="forbid")
@dataclass(frozen=True)
class Manifest:
    format: int = FORMAT
    name: str = ""
    definition: str = "deploy.prototxt"
    description: str = ""
    citation: str = ""
    tags: Texts = ()
    preprocessing: Preprocessing | None = None
    published: Published | None = None
    weights: Weights = field(default_factory=Weights)
    version: Text = "1"
    extends: str | None = None  # a package's name or folder
    # These three work like the flags --input-shape, --output and --stage.
    input_shapes: Texts = ()
    outputs: Texts = ()
    stages: Texts = ()
    parameters: dict[str, Text] = field(default_factory=dict)  # values for $#name#$ in the definition
    inputs: Annotated[tuple[str, ...], BeforeValidator(_as_entries)] = ()  # as for --input and --inputs
    dims: dict[str, int] = field(default_factory=dict)  # as for --dim
    tokenizer: str | None = None  # a tokenizer.json in the package, for an ONNX file that reads texts

    @property
    def input_files(self) -> list[str]:
        return [spec for _, spec in map(split_entry, self.inputs) if names_a_file(spec)]

    def to_table(self) -> dict[str, Any]:
        """Returns the manifest as a table, without defaults, so that a new key changes no package's hash."""
        table: dict[str, Any] = TypeAdapter(Manifest).dump_python(self, mode="json", exclude_defaults=True)
        return {"format": self.format} | table


def manifest_from(table: dict[str, Any], path: Path) -> Manifest:
    require_format(table.get("format", FORMAT), FORMAT, path)
    manifest = validate(Manifest, table, str(path), "docs/formats.md lists the keys.")
    mean_file = manifest.preprocessing.mean_file if manifest.preprocessing else None
    named = (manifest.definition, manifest.weights.file, mean_file, manifest.tokenizer, *manifest.input_files)
    for name in filter(None, named):
        if leaves_its_folder(name):
            raise BenchError(
                f'{path}: "{name}" is outside the package. Move the file in, and give its name there.'
            )
    return manifest
