"""Applies `--rewrite` to a `torch.export` program, so that a GPU gets quicker kernels."""

import warnings
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node
from torch.nn import functional

aten = torch.ops.aten
_MOST_MACS_IN_A_SUM = 2**21  # a sum reads the weights once for each item, so cuBLAS wins at larger sizes


def _linear_with_gelu(values: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """On a GPU, cuBLAS applies the approximation with tanh before it stores the product."""
    rows = values.reshape(-1, values.shape[-1])
    return torch._addmm_activation(bias, rows, weight.t(), use_gelu=True).reshape(*values.shape[:-1], -1)


def _product_of_patches(values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """cuDNN has only slow kernels for a picture's three channels, and a product has no such limit."""
    height, width = weight.shape[2:]
    tiles = torch.unflatten(torch.unflatten(values, 3, (-1, width)), 2, (-1, height))
    patches = tiles.permute(0, 2, 4, 3, 5, 1)
    products = functional.linear(patches.flatten(3), weight.permute(0, 2, 3, 1).flatten(1), bias)
    return products.permute(0, 3, 1, 2)


def _sum_of_products(values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The compiler fuses a sum with the operators around it, which it cannot do with a call to cuDNN."""
    sums = (values[:, None].float() * weight).sum(2)
    return (sums if bias is None else sums + bias[:, None, None]).to(values.dtype)


def _arguments(node: Node) -> dict[str, Any]:
    module = node.graph.owning_module
    found = module and node.normalized_arguments(module, normalize_to_only_use_kwargs=True)
    assert found
    return found.kwargs


def _is_linear_before_gelu(node: Node) -> bool:
    if node.target is not aten.linear.default or [user.target for user in node.users] != [aten.gelu.default]:
        return False
    bias = _arguments(node)["bias"]
    return bias is not None and bias.meta["val"].dim() == 1


def _dense_convolution(node: Node) -> tuple[torch.Size, torch.Size] | None:
    """Returns the shapes of a convolution's input and weights, if it has no padding, gaps or groups."""
    if node.target is not aten.conv2d.default:
        return None
    given = _arguments(node)
    values, weight = (given[key].meta["val"].shape for key in ("input", "weight"))
    is_dense = given["groups"] == 1 and not any(given["padding"]) and set(given["dilation"]) == {1}
    has_fixed_sides = all(isinstance(size, int) for size in (*values[1:], *weight))
    return (values, weight) if is_dense and len(values) == 4 and has_fixed_sides else None


def _cuts_patches(node: Node) -> bool:
    if not (shapes := _dense_convolution(node)):
        return False
    sides, window = (shape[2:] for shape in shapes)
    is_tiled = all(side % size == 0 for side, size in zip(sides, window, strict=True))
    return is_tiled and window != (1, 1) and tuple(_arguments(node)["stride"]) == window


def _is_small_and_at_one_position(node: Node) -> bool:
    if not (shapes := _dense_convolution(node)):
        return False
    values, weight = shapes
    is_small = isinstance(values[0], int) and values[0] * weight.numel() <= _MOST_MACS_IN_A_SUM
    return is_small and values[2:] == (1, 1)


# Each rewrite finds layers by its first function, and computes them by its second.
_REWRITES: dict[str, tuple[Callable[[Node], bool], Callable[..., Tensor]]] = {
    "gelu": (_is_linear_before_gelu, _linear_with_gelu),
    "patches": (_cuts_patches, _product_of_patches),
    "sums": (_is_small_and_at_one_position, _sum_of_products),
}


def effective_rewrites(program: ExportedProgram) -> list[str]:
    return [name for name, (applies_to, _) in _REWRITES.items() if any(map(applies_to, program.graph.nodes))]


def rewritten(program: ExportedProgram, names: Collection[str]) -> ExportedProgram:
    """Returns the program with those rewrites. The one that was given is then of no further use."""
    layers = [
        (node, compute)
        for name, (applies_to, compute) in _REWRITES.items()
        if name in names
        for node in filter(applies_to, program.graph.nodes)
    ]
    for node, compute in layers:
        given = _arguments(node)
        node.target, node.args, node.kwargs = compute, (given["input"], given["weight"], given["bias"]), {}
        if compute is _linear_with_gelu:
            (gelu,) = node.users
            gelu.target, gelu.kwargs = aten.alias.default, {}
    return _traced(program) if layers else program


def _traced(program: ExportedProgram) -> ExportedProgram:
    """Turns our functions into PyTorch's operators. Tracing would also make copies of what may be no work."""
    for node in program.graph.nodes:
        if node.target is aten.view.default:  # a rewritten layer gives other strides
            node.target = aten.reshape.default
        elif node.target is aten.dropout.default and not _arguments(node)["train"]:
            node.target, node.args, node.kwargs = aten.alias.default, node.args[:1], {}
    program.graph_module.recompile()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # PyTorch 2.11 warns of its own code
        program = program.run_decompositions({})
    for node in program.graph.find_nodes(op="call_function", target=aten._to_copy.default):
        if node.kwargs.keys() == {"dtype"}:
            node.target, node.args, node.kwargs = aten.to.dtype, (node.args[0], node.kwargs["dtype"]), {}
    program.graph_module.recompile()
    return program
