"""Loads a .pt2 file, which holds a program that `torch.export` traced, and runs none of its code."""

import json
import re
import shutil
import tempfile
import zipfile
import zlib
from collections import Counter
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from bench.core.errors import BenchError
from bench.core.files import MIB, require_file
from bench.frontends.base import Source
from bench.frontends.onnx.reading import MAX_WEIGHT_BYTES
from bench.frontends.torch.naming import Name
from bench.frontends.torch.network import Network, Note, Tensors
from bench.frontends.torch.sources.modules import ports_like, usual_card
from bench.frontends.torch.weights import load_weights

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


def load(name: Name, source: Source) -> Network:
    assert name.file
    with tempfile.TemporaryFile() as copy:
        _copy_without_code(name.file, copy)
        copy.seek(0)
        program = torch.export.load(copy)
    module = program.module(check_guards=False)
    if source.weights:
        load_weights(module, source.weights)
    if any(map(_is_training, module.graph.nodes)):
        raise BenchError(
            f"{name.file}: it was exported in training mode. Call module.eval(), and export it again."
        )
    slots = [node for node in module.graph.nodes if node.op == "placeholder"]
    fakes = {str(node.target): node.meta["val"] for node in slots if isinstance(node.meta["val"], Tensor)}
    examples, fixed = {}, {}
    for key, fake in fakes.items():
        shape = [size if isinstance(size, int) else int(size.node.hint) for size in fake.shape]
        examples[key] = np.broadcast_to(torch.ones((), dtype=fake.dtype).numpy(), shape)
        fixed[key] = [axis for axis, size in enumerate(fake.shape) if isinstance(size, int)]
    ports, sizes, batch = ports_like(examples, fixed=fixed)
    is_fixed = 0 in next(iter(fixed.values()))

    def call(target: Any, inputs: Tensors, note: Note = lambda name, layer, tensor: None) -> object:
        given = (inputs.get(str(node.target), node.meta["val"]) for node in slots)
        flat = _Noting(target, note).run(*given, enable_io_processing=False)
        return pytree.tree_unflatten(pytree.tree_leaves(flat), program.call_spec.out_spec)

    return Network(
        module,
        ports,
        sizes,
        call,
        usual_card,
        batch=batch if is_fixed else 1,
        has_fixed_batch=is_fixed,
        code=str(module.graph),
        call_noting=call,
        layer_types={path: kind.rpartition(".")[2] for path, kind in map(_scope_of, module.graph.nodes)},
    )


class _Noting(fx.Interpreter):
    """Runs the program, and notes each tensor that leaves the module that computed it."""

    def __init__(self, module: fx.GraphModule, note: Note) -> None:
        super().__init__(module)
        self._note, self._counts, self.extra_traceback = note, Counter[str](), False

    def run_node(self, n: fx.Node) -> Any:
        value, path = super().run_node(n), _scope_of(n)[0]
        leaves = n.op == "call_function" and any(_scope_of(user)[0] != path for user in n.users)
        if leaves and isinstance(value, Tensor):
            self._counts[path] += 1
            count = self._counts[path]
            self._note(path if path and count == 1 else f"{path}#{count}", path, value)
        return value


def _scope_of(node: fx.Node) -> tuple[str, str]:
    """Returns the path and the class of the innermost module that a node came from."""
    stack = node.meta.get("nn_module_stack") if node.op == "call_function" else None
    path, kind = list(stack.values())[-1] if stack else ("", "")
    return path, str(kind)


def _is_training(node: fx.Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    names = [argument.name for argument in schema.arguments] if schema else []
    given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    is_learning = given.get("training") is True and given.get("running_mean") is not None
    return is_learning or (given.get("train") is True and bool(given.get("p", given.get("dropout"))))


def _copy_without_code(path: Path, copy: IO[bytes]) -> None:
    """Copies an archive without the parts that `torch.export.load` would unpickle or run as code."""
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
