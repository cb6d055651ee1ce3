"""Writes an ONNX file from ONNX's own text format."""

import numpy as np
import onnx
from onnx import numpy_helper, parser


def parsed(text, opset=17, **weights):
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> {text}')
    model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import)
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(v), name) for name, v in weights.items()
    )
    return model


def saved(text, name="net.onnx", opset=17, **weights):
    onnx.save(parsed(text, opset, **weights), name)
    return name


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def text_net(name="net.onnx"):
    graph = """g (int64[batch, seq_len] input_ids, int64[batch, seq_len] attention_mask)
        => (float[batch, 2] logits) {
        rows = Gather(table, input_ids)
        mask = Cast<to=1>(attention_mask)
        wide = Unsqueeze(mask, last)
        kept = Mul(rows, wide)
        logits = ReduceSum<keepdims=0>(kept, second)
    }"""
    return saved(graph, name, table=np.float32([[0, 0], [0, 1], [1, 0], [0, 0]]), last=[-1], second=[1])
