"""Copies a .pt2 archive without the parts that `torch.export.load` would unpickle or run as code."""

import json
import re
import shutil
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

from bench.core.errors import BenchError
from bench.core.files import MIB, require_file
from bench.frontends.onnx.reading import MAX_WEIGHT_BYTES

_MAX_JSON_BYTES = 256 * MIB
_EXAMPLES = re.compile(r"[^/]+/data/sample_inputs/[^/]+")
_SETTINGS = re.compile(r"[^/]+/(models/[^/]+|data/(weights|constants)/[^/]+_config)\.json")
_PLAIN_DATA = re.compile(
    r"[^/]+/(data/weights/weight_\d+|data/constants/tensor_\d+|archive_\w+|byteorder|\.data/\w+)"
)
_NOTES = re.compile(r"[^/]+/extra/.*")
# PyTorch evaluates the expressions, calls the targets and writes the other texts into Python source.
_TEXTS = {
    "expr_str": re.compile(
        r"(?:[A-Z][A-Za-z]*+\(|'[a-z]+\d+'|'-?[\d.e+-]+'|[a-z]++=(?:True|False|\d++)|[-\d(), ])*+"
    ),
    "target": re.compile(
        r"(torch\.ops\.\w+\.(?!from_file)\w+(\.\w+)?|torch\._?sym_\w+|(_operator|math)\.(?!call)\w+)"
    ),
    "as_string": re.compile(r"(?s).*"),
}
_NAME = re.compile(r"[\w.:@#+ /-]*")
_PLAIN_TYPES = (None, "builtins.tuple", "builtins.list", "builtins.dict", "collections.namedtuple")
_NESTED_JSON = ("in_spec", "out_spec", "context")


def copy_without_code(path: Path, copy: IO[bytes]) -> None:
    require_file(path, "exported program", MAX_WEIGHT_BYTES)
    try:
        with zipfile.ZipFile(path) as source, zipfile.ZipFile(copy, "w") as target:
            if sum(entry.file_size for entry in source.infolist()) > MAX_WEIGHT_BYTES:
                raise BenchError(
                    f"{path}: it unpacks to over {MAX_WEIGHT_BYTES // 2**30} GiB. Is it the right file?"
                )
            for entry in source.infolist():
                name = entry.filename
                if _EXAMPLES.fullmatch(name):
                    target.writestr(name, b"")
                elif _SETTINGS.fullmatch(name) and entry.file_size <= _MAX_JSON_BYTES:
                    target.writestr(name, json.dumps(_checked(json.loads(source.read(entry)), "", path)))
                elif _PLAIN_DATA.fullmatch(name):
                    with source.open(entry) as content, target.open(name, "w", force_zip64=True) as sink:
                        shutil.copyfileobj(content, sink)
                elif not (_NOTES.fullmatch(name) or entry.is_dir()):
                    raise _refusal(path, f'"{name[:100]}", which may be a pickle or compiled code')
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
        raise BenchError(
            f"{path}: not a whole .pt2 archive ({error}). Save it with torch.export.save."
        ) from None


def _checked(value: Any, key: str, path: Path) -> Any:
    if key == "guards_code":
        return []
    if key == "metadata":
        return {name: text for name, text in value.items() if name == "nn_module_stack"}
    if key == "out_spec" and value:
        protocol, tree = json.loads(value)
        value = json.dumps([protocol, _in_plain_types(tree)])
    if key == "use_pickle" and value:
        raise _refusal(path, "a pickled weight")
    if isinstance(value, dict):
        return {_checked(name, "", path): _checked(part, name, path) for name, part in value.items()}
    if isinstance(value, list):
        return [_checked(part, "" if key in _NESTED_JSON else key, path) for part in value]
    if isinstance(value, str) and key in _NESTED_JSON and value[:1] in "[{":
        _checked(json.loads(value), "", path)
    elif isinstance(value, str) and not _TEXTS.get(key, _NAME).fullmatch(value):
        raise _refusal(path, f"the text {value[:100]!r}, which may be code")
    return value


def _in_plain_types(tree: dict[str, Any]) -> dict[str, Any]:
    """Returns the outputs' layout with dicts and tuples in place of classes that would need importing."""
    children = [_in_plain_types(child) for child in tree["children_spec"]]
    if tree["type"] in _PLAIN_TYPES:
        return tree | {"children_spec": children}
    context = tree["context"]
    if isinstance(context, dict):  # a defaultdict
        names = context.get("dict_context")
    else:
        names = json.loads(context) if str(context).startswith("[") else None
    if names and isinstance(names[0], list):  # a dataclass lists its fields, and then those that are None
        names = names[0]
    if names and all(isinstance(name, str) for name in names) and len(set(names)) == len(children):
        return {"type": "builtins.dict", "context": json.dumps(names), "children_spec": children}
    return {"type": "builtins.tuple", "context": "null", "children_spec": children}


def _refusal(path: Path, content: str) -> BenchError:
    return BenchError(
        f"{path}: it holds {content}, and such things are never loaded. Save a plain module with "
        "torch.export.save of PyTorch 2.9 or later, or give model.py:FUNCTION."
    )
