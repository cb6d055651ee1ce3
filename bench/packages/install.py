"""Implements `bench add` and `bench remove`."""

import os
import re
import shutil
import subprocess
import tempfile
import warnings
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from dataclasses import replace as changed
from pathlib import Path

from bench.core.errors import BenchError, did_you_mean
from bench.core.files import StrPath, require_file
from bench.frontends.table import frontend_for
from bench.packages import archive
from bench.packages.layout import Contents, contents_of, package_of, write_folder
from bench.workloads import catalog
from bench.workloads.download import retrieve
from bench.workloads.loading import load_workload
from bench.workloads.manifest import MANIFEST
from bench.workloads.package import Tags, read_package, with_tags

_GIT_SECONDS = 600
# Git sets these inside a hook, where they would make our commands act on the user's own repository.
_OF_A_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY")
_GIT = re.compile(r"(?i)git\+.*|(git|ssh|file)://.*|[\w.-]+@[\w.-]+:.*|.*\.git/?")
_WEB = re.compile(r"(?i)https?://.*")
_DEPTH = 3  # how deep to search for packages; a CK repository's archive has REPOSITORY/package/NAME
_LONGEST_FOLDER_NAME = 200


def _bring(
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


@dataclass(frozen=True)
class Added:
    name: str
    version: str
    sha256: str
    folder: Path
    was_there: bool


def add(
    source: StrPath,
    *,
    name: str | None = None,
    tags: Tags = (),
    ref: str | None = None,
    checksum: str | None = None,
    replace: bool = False,
    on_warning: Callable[[str], None] = warnings.warn,
    trust_code: bool = False,
) -> list[Added]:
    """Installs packages, as `bench add` does. Every package is loaded before any is installed."""
    given = os.fspath(source)
    with tempfile.TemporaryDirectory() as scratch:
        root = _bring(given, Path(scratch).resolve(), ref, checksum, on_warning)
        is_foreign = root != Path(given)
        try:
            folders = _chosen(root, tags, is_foreign)
            if name is not None and len(folders) > 1:
                raise BenchError(
                    f"{root}: it has {len(folders)} packages. For --name, choose one with --tags."
                )
            for folder in () if trust_code else folders:
                _refuse_code(folder)
            planned = [_plan(folder, name, replace) for folder in folders]
        except BenchError as error:
            raise BenchError(str(error).replace(str(root), given) if is_foreign else str(error)) from None
        if len({added.folder for added, _ in planned}) < len(planned):
            raise BenchError(f"{given}: two of its packages have one name. Choose one with --tags.")
        for added, contents in planned:
            if not added.was_there:
                _install(contents, added.folder)
    return [added for added, _ in planned]


def remove(name: str) -> None:
    """Deletes an added package, as `bench remove` does."""
    known = catalog.added()
    if name.lower() not in known:
        raise BenchError(
            f'"{name}" is not a package that was added.{did_you_mean(name.lower(), known)} See `bench list`.'
        )
    shutil.rmtree(known[name.lower()])


def _chosen(root: Path, tags: Tags, is_foreign: bool) -> list[Path]:
    found = {str(folder): read_package(folder) for folder in _packages_under(root, _DEPTH)}
    if not found:
        raise BenchError(
            f"{root}: it has no {MANIFEST} and no CK package with a Caffe net. `bench new` makes a package."
        )
    allowed = set(catalog.packages().values())
    for place, package in found.items():
        if is_foreign and not all(home in allowed or home.is_relative_to(root) for home in package.folders):
            raise BenchError(
                f"{place}: it extends a folder outside its source. Have it packed with `bench pack`."
            )
    return list(map(Path, with_tags({place: p.manifest.tags for place, p in found.items()}, tags)))


def _packages_under(folder: Path, depth: int) -> list[Path]:
    # Require a deploy file, as a CK repository also has library and data packages, and metadata at every
    # level.
    is_a_ck_net = catalog.is_package(folder) and any(folder.glob("*deploy*.prototxt"))
    if (folder / MANIFEST).is_file() or is_a_ck_net:
        return [folder]
    inside = sorted(folder.glob("[!.]*/")) if depth else []
    return [found for child in inside for found in _packages_under(child, depth - 1)]


def _refuse_code(folder: Path) -> None:
    package = read_package(folder)
    if frontend_for(package.definition).is_code(package.definition):
        raise BenchError(
            f"{folder}: its network is Python code ({package.manifest.definition}), which can do anything on "
            "this machine. Nothing was run or installed. If you trust its author, add --trust-code."
        )


def _plan(folder: Path, name: str | None, may_replace: bool) -> tuple[Added, Contents]:
    workload = load_workload(folder.absolute())
    name = (workload.name if name is None else name).strip()
    target = catalog.place_for(name)
    if name[:1] in ".-" or not name.isprintable() or len(target.name) > _LONGEST_FOLDER_NAME:
        raise BenchError(f'{folder}: "{name[:80]}" cannot be used as a name. Choose another with --name.')
    workload = changed(workload, name=name)
    package = package_of(workload)
    there = (catalog.added() | catalog.built_ins()).get(name.lower())
    is_built_in = name.lower() in catalog.built_ins()
    was_there = bool(there) and (is_built_in or not may_replace)
    if there and was_there and read_package(there).sha256 != package.sha256:
        remedy = "Add it with --name NAME" + ("" if is_built_in else ", or in its place with --replace")
        raise BenchError(f'{folder}: another package is already called "{name}". {remedy}.')
    added = Added(name, package.manifest.version, package.sha256, there or target, was_there)
    return added, contents_of(workload)


def _install(contents: Contents, target: Path) -> None:
    """Writes the package to a scratch folder and then renames it, so that it is never partly installed."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as scratch:
        write_folder(contents, Path(scratch, "new"))
        if target.exists():
            target.rename(Path(scratch, "old"))
        Path(scratch, "new").rename(target)
