"""Runs a graph once on the host, to learn what cannot be read from it."""

import re
from collections.abc import Mapping

import numpy as np

from bench.graph import Array, Graph


class ProbeError(Exception):
    """ONNX Runtime could not run the graph."""


def evaluate(graph: Graph, *feeds: Mapping[str, Array]) -> list[dict[str, Array]]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    names = [output.name for output in graph.skeleton.graph.output]
    try:
        session = onnxruntime.InferenceSession(b"".join(graph.chunks()), options, ["CPUExecutionProvider"])
        return [
            dict(zip(names, map(np.asarray, session.run(names, dict(feed))), strict=True)) for feed in feeds
        ]
    except Exception as error:  # its errors share no other base class
        raise ProbeError(_gist(str(error))) from None


def _gist(message: str) -> str:
    """Without the error code, or the C++ file and signature."""
    message = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : |/\S+:\d+ .*? was false\.", "", message)
    return " ".join(message.split())[:500].rstrip(".")
