"""Loads the user's own module: an object in Python, or what a function in a file returns."""

import copy
import inspect
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bench.core.errors import BenchError
from bench.core.graph import Array
from bench.core.net import Values
from bench.core.sizes import HEIGHT, SEQUENCE, WIDTH
from bench.frontends.base import Card, Source, UnknownSizes
from bench.frontends.pipelines import GivesAPipeline, Pipeline
from bench.frontends.processors import IMAGENET, Sides, card_of_timm, of_timm
from bench.frontends.scripts import built_by
from bench.frontends.torch.naming import Name
from bench.frontends.torch.network import BATCH, InputSpec, Network, Tensors, explained
from bench.frontends.torch.weights import load_weights

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_FORMS = "Return a torch.nn.Module, a module and its example inputs, or a bench.Pipeline."


def load(name: Name, source: Source) -> Network:
    built, code = built_by(name.file, name.text) if name.file else (source.module, None)
    if isinstance(built, Pipeline):
        raise GivesAPipeline(str(source.definition), built)
    module, examples = built if isinstance(built, tuple | list) and len(built) == 2 else (built, None)
    if not isinstance(module, nn.Module):
        raise BenchError(f"{source.definition}: it gives {type(built).__name__}. {_FORMS}")
    module = getattr(module, "_orig_mod", module)  # the one inside torch.compile
    module = _on_the_cpu(module, is_shared=not name.file and bool(source.weights))
    if source.weights:
        load_weights(module, source.weights)
    parameters = list(inspect.signature(module.forward).parameters.values())
    examples = getattr(module, "example_input_array", None) if examples is None else examples
    arguments = (
        _from_flags(module, parameters, source) if examples is None else _by_name(parameters, examples)
    )
    by_position = not isinstance(examples, Mapping) and (examples is not None or len(arguments) == 1)
    arrays = {key: _as_array(value) for key, value in arguments.items() if isinstance(value, Tensor)}
    if not arrays or any(isinstance(value, list | tuple | dict) for value in arguments.values()):
        raise BenchError(
            f"{source.definition}: give its example inputs as a tensor, or a flat tuple or dict of them."
        )

    def call(target: Any, inputs: Tensors) -> object:
        given = {**arguments, **inputs}
        return target(*given.values()) if by_position else target(**given)

    first = _first_layer(module)
    is_time_first = isinstance(first, nn.RNNBase) and not first.batch_first
    ports, sizes, batch = ports_like(arrays, batch_axis=1 if is_time_first else 0)
    network = Network(module, ports, sizes, call, _card_of(module), code=code)
    return network if batch == 1 or _runs_one_item(network) else replace(network, batch=batch)


def usual_card(sides: Sides | None) -> Card:
    return Card(usual_preprocessing=of_timm({**IMAGENET, "interpolation": "bilinear"}, sides))


def ports_like(
    examples: Mapping[str, Array], batch_axis: int = 0, fixed: Mapping[str, Collection[int]] | None = None
) -> tuple[dict[str, InputSpec], dict[str, int], int]:
    """Returns the inputs, their named sizes and the batch size. `fixed` has the axes that cannot change."""
    first = next(iter(examples.values()))
    axis = batch_axis if first.ndim == 3 else 0
    batch = first.shape[axis] if first.ndim else 1
    sizes, ports = dict[str, int](), {}
    lengths = [array.shape[1] for array in examples.values() if array.ndim == 2 and array.dtype.kind != "f"]
    for name, array in examples.items():
        names = {axis: BATCH} if array.shape[axis : axis + 1] == (batch,) else {}
        if array.ndim >= 4:
            is_channels_last = array.ndim == 4 and array.shape[1] > 4 >= array.shape[3]
            start = 1 if is_channels_last else array.ndim - 2
            names |= {start: HEIGHT, start + 1: WIDTH}
        elif array.ndim == 2 and array.shape[1:] == tuple(lengths[:1]):
            names[1] = SEQUENCE
        elif axis:
            names[0] = SEQUENCE
        shape: list[int | str] = list(array.shape)
        for place, word in names.items():
            is_open, size = place not in (fixed or {}).get(name, ()), array.shape[place]
            if word == BATCH or (is_open and sizes.setdefault(word, size) == size):
                shape[place] = word
        ports[name] = InputSpec(tuple(shape), array.dtype.name, None if array.dtype.kind == "f" else array)
    return ports, sizes, batch


def _first_layer(module: nn.Module) -> nn.Module:
    return next((part for part in module.modules() if not any(part.children())), module)


def _card_of(module: nn.Module) -> Any:
    """A module that timm built says how its pictures are prepared."""
    config = getattr(module, "pretrained_cfg", None)
    return partial(card_of_timm, config) if config else usual_card


def _as_array(tensor: Tensor) -> Array:
    return np.asarray((tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True))


def _on_the_cpu(module: nn.Module, is_shared: bool) -> nn.Module:
    """Returns the module, or a copy if it would have to be changed."""
    tensors = [*module.parameters(), *module.buffers()]
    is_bfloat = any(tensor.dtype == torch.bfloat16 for tensor in tensors)
    if is_shared or is_bfloat or not all(tensor.is_cpu for tensor in tensors):
        module = copy.deepcopy(module).cpu()
    return module.float() if is_bfloat else module


def _by_name(parameters: list[inspect.Parameter], examples: Any) -> dict[str, Any]:
    if not isinstance(examples, Mapping):
        values = examples if isinstance(examples, tuple | list) else (examples,)
        names = [one.name for one in parameters if one.kind in _POSITIONAL]
        names += [f"input{index or ''}" for index in range(len(names), len(values))]
        examples = dict(zip(names, values, strict=False))
    return {
        key: torch.from_numpy(one) if isinstance(one, np.ndarray) else one for key, one in examples.items()
    }


def _from_flags(module: nn.Module, parameters: list[inspect.Parameter], source: Source) -> dict[str, Any]:
    """Makes example inputs from --inputs and --input-shape."""
    names = [one.name for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    names = names or ["input"]
    floats = next((one.dtype for one in module.parameters() if one.is_floating_point()), torch.float32)
    dtype = torch.int64 if isinstance(_first_layer(module), nn.Embedding) else floats
    shapes = dict(source.options.shapes_for(names))
    config = getattr(module, "pretrained_cfg", None)
    if config and not shapes:
        shapes = {names[0]: (1, *config["input_size"])}
    found = {name: torch.ones((), dtype=dtype).expand(shape) for name, shape in shapes.items()}
    for name, fill in source.values.items():
        if isinstance(fill, Values):
            tensor = torch.from_numpy(np.array(fill.array))
            key = next((known for known in names if known.lower() == name.lower()), names[0])
            found[key] = tensor.to(floats) if tensor.is_floating_point() else tensor
    for name, (own, fill) in zip(names, source.examples.items(), strict=False):
        found[own if set(names) >= source.examples.keys() else name] = torch.from_numpy(fill.array)
    if not found:
        raise UnknownSizes(
            f"{source.definition}: the shape of its input is not known. Give it as in --input-shape "
            "1x3x224x224, give --inputs FILE.npz, or pair the module with example inputs: (module, inputs).",
            names,
        )
    return {name: found[name] for name in names if name in found}


def _runs_one_item(network: Network) -> bool:
    try:
        with explained("", ""):
            network.run(network.shapes(1, {}))
    except BenchError:
        return False
    return True
