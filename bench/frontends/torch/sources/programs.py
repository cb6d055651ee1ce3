"""Loads a .pt2 file, which holds a program that `torch.export` traced."""

import tempfile
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from bench.core.errors import BenchError
from bench.frontends.base import Source
from bench.frontends.torch.naming import Name
from bench.frontends.torch.network import Network, Note, Tensors
from bench.frontends.torch.sources.archives import copy_without_code
from bench.frontends.torch.sources.modules import ports_like, usual_card
from bench.frontends.torch.weights import load_weights


def load(name: Name, source: Source) -> Network:
    assert name.file
    with tempfile.TemporaryFile() as copy:
        copy_without_code(name.file, copy)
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
    examples = {
        key: np.broadcast_to(_one(fake), list(map(_example_size, fake.shape))) for key, fake in fakes.items()
    }
    fixed = {
        key: [axis for axis, size in enumerate(fake.shape) if isinstance(size, int)]
        for key, fake in fakes.items()
    }
    ports, sizes, batch = ports_like(examples, fixed=fixed)
    is_fixed = 0 in next(iter(fixed.values()))

    def call(target: Any, inputs: Tensors, note: Note = lambda name, layer, tensor: None) -> object:
        given = (inputs.get(str(node.target), node.meta["val"]) for node in slots)
        flat = _Noting(target, note).run(*given, enable_io_processing=False)
        return pytree.tree_unflatten(pytree.tree_leaves(flat), program.call_spec.out_spec)

    return Network(
        *(module, ports, sizes, call, usual_card),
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
            self._note(
                path if path and self._counts[path] == 1 else f"{path}#{self._counts[path]}", path, value
            )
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


def _one(fake: Tensor) -> Any:
    return torch.ones((), dtype=fake.dtype).numpy()


def _example_size(size: Any) -> int:
    return int(size if isinstance(size, int) else size.node.hint)
