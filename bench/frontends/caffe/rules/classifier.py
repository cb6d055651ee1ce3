"""Rules for the InnerProduct, Embed, Softmax and ArgMax layers."""

import math
from dataclasses import replace

from onnx import TensorProto

from bench.frontends.caffe.scope import Role, Rule, Scope, Tensor, resized


@Rule("InnerProduct", "inner_product_param", "num_output bias_term axis transpose")
@Rule("InnerProduct5D", "inner_product_param", "num_output bias_term")
def inner_product(scope: Scope) -> Tensor:
    axis, outputs = scope.axis(1), scope.options.integer("num_output", minimum=1)
    rows, inputs = math.prod(scope.x.shape[:axis]), math.prod(scope.x.shape[axis:])
    transposed = scope.options.flag("transpose", False)
    shape = (inputs, outputs) if transposed else (outputs, inputs)
    operands = [scope.reshape(scope.x, (rows, inputs)), scope.learned(shape, Role.WEIGHT, inputs)]
    if scope.options.flag("bias_term", True):
        operands.append(scope.learned((outputs,), Role.SHIFT))
    scope.macs = rows * inputs * outputs
    y = scope.op("Gemm", *operands, transB=int(not transposed), shape=(rows, outputs))
    trailing = (1, 1, 1) if scope.layer.type == "InnerProduct5D" else ()
    return scope.reshape(y, (*scope.x.shape[:axis], outputs, *trailing))


@Rule("Embed", "embed_param", "num_output input_dim bias_term")
def embed(scope: Scope) -> Tensor:
    words, outputs = (scope.options.integer(name, minimum=1) for name in ("input_dim", "num_output"))
    table = scope.learned((words, outputs), Role.TABLE)
    y = scope.lookup(table, scope.x)
    if not scope.options.flag("bias_term", True):
        return y
    return scope.op("Add", y, scope.learned((outputs,), Role.SHIFT))


@Rule("Softmax", "softmax_param", "axis", in_place=True)
def softmax(scope: Scope) -> Tensor:
    x, axis = scope.x, scope.axis(1)
    if scope.builder.opset >= 13 or math.prod(x.shape[axis + 1 :]) == 1:
        return scope.op("Softmax", x, axis=axis)
    # Before opset 13, Softmax normalises over all axes from `axis` on, so move the axis to the end.
    swap = list(range(len(x.shape)))
    swap[axis], swap[-1] = swap[-1], swap[axis]
    return scope.transpose(scope.op("Softmax", scope.transpose(x, swap), axis=len(swap) - 1), swap)


@Rule("Softmax5D", in_place=True)
def softmax_over_each_item(scope: Scope) -> Tensor:
    return scope.reshape(scope.op("Softmax", scope.flatten(scope.x), axis=1), scope.x.shape)


@Rule("ArgMax", "argmax_param", "out_max_val top_k axis")
def argmax(scope: Scope) -> Tensor:
    shape, has_axis = scope.x.shape, scope.options.has("axis")
    k, with_values = scope.options.integer("top_k", 1, minimum=1), scope.options.flag("out_max_val", False)
    axis = scope.axis(1)
    size, inner = (shape[axis], math.prod(shape[axis + 1 :])) if has_axis else (math.prod(shape[1:]), 1)
    if k > size:
        raise scope.options.error(f"top_k is {k}, but there are only {size} values to choose from.")

    # Caffe breaks ties with the last index and ONNX with the first, so search in reverse order.
    view = scope.reshape(scope.x, (math.prod(shape[:axis]), size, inner))
    backwards = scope.op("Gather", view, scope.integers(range(size - 1, -1, -1)), axis=1)
    operands = [backwards.name, scope.integers([k]).name]
    names = scope.builder.node(scope.layer.name, "TopK", operands, outputs=2, axis=1)
    values, from_end = (Tensor(name, resized(view.shape, 1, k)) for name in names)
    indices = scope.affine(scope.op("Cast", from_end, to=TensorProto.FLOAT), -1, size - 1)

    if has_axis:
        y = scope.reshape(values if with_values else indices, resized(shape, axis, k))
    else:
        parts = [indices, values] if with_values else [indices]
        y = scope.reshape(scope.concat(parts, 1), (shape[0], len(parts), k) + (1,) * (len(shape) - 3))
    return replace(y, holds_indices=not with_values)
