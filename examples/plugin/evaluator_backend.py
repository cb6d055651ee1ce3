"""A backend that runs graphs with the evaluator in the onnx package, which is written in NumPy."""

from typing import Any

from bench.agent.backends.base import Abilities, Backend, CpuEngine, Engine, graph_of, import_runtime
from bench.agent.wire import Arrays, Fields, Message


class EvaluatorEngine(CpuEngine):
    def __init__(self, evaluator: Any, size: int) -> None:
        self._evaluator = evaluator
        self.facts = {"bytes": size}

    def run(self, inputs: Arrays) -> Arrays:
        values = self._evaluator.run(None, inputs)
        return {name: values[index] for index, name in enumerate(self._evaluator.output_names)}


class EvaluatorBackend(Backend):
    def __init__(self, options: Fields) -> None:
        remedy = "Run `pip install onnx` there."
        self._version = import_runtime("onnx", "ONNX", remedy).__version__
        self._reference = import_runtime("onnx.reference", "ONNX's evaluator", remedy)

    def abilities(self) -> Abilities:
        return Abilities("evaluator", self._version, precisions=["fp32", "fp16"])

    def build(self, request: Message) -> Engine:
        graph = bytes(graph_of(request))
        return EvaluatorEngine(self._reference.ReferenceEvaluator(graph), len(graph))
