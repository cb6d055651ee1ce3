"""workload.toml."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, with_config

from bench.errors import BenchError
from bench.files import read_toml
from bench.validation import IN_LOWER_CASE, IN_UPPER_CASE, require_format, validate

MANIFEST = "workload.toml"
FORMAT = 1


@with_config(extra="forbid")
@dataclass(frozen=True)
class Preprocessing:
    """A picture becomes the net's input by: resize, centre crop, less the mean, times the scale, over std."""

    resize: Annotated[Literal["squash", "short-side"], IN_LOWER_CASE] = "squash"
    size: tuple[int, int] = (256, 256)
    channels: Annotated[Literal["BGR", "RGB"], IN_UPPER_CASE] = "BGR"
    mean: tuple[float, ...] = ()
    scale: float = 1.0
    std: tuple[Annotated[float, Field(gt=0)], ...] = ()
    mean_file: str | None = None  # in place of the mean
    interpolation: Annotated[Literal["bilinear", "bicubic", "nearest", "lanczos"], IN_LOWER_CASE] = "bilinear"
    crop_rounding: Annotated[Literal["down", "nearest"], IN_LOWER_CASE] = "down"  # Caffe's, or torchvision's


@with_config(extra="forbid")
@dataclass(frozen=True)
class Published:
    """Accuracy as others measured it, in percent."""

    dataset: str
    source: str
    top1: float
    top5: float | None = None


@with_config(extra="forbid")
@dataclass(frozen=True)
class Weights:
    file: str | None = None  # in the package; used in place of seeded weights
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
    tags: tuple[str, ...] = ()
    preprocessing: Preprocessing | None = None
    published: Published | None = None
    weights: Weights = field(default_factory=Weights)


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    table = read_toml(path)
    require_format(table.get("format", FORMAT), FORMAT, path)
    manifest = validate(Manifest, table, str(path), "docs/workloads.md lists the keys.")
    mean_file = manifest.preprocessing.mean_file if manifest.preprocessing else None
    for name in filter(None, (manifest.definition, manifest.weights.file, mean_file)):
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise BenchError(
                f'{path}: "{name}" is outside the package. Move the file in, and give its name there.'
            )
    return manifest
