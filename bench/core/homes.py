"""Keeps home folders, which name their owners, out of the files that users share."""

import os
import re
import shlex
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path

# These flags take names, which may look like paths, or paths on another machine.
_NOT_HOST_PATHS = ("--keep-fp32", "--keep-fp16", "--output", "--stage", "--option", "--label", "--device")


def without_homes(text: str) -> str:
    """Writes ~ for this user's home folder, and for anyone's on Linux or macOS."""
    return _homes(os.path.expanduser("~")).sub("~", text) if "/" in text else text


@cache
def _homes(own: str) -> re.Pattern[str]:
    ours = sorted({own.strip("/"), os.path.realpath(own).strip("/")} - {""}, key=len, reverse=True)
    starts = [rf"(?:/|(?:\.\./)+){re.escape(home)}" for home in ours]
    starts.append(r"/(?:(?:var/|export/)?home/[\w.@-]*\w|Users/[\w.@-]*\w|root(?=/))")
    return re.compile(rf"(?<![\w.~/-])(?:{'|'.join(starts)})(?![\w@-]|\.\w)")


def name_of_folder(folder: Path) -> str:
    return without_homes(os.path.abspath(folder)).rpartition("/")[2]


def shortened(path: str | os.PathLike[str]) -> str:
    """Makes an absolute path start with ~ if it is in this user's home folder, and otherwise relative."""
    if not os.path.isabs(path):
        return os.fspath(path)
    whole, home = Path(os.path.abspath(path)), Path(os.path.expanduser("~"))
    for folder in (home, home.resolve()):
        if folder.name and whole.is_relative_to(folder):
            return str("~" / whole.relative_to(folder))
    return os.path.relpath(whole)


def recorded_command(words: Sequence[str]) -> str:
    """Joins a command's words, with each path of this machine shortened. `with_homes` undoes that."""
    recorded = list(words[:1])
    for flag, word in pairwise(words):
        start, value = _split(word)
        # A module is given as FILE.py:FUNCTION.
        is_a_path = os.path.isabs(value) and any(map(os.path.exists, (value, value.rpartition(":")[0])))
        is_a_path = is_a_path or (flag == "--save-outputs" and os.path.isabs(value))
        recorded.append(start + shortened(value) if is_a_path and flag not in _NOT_HOST_PATHS else word)
    return shlex.join(recorded)


def with_homes(words: Sequence[str]) -> list[str]:
    """Expands ~ in a command's paths, which a shell does not do inside quotes or after an equals sign."""
    expanded = list(words[:1])
    for flag, word in pairwise(words):
        start, value = _split(word)
        is_at_home = value.partition("/")[0] == "~" and flag not in _NOT_HOST_PATHS
        expanded.append(start + os.path.expanduser(value) if is_at_home else word)
    return expanded


def _split(word: str) -> tuple[str, str]:
    found = None if word.startswith(("/", "~")) else re.fullmatch(r"(.*?=)([/~].*)", word, re.DOTALL)
    return (found[1], found[2]) if found else ("", word)
