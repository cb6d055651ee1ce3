"""One JSON file for each result, written whole and never overwritten."""

import json
import os
import re
import secrets
import tempfile
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

from bench.errors import BenchError
from bench.files import MIB, StrPath, read_text, write_atomically
from bench.results.schema import SCHEMA, Result
from bench.validation import validate

DEFAULT_FOLDER = Path("results")
MAX_RESULT_BYTES = 64 * MIB


def prepare_folder(folder: Path, flag: str = "--out") -> None:
    """Fails now, rather than after a build of minutes."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise BenchError(
            f"{folder}: results cannot be written here ({error.strerror}). Change {flag}."
        ) from None


def new_stem(created: str, subject: str, device: str, *details: str) -> str:
    """A file's name that is safe whatever the names are, and that no other file has."""
    stamp = re.sub(r"\D", "", created)[:14]
    words = (stamp, subject[:60], device[:40], *details, secrets.token_hex(4))
    return re.sub(r"[^\w.-]", "_", "-".join(words), flags=re.ASCII)


def save_result(result: Result, folder: Path) -> Path:
    stem = new_stem(
        result.created, result.workload.name, result.device.name, result.precision, f"b{result.batch}"
    )
    text = json.dumps(result.to_dict(), indent=1, allow_nan=False)
    # Thousands of samples read better on one line. JSON strings hold no raw line break, so none can match.
    text = re.sub(r"\[\n[\d\s.,e+-]+\]", lambda numbers: "".join(numbers[0].split()), text)
    path = folder / f"{stem}.json"
    write_atomically(path, [f"{text}\n".encode()], durably=True)
    return path


def load_results(
    *paths: StrPath | Iterable[StrPath], on_skip: Callable[[str], None] = warnings.warn
) -> list[Result]:
    """Results from files and folders, oldest first. A bad file in a folder is named and skipped."""
    given = [Path(one) for path in paths for one in ([path] if isinstance(path, str | os.PathLike) else path)]
    by_file: dict[Path, list[Result]] = {}
    for path in given or [DEFAULT_FOLDER]:
        if not path.exists():
            raise BenchError(
                f"{path}: no such file or folder. `bench run` writes results, and --out says where."
            )
        for file in sorted(path.rglob("*.json")) if path.is_dir() else [path]:
            try:
                by_file[file.resolve()] = _read(file)
            except BenchError as error:
                if file == path:
                    raise
                on_skip(f"Skipped {error}")
    return sorted((result for results in by_file.values() for result in results), key=lambda r: r.created)


def _read(path: Path) -> list[Result]:
    """One result, or the list that `bench run --json` prints."""
    try:
        data = json.loads(read_text(path, "result file", MAX_RESULT_BYTES), parse_constant=_refuse)
    except (ValueError, RecursionError) as error:
        raise BenchError(f"{path}: not valid JSON ({error}). Restore it, or run the cell again.") from None
    entries = data if isinstance(data, list) else [data]
    for entry in entries:
        if not isinstance(entry, dict) or not isinstance(entry.get("schema"), int):
            raise BenchError(f"{path}: this is not a result. Give the files that `bench run` wrote.")
        if entry["schema"] > SCHEMA:
            raise BenchError(
                f"{path}: its format, {entry['schema']}, is newer than this release. Upgrade bench."
            )
    return [validate(Result, entry, str(path), "Restore it, or run the cell again.") for entry in entries]


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not a number")
