"""Moves a decoder's cache inside OpenVINO, in the form from which its plugins fuse attention with the cache.

The fused kernel appends to the cache in place. Without it, every step would copy the whole cache.
"""

from importlib import import_module
from typing import Any, List

import numpy as np

from .decoding import PAST, PRESENT, TOKENS

# An input that says which row of the cache each row continues. The plugins fuse only a cache that has one.
ROWS = "beam_idx"


def attention_reader() -> Any:
    """Returns an extension that reads the `Attention` nodes of our own exports.

    Older releases cannot read the operator. Newer ones add steps to each layer that turn NaN into zero.
    """
    return import_module("openvino.frontend.onnx").ConversionExtension("Attention", _attention)


def _attention(node: Any) -> List[Any]:
    ops = import_module("openvino.opset13")
    inputs = [node.get_input(index) for index in range(node.get_input_size())]
    mask = inputs[3] if inputs[3:] else ops.constant(np.zeros((1, 1, 1, 1), np.float32))
    scale = ops.constant(np.float32(node.get_attribute("scale")))
    return list(ops.scaled_dot_product_attention(*inputs[:3], mask, scale).outputs())


def make_stateful(model: Any) -> None:
    """Puts a state in place of each input of the cache, and of the output that follows from it."""
    ops, passes = import_module("openvino.opset13"), import_module("openvino.passes")
    names = [name for port in model.inputs for name in port.get_names() if name.startswith(PAST)]
    if not names:  # an encoder
        return
    rows = ops.parameter([-1], np.int32, name=ROWS)
    rows.output(0).set_names({ROWS})
    model.add_parameters([rows])
    for past in map(model.input, names):
        readers, chosen = past.get_target_inputs(), ops.gather(past, rows, 0)
        for reader in readers:
            reader.replace_source_output(chosen.output(0))
    manager = passes.Manager()
    manager.register_pass(passes.MakeStateful({name: name.replace(PAST, PRESENT) for name in names}))
    manager.run_passes(model)
    # An empty cache must still have as many rows as the prompt.
    batch = ops.gather(ops.shape_of(model.input(TOKENS)), [0], 0)
    for node in model.get_ops():
        if node.get_type_name() == "ReadValue":
            _, heads, _, width = node.get_output_partial_shape(0)
            shape = ops.concat([batch, np.array([heads.get_length(), 0, width.get_length()], np.int64)], 0)
            node.set_arguments([ops.broadcast(ops.constant(0, node.get_element_type()), shape)])
    model.validate_nodes_and_infer_types()
