"""Recognises an engine file that was built elsewhere, and reads what `bench engine` wrote beside it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from pydantic import Field

from bench.core.errors import BenchError
from bench.core.files import MIB, file_sha256, read_json, require_file
from bench.core.options import PRECISIONS
from bench.core.validation import validate

SUFFIXES = (".engine", ".plan", ".trt", ".blob")
MANIFEST = "engine.json"
MAX_BYTES = 16 * 1024 * MIB


@dataclass(frozen=True)
class EngineFile:
    path: Path
    sha256: str
    precision: str | None = None  # these two are known if the engine came from `bench engine`
    batch: int | None = None
    warning: str | None = None
    input_scales: dict[str, float] = field(default_factory=dict, hash=False)  # of its INT8 inputs

    @property
    def file_type(self) -> str:
        return self.path.suffix.lower().removeprefix(".")


@dataclass(frozen=True)
class _Manifest:
    sha256: str
    precision: str
    batch: int
    input_scales: dict[str, Annotated[float, Field(gt=0, lt=1e30)]] = field(default_factory=dict)


def is_engine(given: str) -> bool:
    return given.lower().endswith(SUFFIXES) and not Path(given).is_dir()


def read_engine(path: Path) -> EngineFile:
    require_file(path, "engine file", MAX_BYTES)
    if not path.stat().st_size:
        raise BenchError(f"{path}: this file is empty. Build or copy the engine again.")
    sha256, manifest = file_sha256(path), path.with_name(MANIFEST)
    if not manifest.exists():
        return EngineFile(path, sha256)
    remedy = "It is ignored, so give the engine's precision and --batch yourself."
    try:
        known = validate(_Manifest, read_json(manifest, "manifest", MIB, remedy), str(manifest), remedy)
    except BenchError as error:  # no reason to stop, since a file of that name may be anyone's
        return EngineFile(path, sha256, warning=str(error))
    if known.sha256 == sha256 and known.precision in PRECISIONS and known.batch > 0:
        return EngineFile(path, sha256, known.precision, known.batch, None, known.input_scales)
    return EngineFile(path, sha256, warning=f"{manifest} does not describe this engine. {remedy}")
