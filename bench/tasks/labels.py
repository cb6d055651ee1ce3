"""Finds the names of a network's classes, for the folder that is handed over. None is ever guessed."""

import re
import runpy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from bench.workloads.workload import Workload

_SYNSET = re.compile(r"(n\d{8})(\s+.*)?")  # how ImageNet's folders and lists name a class
_NAMELESS = re.compile(r"(LABEL_)?\d+")  # transformers gives these to classes that have no names
_IMAGENET, _IMAGENET_CLASSES = "ImageNet 2012", 1000


def labels_of(workload: Workload, in_the_data: Mapping[int, str]) -> list[str]:
    """Returns the names in the order of the scores, with its number for a class that has none."""
    card = workload.card
    own = {number: names[0] for number, names in enumerate(card.labels) if names}
    own = {} if all(map(_NAMELESS.fullmatch, own.values())) else own
    given = {number: name for number, name in in_the_data.items() if name.strip()}
    given = {} if all(map(_NAMELESS.fullmatch, given.values())) else given
    known = {name.replace("_", " ") for name in card.classes}
    is_renamed = len(given) == len(own) and known.isdisjoint(
        name.lower().replace("_", " ") for name in given.values()
    )
    # A net that was trained again on as many classes may still have the names of its first training.
    names = given if is_renamed and workload.weights else given | own
    if _is_trained_on_imagenet(workload):
        names = names | dict(enumerate(_imagenet_names()))
    count = max(len(card.labels), max(names) + 1) if names else 0
    return _in_words([names.get(number, str(number)) for number in range(count)])


def _is_trained_on_imagenet(workload: Workload) -> bool:
    """A package keeps its published accuracy only with its published weights."""
    if workload.is_seeded or not (workload.published and workload.published.dataset.startswith(_IMAGENET)):
        return False
    return any(_IMAGENET_CLASSES in shape[1:] for shape in workload.summary().outputs.values())


def _in_words(names: Sequence[str]) -> list[str]:
    synsets = [_SYNSET.fullmatch(name) for name in names]
    words = _words_by_synset() if any(synsets) else {}
    return [
        (found[2] or "").strip() or words.get(found[1], name) if found else name
        for name, found in zip(names, synsets, strict=True)
    ]


def _imagenet_names() -> list[str]:
    with suppress(OSError):
        return _file_of("timm", "data/_info/imagenet_synsets.txt").read_text("utf-8").split()
    with suppress(OSError, KeyError):
        return list(runpy.run_path(str(_file_of("torchvision", "models/_meta.py")))["_IMAGENET_CATEGORIES"])
    return []


def _words_by_synset() -> dict[str, str]:
    with suppress(OSError, ValueError):
        lines = _file_of("timm", "data/_info/imagenet_synset_to_lemma.txt").read_text("utf-8").splitlines()
        return dict(line.split("\t") for line in lines)
    return {}


def _file_of(package: str, name: str) -> Path:
    """The file is read by itself, because importing its package would take seconds."""
    if not ((spec := find_spec(package)) and spec.origin):
        raise FileNotFoundError(package)
    return Path(spec.origin).parent / name
