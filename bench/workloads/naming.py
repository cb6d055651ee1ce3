"""Chooses a network's name when neither a package nor --name gives it."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

from bench.core.errors import BenchError
from bench.core.files import file_sha256
from bench.core.homes import name_of_folder, without_homes
from bench.frontends.torch.naming import name_in
from bench.workloads.catalog import built_ins, is_package
from bench.workloads.workload import Workload

_GENERIC_STEMS = ("deploy", "model", "net", "train_val", "test")
_GENERIC_FOLDERS = ("onnx", "caffe", "model", "models", "weights", "export", "exported", "checkpoints")
MAX_NAME = 200


def name_of(path: Path) -> str:
    """Returns a name for the network at `path`, which never equals a built-in's name.

    A file with a generic name, such as model.onnx, is named after the nearest folder with a specific name.
    """
    if found := None if is_package(path) else name_in(str(path)):
        if not found.file:
            return found.text if found.kind == "object" else f"{found.kind}:{found.text}"
        if found.kind == "function":
            return path.name
        path = found.file.parent if found.kind == "folder" else path
    path = Path(os.path.abspath(path))
    name = path.name if path.is_dir() else path.stem
    if (folder := _telling_folder(path)) and name_of_folder(folder) != "~":
        # Do not use the name of the current git checkout, because it can differ in each CI job.
        is_our_checkout = (folder / ".git").exists() and Path.cwd().is_relative_to(folder)
        name = name if is_our_checkout else folder.name or name
    return f"{name_of_folder(path.parent)}/{path.name}" if name.lower() in built_ins() else name


def is_named_by_the_working_folder(path: Path) -> bool:
    """Returns whether `name_of` gives another name when it is called from outside a git checkout."""
    folder = _telling_folder(Path(os.path.abspath(path)))
    return bool(folder and (folder / ".git").exists())


def _telling_folder(path: Path) -> Path | None:
    if path.is_dir() or path.stem.lower() not in _GENERIC_STEMS:
        return None
    return next(f for f in path.parents if f.name.lower() not in _GENERIC_FOLDERS and not f.name.isdigit())


def renamed(workload: Workload, name: str) -> Workload:
    if not name.strip() or len(name) > MAX_NAME or not name.isprintable():
        raise BenchError(f"--name is {name[:MAX_NAME]!r}. Give 1 to {MAX_NAME} printable characters.")
    return replace(workload, name=name.strip(), arguments=(*workload.arguments, f"--name={name}"))


def told_apart(workloads: Sequence[Workload]) -> list[Workload]:
    """Renames different networks that share a name, using enough of their paths to tell them apart."""
    named = []
    for workload in workloads:
        place = _place(workload)
        namesakes = (other for other in workloads if other.name == workload.name and _place(other) != place)
        if others := [_place(other) for other in namesakes if other.net_sha256 != workload.net_sha256]:
            depth = next(n for n in count(1) if all(other[-n:] != place[-n:] for other in others))
            workload = renamed(workload, Path(*place[-depth:]).as_posix()[-MAX_NAME:])
        named.append(workload)
    return _numbered(named)


def _numbered(workloads: list[Workload]) -> list[Workload]:
    """Numbers the networks that their paths cannot tell apart, or the last would count as the newest version.

    They are modules of one class, or runs of a study whose weights are in files of one name.
    """
    names = Counter(workload.name for workload in workloads)
    seen: dict[object, list[object]] = {}
    for index, workload in enumerate(workloads):
        if names[workload.name] == 1:
            continue
        source = workload.source
        weights = workload.weights and file_sha256(workload.weights)
        identity = id(source.module), weights, source.options.stages, source.loading.further
        namesakes = seen.setdefault((workload.name, workload.weights and workload.weights.name), [])
        if identity not in namesakes:
            namesakes.append(identity)
        if number := namesakes.index(identity):
            workloads[index] = renamed(workload, f"{workload.name}-{number + 1}")
    return workloads


def _place(workload: Workload) -> tuple[str, ...]:
    return Path(without_homes(os.path.abspath(workload.folder or workload.definition))).parts
