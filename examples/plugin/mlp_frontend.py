"""A frontend for `.mlp.npz` files, which hold the matrices of a perceptron with a ReLU between layers."""

from collections.abc import Mapping
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from bench import BenchError
from bench.core.graph import Array
from bench.frontends.base import Infer
from bench.frontends.onnx.frontend import OnnxFrontend


class MlpFrontend(OnnxFrontend):
    format, title, reference_name = "mlp", "MLP", "numpy"

    @classmethod
    def claims(cls, source: str) -> bool:
        return source.lower().endswith(".mlp.npz")

    def read(self, path: Path) -> onnx.ModelProto:
        try:
            with np.load(path) as file:
                self._matrices = [matrix.astype(np.float32) for matrix in file.values()]
            width = self._matrices[0].shape[0]
        except (OSError, ValueError, IndexError, BadZipFile) as error:
            raise BenchError(f"{path}: it has no matrices ({error}). Save them with numpy.savez.") from None
        nodes, source = [], "x"
        for index in range(len(self._matrices)):
            product, rectified = f"fc{index}", f"relu{index}"
            nodes.append(helper.make_node("MatMul", [source, f"w{index}"], [product], product))
            nodes.append(helper.make_node("Relu", [product], [rectified], rectified))
            source = rectified
        del nodes[-1]  # the last layer has no ReLU
        nodes[-1].output[0] = "y"
        graph = helper.make_graph(
            nodes,
            "mlp",
            [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", width])],
            [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
            [numpy_helper.from_array(matrix, f"w{index}") for index, matrix in enumerate(self._matrices)],
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)

    def reference(self, batch: int | None) -> Infer:
        """Computes the outputs without the graph, so that a mistake in `read` fails the check."""

        def infer(inputs: Mapping[str, Array]) -> dict[str, Array]:
            values = inputs["x"] @ self._matrices[0]
            for matrix in self._matrices[1:]:
                values = np.maximum(values, 0) @ matrix
            return {"y": values}

        return infer
