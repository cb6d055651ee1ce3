"""Reads the input values that the user gives, and matches them to a net's inputs."""

import math
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bench.core.errors import BenchError, did_you_mean
from bench.core.files import MIB, StrPath, require_file
from bench.core.graph import Array
from bench.core.net import Given, Span, Values

# Each string is NAME=SPEC or the path of an .npz file. A mapping's values are specs, numbers or arrays.
InputValues = StrPath | Iterable[StrPath] | Mapping[str, Any]
MAX_INPUT_BYTES = 2048 * MIB
_ONLY_INPUT = ""
_FORMS = "Write a number, LOW..HIGH or an .npy file, as in --input ids=0..999."
_TRUTHS = {"true": 1, "false": 0}


def read_given(inputs: InputValues, folder: Path = Path()) -> dict[str, Given]:
    """Parses the user's input values into a dictionary keyed by input name.

    A NAME=SPEC entry overrides an array of the same name in an .npz file.
    """
    if isinstance(inputs, Mapping):
        return {name: _from_python(name, value, folder) for name, value in inputs.items()}
    archived: dict[str, Given] = {}
    named: dict[str, Given] = {}
    for entry in [inputs] if isinstance(inputs, str | os.PathLike) else inputs:
        name, spec = split_entry(entry)
        if not isinstance(entry, str) or (name == _ONLY_INPUT and spec.lower().endswith(".npz")):
            archived |= _from_archive(folder / entry)
        elif name in named:
            raise BenchError(f'--input is given twice for "{name}". Keep one.')
        else:
            named[name] = _from_text(name, spec, folder)
    return archived | named


def split_entry(entry: StrPath) -> tuple[str, str]:
    name, sign, spec = os.fspath(entry).partition("=")
    return (name.strip(), spec.strip()) if sign else (_ONLY_INPUT, name.strip())


def names_a_file(spec: str) -> bool:
    return spec.lower().endswith((".npy", ".npz"))


def matched(given: Mapping[str, Given], inputs: Sequence[str]) -> dict[str, Given]:
    """Matches the given values to the network's input names, ignoring letter case.

    If the network has only one input, its value does not need a name.
    """
    found = {}
    for name, values in given.items():
        alike = [known for known in inputs if known.lower() == name.lower()]
        if name in (_ONLY_INPUT, "arr_0") and len(inputs) == 1:
            alike = list(inputs)
        if name not in inputs and len(alike) != 1:
            file = values.file if isinstance(values, Values) else None
            problem = f'the net has no input "{name}".{did_you_mean(name, inputs)}'
            raise BenchError(
                f"{file or '--input'}: {problem if name else 'say which input it is for, as in NAME=SPEC.'} "
                f"Its inputs are: {', '.join(inputs)}."
            )
        found[name if name in inputs else alike[0]] = values
    return found


def as_entries(given: Mapping[str, Given]) -> Iterator[str]:
    """Formats the values as entries for `read_given`.

    An array that came from no file and is not a short list gets a placeholder file name based on its hash.
    """
    for name, values in given.items():
        if isinstance(values, Span):
            yield f"{name}={values.spec}"
        elif values.file:
            yield str(values.file) if values.file.suffix.lower() == ".npz" else f"{name}={values.file}"
        elif is_a_short_list(values):
            yield f"{name}=[{','.join(map(str, values.array.tolist()))}]"
        else:
            yield f"{name}=array-{values.sha256[:8]}.npy"


def is_a_short_list(values: Values) -> bool:
    return values.array.ndim == 1 and values.array.size <= 64


def _from_python(name: str, value: Any, folder: Path) -> Given:
    if isinstance(value, str | os.PathLike):
        return _from_text(name, os.fspath(value), folder)
    try:
        array = _checked(np.array(value), f'The input "{name}"')
    except ValueError:
        raise BenchError(f'The input "{name}" is not an array of numbers. Give rows of one length.') from None
    return Values(array) if array.ndim else Span(array.item(), array.item())


def _from_text(name: str, spec: str, folder: Path) -> Given:
    if spec.lower().endswith(".npy"):
        return next(iter(_from_archive(folder / spec).values()))
    place = f'--input "{name}={spec}"'.replace('"=', '"')
    if spec.lower().endswith(".npz"):
        raise BenchError(f"{place}: an .npz holds several inputs by name. Give it to --inputs.")
    is_list = "," in spec or spec.startswith("[")
    words = re.split(r"[\s,]+", spec.strip("[] ")) if is_list else spec.split("..")
    try:
        numbers = [_number(word.strip().lower()) for word in words if word or not is_list]
    except ValueError:
        numbers = []
    if not numbers or (len(numbers) > 2 and not is_list):
        raise BenchError(f"{place} is not understood. {_FORMS}")
    if is_list:
        return Values(np.array(numbers))
    if numbers[0] > numbers[-1]:
        raise BenchError(f"{place} runs downward. Put the lower number first.")
    return Span(numbers[0], numbers[-1])


def _number(word: str) -> float:
    if word in _TRUTHS:
        return _TRUTHS[word]
    if not math.isfinite(float(word)):
        raise ValueError(word)
    return int(word) if re.fullmatch(r"[-+]?\d{1,19}", word) else float(word)


def _from_archive(path: Path) -> dict[str, Given]:
    """Reads the arrays in an .npz or .npy file. An .npy file gives a single array with an empty name."""
    require_file(path, "NumPy file", MAX_INPUT_BYTES)
    try:
        if not zipfile.is_zipfile(path):
            return {_ONLY_INPUT: Values(_checked(np.array(np.load(path, mmap_mode="r")), str(path)), path)}
        with np.load(path) as arrays:
            if not 0 < sum(member.file_size for member in arrays.zip.infolist()) <= MAX_INPUT_BYTES:
                raise BenchError(f"{path}: it is empty, or unpacks to over 2 GiB. Save one batch of inputs.")
            return {
                name: Values(_checked(np.asarray(arrays[name]), f'{path}: "{name}"'), path) for name in arrays
            }
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error):
        raise BenchError(
            f"{path}: not a whole NumPy file of plain numbers. Save it with np.save or np.savez."
        ) from None


def _checked(array: Array, place: str) -> Array:
    if array.dtype.kind not in "fiub" or not array.size or np.isnan(array).any():
        raise BenchError(
            f"{place} is empty, has NaN or is not plain numbers. Give values that the net can take."
        )
    return array
