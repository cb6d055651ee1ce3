"""Exports a module as a `torch.export` program, for the PyTorch backend."""

import copy
import io
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from inspect import Parameter, Signature
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from bench.core.errors import BenchError
from bench.core.graph import Shape
from bench.core.net import FileProgram
from bench.frontends.torch.network import Network, evaluating, explained
from bench.frontends.torch.rewrites import rewritten
from bench.frontends.torch.tapping import Tapped

T = TypeVar("T")
_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_ROOT = "whole.net."  # the path from `_ByName` to the network's own modules


class _ByName(nn.Module):
    """Takes fp32 inputs as keywords and returns fp32 outputs by name, whatever type the module works in."""

    def __init__(self, network: Network, dtype: torch.dtype | None, outputs: Collection[str]) -> None:
        super().__init__()
        self.whole, self.training = Tapped(network, copies_outputs=False), False
        self._names, self._dtype, self._outputs = list(network.ports), dtype, outputs
        self.overwritten: Collection[str] = ()  # inputs that the module changes in place

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        given = (inputs[name].clone() if name in self.overwritten else inputs[name] for name in self._names)
        found = self.whole(*(_cast(tensor, torch.float32, self._dtype) for tensor in given))
        return {name: _cast(found[name], self._dtype, torch.float32) for name in self._outputs}

    def spell_out_keywords(self) -> None:
        """PyTorch 2.11 cannot match dynamic shapes to `**inputs`."""
        forward: Any = partial(type(self).forward, self)
        forward.__signature__ = Signature(
            [Parameter(n, Parameter.POSITIONAL_OR_KEYWORD) for n in self._names]
        )
        vars(self)["forward"] = forward


def _cast(tensor: Tensor, old: torch.dtype | None, new: torch.dtype | None) -> Tensor:
    return tensor.to(new) if new and tensor.dtype == old else tensor


def program_of(
    network: Network,
    shapes: Mapping[str, Shape],
    outputs: Collection[str],
    precision: str,
    place: str,
    dynamic_shapes: dict[str, Any] | None = None,
) -> torch.export.ExportedProgram:
    """Returns a `torch.export` program, which a device can run without the module's own code."""
    examples = network.examples(shapes)
    remedy = "Use fp32 there, or another --device."
    with explained(f"{place}: PyTorch cannot export it in {precision}", remedy), evaluating(network.module):
        trial = {name: tensor.clone() for name, tensor in examples.items()}
        Tapped(network)(*trial.values())
        if dtype := _TYPES.get(precision):
            network = replace(network, module=copy.deepcopy(network.module).to(dtype))
        module = _ByName(network, dtype, outputs)
        module.overwritten = [name for name, tensor in trial.items() if tensor._version]
        if dynamic_shapes:
            module.spell_out_keywords()
        return torch.export.export(module, (), examples, dynamic_shapes=dynamic_shapes, strict=False)


def with_attention(network: Network, is_fused: bool | None, export: Callable[[], T]) -> T:
    """Exports with PyTorch's fused attention, or without it. None asks for each library's own default.

    A model of transformers is loaded with plain attention, which suits the ONNX graph but not PyTorch.
    """
    with evaluating(network.module), ExitStack() as undo:
        switches = _attention_switches(network.module, is_fused)
        for owner, name, value in switches:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        if is_fused is not None or not switches:
            return export()
        with suppress(BenchError):  # nobody asked for it, so a model that exports only without it does so
            return export()
    return export()


def has_other_attention(network: Network, is_fused: bool) -> bool:
    """Returns whether asking for that gives anything but the libraries' defaults."""
    usual = {(id(owner), name): value for owner, name, value in _attention_switches(network.module, None)}
    return any(
        value != usual.get((id(owner), name), getattr(owner, name))
        for owner, name, value in _attention_switches(network.module, is_fused)
    )


def _attention_switches(root: nn.Module, is_fused: bool | None) -> list[tuple[Any, str, Any]]:
    """Returns the attributes of timm and transformers to set, each with its owner and its value."""
    switches: list[tuple[Any, str, Any]] = []
    # One setting covers all the models inside a model, so each of them must allow it.
    models = [module for module in root.modules() if hasattr(module, "_supports_sdpa")]
    allows_sdpa = bool(models) and all(model._supports_sdpa for model in models)
    for module in root.modules():
        if is_fused is not None and isinstance(getattr(module, "fused_attn", None), bool):
            switches.append((module, "fused_attn", is_fused))
        config = getattr(module, "config", None)
        if allows_sdpa and getattr(config, "_attn_implementation", None) in ("eager", "sdpa"):
            switches.append(
                (config, "_attn_implementation_internal", "eager" if is_fused is False else "sdpa")
            )
    return switches


def saved(
    program: torch.export.ExportedProgram, rewrites: Collection[str], network: Network, place: str
) -> FileProgram:
    with explained(f"{place}: PyTorch cannot rewrite its export", "Leave out --rewrite."):
        program = rewritten(program, rewrites)
    content, parts = io.BytesIO(), _nodes_by_layer(program, network)
    with explained(f"{place}: PyTorch cannot save its export", "Use another --device."):
        program.example_inputs = None
        for node in program.graph.nodes:  # these hold the host's paths, and numbers that differ in each run
            node.meta = {key: value for key, value in node.meta.items() if key == "val"}
        torch.export.save(program, content)
    return FileProgram("pytorch", content.getvalue(), parts)


def _nodes_by_layer(program: torch.export.ExportedProgram, network: Network) -> dict[str, list[str]]:
    """Gives each node to the innermost module that it ran in. The conversions at the edges have none."""
    root, nodes = type(network.module).__name__.partition("(")[0], defaultdict(list)
    for node in program.graph.nodes:
        stack = node.meta.get("nn_module_stack") if node.op == "call_function" else None
        path = list(stack.values())[-1][0] if stack else ""
        if path:
            nodes[path.removeprefix(_ROOT) if path.startswith(_ROOT) else root].append(node.name)
    return dict(nodes)
