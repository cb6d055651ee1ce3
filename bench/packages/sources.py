"""Fetches the source given to `bench add`, which is an archive, a folder, a URL or a git repository."""

import os
import re
import subprocess
import zipfile
from collections.abc import Callable
from pathlib import Path

from bench.core.errors import BenchError
from bench.core.files import require_file
from bench.packages import archive
from bench.workloads.download import retrieve

_GIT_SECONDS = 600
# Git sets these inside a hook, where they would make our commands act on the user's own repository.
_OF_A_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY")
_GIT = re.compile(r"(?i)git\+.*|(git|ssh|file)://.*|[\w.-]+@[\w.-]+:.*|.*\.git/?")
_WEB = re.compile(r"(?i)https?://.*")


def bring(
    source: str, scratch: Path, ref: str | None, checksum: str | None, warn: Callable[[str], None]
) -> Path:
    """Returns a folder of the source's files, under `scratch` unless the source is a plain local folder."""
    is_git = bool(ref or _GIT.fullmatch(source)) and not os.path.isfile(source)
    # Name the folder after the source, because a package with no name takes its folder's name.
    last_word = re.split(r"[/\\:]", re.split(r"[?#]", source)[0].rstrip("/"))[-1]
    name = re.sub(r"(?i)(\.bench)?\.(zip|git)$", "", last_word)[:100].strip(".")
    folder = scratch / "source" / (name or "package")
    if checksum and (is_git or not _WEB.fullmatch(source)):
        raise BenchError(
            "--checksum is for an archive's URL. For a git repository, give its commit as --ref."
        )
    if is_git:
        _check_out(source, ref, folder)
        return folder
    if os.path.isdir(source):
        return Path(source)
    path = Path(source)
    if _WEB.fullmatch(source):
        path = scratch / "download"
        remedies = ("Try again, or get the file another way and add that.", "Check it and --checksum.")
        retrieve(source, checksum, path, archive.MAX_BYTES, *remedies)
    require_file(path, "package archive", archive.MAX_BYTES)
    if not zipfile.is_zipfile(path):
        raise BenchError(
            f"{source}: this is not a whole zip archive. Give what `bench pack` wrote, a package's folder, "
            "or a git repository as git+URL. For a .prototxt or an .onnx file, start with `bench new`."
        )
    folder.mkdir(parents=True)
    archive.unpack(path, folder, source, warn)
    return folder


def _check_out(source: str, ref: str | None, folder: Path) -> None:
    address = os.path.abspath(source) if os.path.isdir(source) else source.removeprefix("git+")
    # For safety, allow no transport that runs a command, no symbolic links and no submodules.
    environment = {key: value for key, value in os.environ.items() if key not in _OF_A_REPOSITORY}
    environment["GIT_ALLOW_PROTOCOL"] = "file:git:http:https:ssh"
    folder.mkdir(parents=True)
    for step in (
        ["init", "-q"],
        ["fetch", "-q", "--depth=1", "--", address, ref or "HEAD"],
        ["-c", "core.symlinks=false", "checkout", "-q", "FETCH_HEAD"],
    ):
        try:
            done = subprocess.run(
                ["git", *step], cwd=folder, env=environment, capture_output=True, timeout=_GIT_SECONDS
            )
        except FileNotFoundError:
            raise BenchError(f"{source}: git is not installed. Install it, or add an archive.") from None
        except subprocess.TimeoutExpired:
            raise BenchError(
                f"{source}: git took over {_GIT_SECONDS} s. Clone it, and add the folder."
            ) from None
        if done.returncode:
            cause = done.stderr.decode(errors="replace").strip().partition("\n")[0]
            raise BenchError(f"{source}: git could not get it ({cause}). Check the address and --ref.")
