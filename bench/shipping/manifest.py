"""Describes an engine for whoever deploys it. docs/shipping.md lists the fields."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from bench.results.schema import DataScores, Result

FORMAT = 1
_OF_THE_MACHINE = ("gpu", "compute_capability", "cuda_driver", "l4t", "board", "architecture", "system")
_OF_THE_RUNTIME = ("provider", "chip", "cuda", "cudnn")


def manifest_of(
    result: Result,
    files: Mapping[str, str],
    objections: Sequence[str] = (),
    scores: Sequence[DataScores] = (),
) -> dict[str, Any]:
    """`files` has the hash of each file that was written, the engine first."""
    net, device, backend = result.workload, result.device, result.backend
    name, sha256 = next(iter(files.items()))
    needs: dict[str, Any] = {"runtime": backend.name, "version": backend.version, "hardware": device.hardware}
    needs |= {key: device.details[key] for key in _OF_THE_MACHINE if device.details.get(key)}
    needs |= {key: backend.details[key] for key in _OF_THE_RUNTIME if backend.details.get(key)}
    if result.engine.load_options:
        needs["load_options"] = result.engine.load_options
    if result.is_quantized and result.engine.file_type == "onnx":
        needs["without_vnni"] = {"session.x64quantprecision": "1"}
    return {
        "format": FORMAT,
        "engine": name,
        "sha256": sha256,
        "files": dict(files),
        "workload": net.title,
        "weights": net.weights,
        "precision": result.precision,
        "batch": result.batch,
        "threads": result.thread_count,
        "options": result.options or {},
        "inputs": net.inputs,
        **({"input_scales": result.engine.input_scales} if result.engine.input_scales else {}),
        "outputs": net.outputs,
        "preprocessing": net.preprocessing,
        "needs": needs,
        "verdict": result.accuracy.verdict,
        "median_ms": result.timing.median_ms,
        "command": result.command,
        "objections": list(objections),
        "scores": [
            {
                "data": data.name,
                "items": data.items,
                "metrics": {name: asdict(metric) for name, metric in data.by_name.items()},
            }
            for data in scores
        ],
    }
