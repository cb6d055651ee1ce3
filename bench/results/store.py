"""Saves and loads results. Each result is one JSON file, written atomically and never overwritten."""

import json
import os
import re
import secrets
import tempfile
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from bench.core.errors import BenchError
from bench.core.files import MIB, StrPath, read_json, write_atomically
from bench.core.validation import validate
from bench.results import diagnosis, sweep
from bench.results.schema import SCHEMA, Result

DEFAULT_FOLDER = Path("results")
MAX_RESULT_BYTES = 256 * MIB  # large, because a JSON report holds many results
REPORT_FORMAT = 1
Sources = StrPath | Result | Iterable[StrPath | Result]
T = TypeVar("T", Result, sweep.Sweep, diagnosis.Diagnosis)

_FORMATS = {Result: SCHEMA, sweep.Sweep: sweep.SCHEMA, diagnosis.Diagnosis: diagnosis.SCHEMA}
_REMEDY = "Restore it, or run the cell again."
_OUR_NAME = re.compile(r"\d{14}-")


class UnreadResult(str):
    """Says why a file that may be a result was skipped. For another program's file, the message is plain."""


class _Foreign(BenchError):
    """The file is sound, but another program wrote it."""


def prepare_folder(folder: Path, flag: str = "--out") -> None:
    """Creates the folder and checks that it is writable, so that a run fails before a long build."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise BenchError(
            f"{folder}: results cannot be written here ({error.strerror}). Change {flag}."
        ) from None


def new_stem(created: str, subject: str, device: str, *details: str) -> str:
    """Returns a unique file name, with no extension, that is safe whatever the given names contain."""
    stamp = re.sub(r"\D", "", created)[:14]
    words = (stamp, subject[:60], device[:40], *details, secrets.token_hex(4))
    return re.sub(r"[^\w.-]", "_", "-".join(words), flags=re.ASCII)


def save_result(result: Result, folder: Path) -> Path:
    stem = new_stem(
        result.created, result.workload.name, result.device.name, result.precision, f"b{result.batch}"
    )
    text = json.dumps(result.to_dict(), indent=1, allow_nan=False)
    # Put each list of numbers on one line, as there may be thousands of samples. The pattern cannot match
    # inside a JSON string, which never holds a raw line break.
    text = re.sub(r"\[\n[\d\s.,e+-]+\]", lambda numbers: "".join(numbers[0].split()), text)
    path = folder / f"{stem}.json"
    write_atomically(path, [f"{text}\n".encode()], durably=True)
    object.__setattr__(result, "file", path)
    return path


def load_results(
    *paths: StrPath | Iterable[StrPath], on_skip: Callable[[str], None] = warnings.warn
) -> list[Result]:
    """Loads results from files and folders, oldest first. A bad file in a folder is reported and skipped."""
    given = [Path(one) for path in paths for one in ([path] if isinstance(path, str | os.PathLike) else path)]
    return _load(Result, ".json", given or [DEFAULT_FOLDER], on_skip)


@dataclass(frozen=True)
class Stored:
    results: list[Result]
    sweeps: list[sweep.Sweep]
    diagnoses: list[diagnosis.Diagnosis]


def gather(sources: Sources, on_skip: Callable[[str], None]) -> Stored:
    """Loads the results, sweeps and diagnoses in `sources`, oldest first. Duplicate results count once."""
    given = as_list(sources)
    paths = paths_in(given)
    others = [path for path in paths if path.is_dir() or path.suffix not in (sweep.SUFFIX, diagnosis.SUFFIX)]
    sweeps = [path for path in paths if path.is_dir() or path.suffix == sweep.SUFFIX]
    diagnoses = [path for path in paths if path.is_dir() or path.suffix == diagnosis.SUFFIX]
    results = [item for item in given if isinstance(item, Result)] + _load(Result, ".json", others, on_skip)
    return Stored(
        _distinct(results),
        _load(sweep.Sweep, sweep.SUFFIX, sweeps, on_skip),
        _load(diagnosis.Diagnosis, diagnosis.SUFFIX, diagnoses, on_skip),
    )


def results_in(sources: Sources, on_skip: Callable[[str], None]) -> list[Result]:
    """Returns the results that `gather` finds, and raises an error if there are none."""
    found = gather(sources, on_skip).results
    if not found:
        raise nothing_in(sources)
    return found


def results_beside(file: Path | None, sources: Sources | None) -> tuple[list[Result], list[str]]:
    """Returns the results of `sources`, or else of the usual folder, and those beside a result's file.

    It also says why each file among them that may be a result could not be read.
    """
    if sources is None:
        sources = [DEFAULT_FOLDER] if DEFAULT_FOLDER.is_dir() else []
    given, skipped = as_list(sources), list[str]()
    found = [item for item in given if isinstance(item, Result)]
    found += _load(Result, ".json", paths_in(given), skipped.append)
    unread: list[str] = [message for message in skipped if isinstance(message, UnreadResult)]
    if file and not any(file.parent.resolve().is_relative_to(path.resolve()) for path in paths_in(given)):
        for path in sorted(file.parent.glob("*.json")):
            try:
                found += _read(Result, path)
            except BenchError as error:
                if _OUR_NAME.match(path.name):
                    unread.append(f"Skipped {error}")
    return _distinct(found), unread


def nothing_in(sources: Sources) -> BenchError:
    places = ", ".join(map(str, as_list(sources))) or "the list"
    return BenchError(f"There are no results in {places}. Run `bench run` first.")


def paths_in(sources: Sources) -> list[Path]:
    return [Path(item) for item in as_list(sources) if not isinstance(item, Result)]


def as_list(sources: Sources) -> list[StrPath | Result]:
    return [sources] if isinstance(sources, str | os.PathLike | Result) else list(sources)


def _distinct(results: list[Result]) -> list[Result]:
    alike: dict[tuple[object, ...], list[Result]] = {}
    for result in sorted(results, key=lambda r: r.created):
        key = (result.created, result.workload.title, result.device.name, result.precision, result.batch)
        if result not in alike.setdefault(key, []):
            alike[key].append(result)
    return [result for group in alike.values() for result in group]


def _load(kind: type[T], suffix: str, paths: Iterable[Path], on_skip: Callable[[str], None]) -> list[T]:
    by_file: dict[Path, list[T]] = {}
    for path in paths:
        if not path.exists():
            raise BenchError(
                f"{path}: no such file or folder. `bench run` writes results, and --out says where."
            )
        for file in sorted(path.rglob(f"*{suffix}")) if path.is_dir() else [path]:
            try:
                by_file[file.resolve()] = _read(kind, file)
            except BenchError as error:
                if file == path:
                    raise
                message = f"Skipped {error}"
                on_skip(message if isinstance(error, _Foreign) else UnreadResult(message))
    return sorted((entry for entries in by_file.values() for entry in entries), key=lambda r: r.created)


def _read(kind: type[T], path: Path) -> list[T]:
    """Reads a file that holds one entry, the list that `--json` prints, or a JSON report."""
    data = read_json(path, "result file", MAX_RESULT_BYTES, _REMEDY)
    if isinstance(data, dict) and isinstance(data.get("report"), int) and "results" in data:
        _require_readable(data["report"], REPORT_FORMAT, path)
        data = data["results"]
    entries = data if isinstance(data, list) else [data]
    for entry in entries:
        if not isinstance(entry, dict) or not isinstance(entry.get("schema"), int):
            problem = BenchError if _OUR_NAME.match(path.name) else _Foreign
            raise problem(f"{path}: this is not a result. Give the files that `bench run` wrote.")
        _require_readable(entry["schema"], _FORMATS[kind], path)
    found = [validate(kind, entry, str(path), _REMEDY) for entry in entries]
    if isinstance(data, dict) and isinstance(found[0], Result):
        object.__setattr__(found[0], "file", path)
    return found


def _require_readable(found: int, readable: int, path: Path) -> None:
    if found > readable:
        raise BenchError(f"{path}: its format, {found}, is newer than this release. Upgrade bench.")
