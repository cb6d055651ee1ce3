"""Reads and writes study files. Their keys are the keywords of `bench.run`."""

import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import tomlkit

from bench.core.errors import BenchError, did_you_mean
from bench.core.files import StrPath, read_toml, require_no_input, write_atomically
from bench.core.homes import shortened, without_homes
from bench.core.keywords import BadValue, Keywords, distinct
from bench.core.options import PRECISIONS
from bench.core.validation import require_format
from bench.data.recipe import PRESETS, Preprocessing
from bench.devices.config import FILE_NAME
from bench.frontends.pipelines import Pipeline
from bench.frontends.torch.naming import is_module
from bench.inputs.given import names_a_file, split_entry
from bench.results.schema import SEEDED
from bench.study.model import Study
from bench.workloads.catalog import built_ins, find_package, is_package, packages
from bench.workloads.locating import TRAINED
from bench.workloads.manifest import MANIFEST
from bench.workloads.naming import is_named_by_the_working_folder
from bench.workloads.workload import Workload

FORMAT = 1
MAX_RUNS = 1000
Move = Callable[[str], str]  # gives the path by which a file is reached from another folder


def studies_of(workloads: Any, keywords: Keywords) -> list[Study]:
    """Returns the study of these keywords or, for a study file, its runs with the keywords over them."""
    is_one = isinstance(workloads, str | os.PathLike | Workload | Pipeline) or is_module(workloads)
    wanted = (workloads,) if is_one else tuple(workloads)
    files = [Path(one) for one in wanted if isinstance(one, str | os.PathLike) and _is_a_study(Path(one))]
    # A shell splits --batch 1 .. 8 into a size and two workloads.
    if re.search(r"(^| )(\.\.+|…) ?\d+(\.|…| |$)", " ".join(one for one in wanted if isinstance(one, str))):
        raise BenchError("A range has spaces in it, so its parts read as workloads. Write it as in 1..8..32.")
    if not files:
        return [Study.of(keywords).but(workloads=wanted)]
    if len(wanted) > 1:
        raise BenchError(f"{files[0]}: a study names its own workloads. Give it alone, or add a run to it.")
    return _read(files[0], {keyword: value for keyword, value in keywords.items() if value is not None})


def _is_a_study(path: Path) -> bool:
    return path.suffix.lower() == ".toml" and path.name != MANIFEST and not os.path.isdir(path)


def _read(path: Path, given: Keywords) -> list[Study]:
    # The names of inputs keep their letter case.
    top = _normalised(read_toml(path, keeps_case=True), str(path))
    require_format(top.pop("format", FORMAT), FORMAT, path)
    runs = top.pop("runs", None)
    if not (top or runs):
        raise BenchError(f'{path}: this study is empty. Start it with a line like workloads = ["alexnet"].')
    top = _checked(top, str(path), path.parent)
    if runs is None:
        return [_study(top, given, str(path), path)]
    if not (isinstance(runs, list) and 0 < len(runs) <= MAX_RUNS and all(isinstance(r, dict) for r in runs)):
        raise BenchError(
            f"{path}: start each run with the line [[runs]], and give 1 to {MAX_RUNS:,} of them."
        )
    studies = []
    for number, run in enumerate(runs, 1):
        place = f"{path}, run {number}"
        studies.append(
            _study(top | _checked(_normalised(run, place), place, path.parent), given, place, path)
        )
    return studies


def _normalised(table: Keywords, place: str) -> Keywords:
    found: Keywords = {}
    for key, value in table.items():
        if (keyword := key.lower().replace("-", "_")) in found:
            raise BenchError(f'{place}: "{key}" appears twice, in different spellings. Keep one.')
        found[keyword] = value
    return found


def _checked(table: Keywords, place: str, folder: Path) -> Keywords:
    """Refuses any unknown key, and returns the table with its paths as seen from the working folder."""
    known = ["workloads", *Study.declared()]
    for key, value in table.items():
        if key == "runs":
            raise BenchError(f"{place}: a run cannot hold runs. Start each with the line [[runs]].")
        if key not in known:
            raise BenchError(f'{place}: there is no key "{key}".{_hint(key, known)} See `bench run --help`.')
        if key in ("workloads", "reference", "inputs") and not _holds_texts(key, value):
            raise BenchError(f'{place}: "{key}" takes names or paths. Put each in quotes.')
    if isinstance(steps := table.get("preprocessing"), dict):
        table = table | {"preprocessing": _normalised(steps, place)}
    return _with_paths(table, folder, lambda text: str(folder / os.path.expanduser(text)))


def _holds_texts(key: str, value: Any) -> bool:
    if isinstance(value, list) and key != "reference":
        return all(isinstance(one, str) for one in value)
    return isinstance(value, str) or (isinstance(value, dict) and key == "inputs")


def _hint(key: str, known: Collection[str]) -> str:
    if key in PRECISIONS:
        return f' Did you mean precisions = ["{key}"]?'
    if key in Preprocessing.__annotations__:
        return f' Did you mean "preprocessing.{key}"?'
    by_flag = {own.flag.lstrip("-").replace("-", "_"): keyword for keyword, own in Study.declared().items()}
    return did_you_mean(by_flag.get(key, key), [*known, "runs"])


def _study(own: Keywords, given: Keywords, place: str, path: Path) -> Study:
    # An empty text takes back what the top of the file gives.
    keywords = {keyword: value for keyword, value in own.items() if value != ""} | given
    if isinstance(own.get("preprocessing"), dict) and given.get("preprocessing"):
        keywords["preprocessing"] = own["preprocessing"] | given["preprocessing"]  # each step is a flag
    try:
        study = Study.of(keywords)
    except BenchError as error:
        if isinstance(error, BadValue) and error.keyword in given:
            raise
        key = f', key "{error.keyword}"' if isinstance(error, BadValue) else ""
        raise BenchError(f"{place}{key}: {error}") from None
    workloads = distinct(keywords.get("workloads", ()))
    if any(_is_a_study(Path(one)) for one in workloads):
        raise BenchError(f"{place}: a study cannot name another study. Copy its keys into a run.")
    return study.but(workloads=workloads, file=path)


def save_study(path: StrPath, runs: Sequence[tuple[Study, Sequence[Workload]]]) -> None:
    """Writes the studies, each with the workloads that it loaded, so that they run alike from any folder."""
    path = Path(path)
    if not _is_a_study(path) or path.name == FILE_NAME:
        raise BenchError(
            f"--save-study is {path}. Give a name of its own that ends in .toml, such as study.toml."
        )
    tables: list[Keywords] = []
    for study, workloads in runs:
        require_no_input(
            path, [study.file, *(file for one in workloads for file in one.files)], "--save-study"
        )
        tables += (
            _with_paths(table, Path(), partial(_from, path.parent)) for table in _tables(study, workloads)
        )
    shared = {key: value for key, value in tables[0].items() if all(own.get(key) == value for own in tables)}
    rests = [{key: value for key, value in table.items() if key not in shared} for table in tables]
    document = shared | {"runs": rests} if len(tables) > 1 else shared
    write_atomically(path, [tomlkit.dumps(document).encode(errors="replace")])


def _tables(study: Study, workloads: Sequence[Workload]) -> list[Keywords]:
    # Whether to resume belongs to one command, and the workloads below include those that the tags chose.
    table = {key: _plain(value) for key, value in study.keywords.items() if key not in ("resume", "tags")}
    for workload in study.workloads:
        _plain(workload)
    pins = {given: pinned for workload in workloads for given, pinned in workload.pins.items()}
    table |= {key: pins.get(table[key], table[key]) for key in ("reference", "preprocess") if key in table}
    names = {workload.arguments[0]: workload.name for workload in workloads}
    if not any(is_named_by_the_working_folder(workload.definition) for workload in workloads):
        return [{"workloads": list(names)} | table]
    return [{"workloads": [given], "name": name} | table for given, name in names.items()]


def _plain(value: Any) -> Any:
    """Returns a value in the types that TOML has."""
    if isinstance(value, Mapping):
        return {key: _plain(own) for key, own in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not isinstance(value, str | int | float):
        raise BenchError(
            f"A study file cannot hold a {type(value).__name__}. Save it to a file, and give its path."
        )
    return value


def _from(folder: Path, path: str) -> str:
    """Returns a path relative to a folder, or from ~ if that would spell out a home folder."""
    # Links are followed up to the last part only, since a network and a data set are named by that part.
    parent, name = os.path.split(os.path.abspath(path))
    whole = os.path.join(os.path.realpath(parent), name)
    relative = os.path.relpath(whole, os.path.realpath(folder))
    return relative if without_homes(relative) == relative else shortened(whole)


def _with_paths(table: Keywords, folder: Path, move: Move) -> Keywords:
    """Returns the keywords with each path moved. `folder` is where the paths now start from."""

    def always(text: str) -> str:
        return text and move(text)

    def unless_a_name(names: Collection[str]) -> Move:
        return lambda text: _as_a_path(move(text), names) if _is_a_path(text, folder, names) else text

    def network(text: str) -> str:
        prefix, _, rest = text.partition(":")
        if prefix.lower() == "hf" and rest and os.path.isdir(folder / rest):
            return f"{prefix}:{move(rest)}"
        if text.lower() in built_ins():
            return text
        name, at, revision = text.rpartition("@")
        if at and (is_package(folder / name) or name.lower() in packages()):
            return f"{network(name)}@{revision}"
        package = find_package(text, folder)
        if package and package != find_package(text):  # the working folder has something of that name
            return str(package)
        return unless_a_name(packages())(text)

    def input_entry(text: str) -> str:
        name, spec = split_entry(text)
        return f"{name}={move(spec)}".removeprefix("=") if names_a_file(spec) else text

    moves: dict[str, Move] = {
        keyword: always for keyword, own in Study.declared().items() if own.kind is Path
    }
    moves |= {
        "workloads": network,
        "reference": network,
        "weights": unless_a_name([TRAINED, SEEDED]),
        "preprocess": lambda text: network(text) if ":" in text else unless_a_name(PRESETS)(text),
        "inputs": input_entry,
    }
    moved = {key: _each_text(value, moves[key]) if key in moves else value for key, value in table.items()}
    if isinstance(steps := table.get("preprocessing"), dict):
        files = {
            key: _each_text(steps[key], unless_a_name(())) for key in steps.keys() & {"mean", "mean_file"}
        }
        moved["preprocessing"] = steps | files
    return moved


def _is_a_path(text: str, folder: Path, names: Collection[str]) -> bool:
    # FILE.py:FUNCTION and FILE:KEY name a part of a file.
    starts = [start for start in (text, text.rpartition(":")[0]) if start]
    if any(os.path.exists(folder / os.path.expanduser(start)) for start in starts):
        return True
    if text.lower() in names or re.match(r"\w+:|[][\d\s.,;()eE+-]*$", text):
        return False
    # A missing file stays a path, so that one of the same name in the working folder is not taken for it.
    return bool(re.search(r"/|\.[A-Za-z]", text)) or os.path.exists(text)


def _as_a_path(text: str, names: Collection[str]) -> str:
    return f"./{text}" if text.lower() in names else text


def _each_text(value: Any, change: Move) -> Any:
    if isinstance(value, dict):
        return {key: _each_text(own, change) for key, own in value.items()}
    if isinstance(value, list):
        return [_each_text(own, change) for own in value]
    return change(value) if isinstance(value, str) else value
