"""Peak memory of `bench run` on a net of over 2 GiB, beside a script that runs it once in ONNX Runtime.

python -m benchmarks.large
"""

import contextlib
import os
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from benchmarks.scoring import measure

_LAYERS, _WIDTH = 9, 8192
_PLAIN = """
import numpy, onnxruntime
onnxruntime.InferenceSession("large.onnx").run(None, {"x0": numpy.ones((1, 8192), "f")})
"""


def write_large_net(path: Path) -> int:
    """Writes a perceptron with external data, and returns the size of its weights."""
    tensors, nodes, generator = [], [], np.random.default_rng(0)
    with path.with_suffix(".data").open("wb") as file:
        for index in range(_LAYERS):
            tensor = TensorProto(name=f"w{index}", data_type=TensorProto.FLOAT, dims=[_WIDTH, _WIDTH])
            tensor.data_location = TensorProto.EXTERNAL
            place = {"location": f"{path.stem}.data", "offset": file.tell(), "length": 4 * _WIDTH**2}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(((generator.random((_WIDTH, _WIDTH), np.float32) - 0.5) * (24 / _WIDTH) ** 0.5).data)
            tensors.append(tensor)
            nodes.append(helper.make_node("MatMul", [f"x{index}", tensor.name], [f"m{index}"]))
            nodes.append(helper.make_node("Relu", [f"m{index}"], [f"x{index + 1}"]))
        size = file.tell()
    first, last = (
        helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, ["batch", _WIDTH]) for n in (0, _LAYERS)
    )
    graph = helper.make_graph(nodes, "large", [first], [last], tensors)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return size


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["XDG_CACHE_HOME"] = folder
        megabytes = round(write_large_net(Path("large.onnx")) / 1e6)
        print("| Program | Weights (MB) | Peak memory (MB) | Time (s) |\n|---|---:|---:|---:|")
        measure("ONNX Runtime, one inference", megabytes, "-c", _PLAIN)
        for flag in ("--fp32", "--int8"):
            measure(
                f"`bench run {flag}`", megabytes, "-m", "bench", "run", "large.onnx", "--device", "cpu", flag
            )


if __name__ == "__main__":
    main()
