"""Recognises the kinds of PyTorch source by their names, without importing PyTorch."""

import ast
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.core.errors import BenchError
from bench.core.files import MIB, read_text
from bench.frontends import hub

CONFIG = "config.json"
OBJECT = "torch.nn.Module:"  # stands in for the definition of a module that was given in Python
SEEDED = "seeded by bench"  # the name of an exported graph whose weights are seeded
_SAVED_FILES = (*hub.SETTINGS, "*.safetensors")
# For each kind, the module in sources/ that loads it, and the libraries that it needs beside PyTorch.
LOADERS = {
    "timm": ("timm_models", ("timm",)),
    "torchvision": ("torchvision_models", ("torchvision",)),
    "hf": ("hub_models", ("transformers",)),
    "folder": ("hub_models", ("transformers",)),
    "program": ("programs", ()),
    "function": ("modules", ()),
    "object": ("modules", ()),
}


@dataclass(frozen=True)
class Name:
    kind: str
    text: str = ""  # a model's name, a repository or a function
    file: Path | None = None
    revision: str | None = None  # a commit, tag or branch on the Hugging Face hub


def name_in(source: str) -> Name | None:
    if source.startswith(OBJECT):
        return Name("object", source.removeprefix(OBJECT))
    found = re.fullmatch(r"(?is)(timm|torchvision|hf):(.*)", source)
    if found and not os.path.exists(source):
        kind, text = found[1].lower(), found[2].strip()
        if kind == "torchvision":
            return Name(kind, text)
        if kind == "timm" or not os.path.isdir(found[2]):
            text, revision = hub.split_revision(text)
            return Name(kind, text, revision=revision)
        source = found[2]
    if found := re.fullmatch(r"(?is)(.+\.py)(?::(.*))?", source):
        return Name("function", found[2] or "", Path(found[1]))
    if source.lower().endswith(".pt2"):
        return Name("program", file=Path(source))
    config = Path(source) if Path(source).name == CONFIG else Path(source, CONFIG)
    return Name("folder", file=config) if os.path.isfile(config) else None


def is_module(value: Any) -> bool:
    """Returns whether this is a module, alone or paired with its example inputs."""
    first = value[0] if isinstance(value, tuple) and len(value) == 2 else value
    torch = sys.modules.get("torch")
    if not (torch and isinstance(first, torch.nn.Module)):
        return False
    return first is value or not isinstance(value[1], str | os.PathLike | torch.nn.Module)


def as_source(net: Any) -> tuple[str, object]:
    """Returns a network's definition, and the network itself if it is a module."""
    if is_module(net):
        return OBJECT + type(net[0] if isinstance(net, tuple) else net).__name__, net
    if not isinstance(net, str | os.PathLike):
        raise BenchError(
            f"A network cannot be a {type(net).__name__}. Give a name, a path or a torch.nn.Module."
        )
    return os.fspath(net), None


def saved_files(folder: Path) -> list[str]:
    """Returns the settings and weights of a saved model, with those of a sentence-transformer's stages."""
    files: set[Path] = set()
    for part in (folder, *folder.glob(hub.STAGE_FOLDERS)):
        files.update(path for pattern in _SAVED_FILES for path in part.glob(pattern) if path.is_file())
        if weights := hub.weights_in(part):
            files |= {weights, *(part / name for name in hub.shards_of(weights))}
    return sorted(path.relative_to(folder).as_posix() for path in files)


def imported_files(script: Path) -> list[str]:
    """Returns the Python files in the script's folder that it imports, directly or through one another."""
    root, pending, found = script.parent, [script], {script}
    while pending:
        file = pending.pop()
        for parts in _imports_in(file, file.parent.relative_to(root).parts):
            for stem in (root.joinpath(*parts[:depth]) for depth in range(1, len(parts) + 1)):
                new = {path for path in (stem.with_suffix(".py"), stem / "__init__.py") if path.is_file()}
                pending += new - found
                found |= new
    return sorted(path.relative_to(root).as_posix() for path in found - {script})


def _imports_in(file: Path, package: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    try:
        tree = ast.parse(read_text(file, "Python file", 16 * MIB))
    except (SyntaxError, RecursionError) as error:
        line = getattr(error, "lineno", 1)
        raise BenchError(f"{file}:{line}: {error.args[0]}. Correct that line.") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else ()
            module = node.module.split(".") if node.module else []
            yield from ((*start, *module, alias.name) for alias in node.names)
