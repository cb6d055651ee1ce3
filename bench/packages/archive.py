"""Writes and unpacks a package's zip archive, which has a checksum for each file in it."""

import hashlib
import re
import shutil
import stat
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from bench.core.errors import BenchError
from bench.core.files import MIB, file_sha256, leaves_its_folder, read_text, replacing
from bench.core.notices import Warn
from bench.packages.layout import Contents

SUFFIX = ".bench.zip"
CHECKSUMS = "SHA256SUMS"
MAX_BYTES = 4096 * MIB
MAX_FILES = 10_000
_AGAIN = "Nothing was installed. Get it again, or have it packed again."
_MAX_DEPTH = 32
_DESKTOP_LITTER = ("__MACOSX", ".DS_Store", "Thumbs.db")


def write_archive(contents: Contents, target: Path) -> None:
    """Writes a reproducible archive: the same contents always give the same bytes."""
    names = sorted(contents)
    sums = "".join(f"{_sha256(contents[name])}  {name}\n" for name in names)
    with replacing(target) as file, zipfile.ZipFile(file, "w") as archive:
        for name, content in [(CHECKSUMS, sums.encode()), *((name, contents[name]) for name in names)]:
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (stat.S_IFREG | 0o644) << 16
            if isinstance(content, bytes):
                archive.writestr(entry, content)
                continue
            entry.file_size = content.stat().st_size  # left uncompressed, as weights hardly compress
            with content.open("rb") as source, archive.open(entry, "w") as sink:
                shutil.copyfileobj(source, sink)


def _sha256(content: Path | bytes) -> str:
    return hashlib.sha256(content).hexdigest() if isinstance(content, bytes) else file_sha256(content)


def unpack(path: Path, folder: Path, place: str, warn: Callable[[str], None]) -> None:
    """Extracts an archive into an empty scratch folder, and verifies its checksums.

    `place` is the archive's path or URL as the user gave it, for use in messages.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            entries = [e for e in archive.infolist() if not set(_parts(e)).intersection(_DESKTOP_LITTER)]
            _require_harmless(entries, place)
            archive.extractall(folder, entries)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError) as error:
        raise BenchError(
            f"{place}: this archive is damaged, or its checksum is wrong ({error}). {_AGAIN}"
        ) from None
    lists = sorted(folder.rglob(CHECKSUMS))
    for sums in lists:
        _verify(sums, place)
    if not lists:
        warn(Warn.NO_CHECKSUMS(place=place, name=CHECKSUMS))


def _parts(entry: zipfile.ZipInfo) -> tuple[str, ...]:
    return PurePosixPath(entry.filename).parts


def _require_harmless(entries: list[zipfile.ZipInfo], place: str) -> None:
    if len(entries) > MAX_FILES or sum(entry.file_size for entry in entries) > MAX_BYTES:
        raise BenchError(
            f"{place}: it unpacks to more than the limit of {MAX_BYTES // MIB:,} MiB or {MAX_FILES:,} files. "
            "Nothing was installed. Pack the weights' address in place of the weights."
        )
    seen: set[tuple[str, ...]] = set()
    for entry in entries:
        problems = {
            "leaves its folder": leaves_its_folder(entry.filename),
            "is a link": stat.S_ISLNK(entry.external_attr >> 16),
            f"is more than {_MAX_DEPTH} folders deep": len(_parts(entry)) > _MAX_DEPTH,
            "is there twice": _parts(entry) in seen,
            # zipfile puts no limit on the output size when it decompresses other methods.
            "is not stored or deflated": entry.compress_type
            not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED),
        }
        for problem in filter(problems.get, problems):
            raise BenchError(f'{place}: its entry "{entry.filename[:200]}" {problem}. {_AGAIN}')
        seen.add(_parts(entry))


def _verify(sums: Path, place: str) -> None:
    lines = re.findall(r"(?m)^([0-9a-fA-F]{64}) [ *](.+)$", read_text(sums, "list of checksums", 4 * MIB))
    listed = {name: digest.lower() for digest, name in lines}
    files = (path for path in sums.parent.rglob("*") if path.is_file() and path != sums)
    found = {path.relative_to(sums.parent).as_posix(): file_sha256(path) for path in files}
    for name in sorted(listed.keys() | found.keys()):
        if listed.get(name) != found.get(name):
            problem = "has the wrong checksum" if name in listed else "has no checksum"
            raise BenchError(f'{place}: "{name}" {problem if name in found else "is missing"}. {_AGAIN}')
