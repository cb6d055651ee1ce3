"""Converts the metadata of a Collective Knowledge (CK) model package to a manifest table.

The package's scripts are never read or run.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench.core.errors import BenchError
from bench.core.files import MIB, leaves_its_folder, read_json
from bench.core.validation import validate
from bench.frontends.caffe.definition import placeholders
from bench.workloads.catalog import CK_META
from bench.workloads.manifest import Text

_REMEDY = "Restore it from its CK repository."


@dataclass(frozen=True)
class _Template:
    template: str | None = None
    substitute: dict[str, Text] = field(default_factory=dict)


@dataclass(frozen=True)
class _Params:
    deploy: _Template = field(default_factory=_Template)


@dataclass(frozen=True)
class _Download:
    MODEL_URL: str | None = None
    MODEL_HASH_CALCULATOR: str = "sha1sum"
    MODEL_HASH_REF: str | None = None


@dataclass(frozen=True)
class _Customize:
    version: Text = "1"
    deploy_file: str = "deploy.prototxt"
    file_with_weights: str | None = None
    file_mean_bin: str | None = None
    install_env: _Download = field(default_factory=_Download)
    params: _Params = field(default_factory=_Params)


@dataclass(frozen=True)
class _Features:
    """The published accuracies as fractions, with 0 where CK gives no value."""

    accuracy: float = 0
    accuracy_top5: float = 0


@dataclass(frozen=True)
class _Meta:
    customize: _Customize = field(default_factory=_Customize)
    features: _Features = field(default_factory=_Features)
    tags: list[str] = field(default_factory=list)
    package_extra_name: str = ""


def read_ck_table(folder: Path) -> dict[str, Any]:
    path = folder / CK_META
    meta = validate(_Meta, read_json(path, "CK meta.json", MIB, _REMEDY), str(path), _REMEDY)
    custom, deploy = meta.customize, meta.customize.params.deploy
    definition = deploy.template or custom.deploy_file
    if not _holds(folder, definition):
        raise BenchError(f'{folder}: this CK package has no "{definition}". Give one that holds a Caffe net.')
    # CK allows substitutions that the template does not use, so those are dropped.
    used = placeholders(folder / definition)
    table: dict[str, Any] = {
        "name": folder.resolve().name,
        "version": custom.version,
        "definition": definition,
        "description": f"From CK{meta.package_extra_name}",
        "tags": meta.tags,
        "parameters": {key.lower(): value for key, value in deploy.substitute.items() if key.lower() in used},
        "weights": _weights(folder, custom),
    }
    if _holds(folder, custom.file_mean_bin):
        table["preprocessing"] = {"mean_file": custom.file_mean_bin}
    if meta.features.accuracy:
        top1 = round(100 * meta.features.accuracy, 4) or None
        top5 = round(100 * meta.features.accuracy_top5, 4) or None
        table["published"] = {"dataset": "not named", "source": "its CK package", "top1": top1, "top5": top5}
    return table


def _weights(folder: Path, custom: _Customize) -> dict[str, str | None]:
    download = custom.install_env
    algorithm = download.MODEL_HASH_CALCULATOR.lower().removesuffix("sum")
    return {
        "file": custom.file_with_weights if _holds(folder, custom.file_with_weights) else None,
        "url": download.MODEL_URL,
        "checksum": f"{algorithm}:{download.MODEL_HASH_REF}" if download.MODEL_HASH_REF else None,
    }


def _holds(folder: Path, name: str | None) -> bool:
    return name is not None and not leaves_its_folder(name) and (folder / name).is_file()
