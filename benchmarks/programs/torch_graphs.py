"""torch_graphs.py NET.onnx INPUTS.npz SECONDS OUTPUTS.npz: the same net in PyTorch, in fp16, as a CUDA graph.

It gets every help short of compiling: BatchNorm already folded, cuDNN's own search, and the quicker layout.
"""

import importlib
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

torch = importlib.import_module("torch")
functional = torch.nn.functional


def max_pool(options: dict[str, Any], x: Any) -> Any:
    begins, ends = options["pads"][:2], options["pads"][2:]
    return functional.max_pool2d(
        x, options["kernel_shape"], options["strides"], begins, ceil_mode=begins != ends
    )


OPERATORS: dict[str, Callable[..., Any]] = {
    "Conv": lambda o, x, w, b=None: functional.conv2d(
        x, w, b, o["strides"], o["pads"][:2], o["dilations"], o["group"]
    ),
    "Relu": lambda o, x: x.relu_(),
    "Add": lambda o, x, y: x + y,
    "MaxPool": max_pool,
    "AveragePool": lambda o, x: (
        x.mean((2, 3), keepdim=True)
        if list(x.shape[2:]) == o["kernel_shape"]
        else functional.avg_pool2d(x, o["kernel_shape"], o["strides"], o["pads"][:2])
    ),
    "Concat": lambda o, *xs: torch.cat(xs, o["axis"]),
    "Reshape": lambda o, x, shape: x.reshape(shape),
    "Gemm": lambda o, x, w, b=None: functional.linear(x, w if o["transB"] else w.T, b),
    "Softmax": lambda o, x: x.softmax(o["axis"]),
}


def timed(
    graph: onnx.GraphProto, arrays: dict[str, Any], layout: Any, seconds: float
) -> tuple[float, dict[str, Any]]:
    def placed(array: Any) -> Any:
        if array.dtype.kind != "f":
            return array.tolist()
        tensor = torch.tensor(array).cuda().half()
        return tensor.contiguous(memory_format=layout) if tensor.ndim == 4 else tensor

    given = {name: placed(array) for name, array in arrays.items()}

    def forward() -> dict[str, Any]:
        values = dict(given)
        for node in graph.node:
            options = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
            values[node.output[0]] = OPERATORS[node.op_type](options, *(values[name] for name in node.input))
        return {output.name: values[output.name] for output in graph.output}

    forward()  # cuDNN searches now, which it cannot do in a capture
    torch.cuda.synchronize()
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        outputs = forward()

    def loop(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            captured.replay()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    ms = 1000 * loop(max(10, int(seconds / loop(20))))
    return ms, {name: values.float().cpu().numpy() for name, values in outputs.items()}


def main(model: str, inputs_file: str, seconds: str, outputs_file: str) -> None:
    torch.backends.cudnn.benchmark = True
    torch.set_grad_enabled(False)
    graph = onnx.load(model).graph
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer} | dict(
        np.load(inputs_file)
    )
    layouts = (torch.channels_last, torch.contiguous_format)
    ms, outputs = min(
        (timed(graph, arrays, layout, float(seconds) / 2) for layout in layouts), key=lambda run: run[0]
    )
    np.savez(outputs_file, **outputs)
    print(json.dumps({"ms": ms, "version": torch.__version__}))


if __name__ == "__main__":
    main(*sys.argv[1:])
