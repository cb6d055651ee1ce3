"""Converts a workload for ranges of sizes, and runs the one graph at several of them."""

from pathlib import Path

import numpy as np
import onnx

from bench.calibration.planning import plan_calibration
from bench.converters.base import Variant
from bench.converters.table import convert
from bench.core.options import BuildOptions, QuantizationOptions
from bench.core.sizes import BATCH, Range
from bench.frontends.onnx.probe import Probe
from bench.frontends.onnx.reading import graph_of
from bench.precision.targets import Target


def variant_of(workload, precision="fp32", options=None, **ranges):
    ranges = {name: Range(*sizes) for name, sizes in ranges.items()}
    best = {name: own.best for name, own in ranges.items()}
    workload, batch = workload.with_dims(best), best.get(BATCH, 1)
    calibration = plan_calibration(workload, QuantizationOptions()) if precision == "int8" else None
    build = BuildOptions(precision, **options or {})
    return Variant(workload, build, batch, workload.summary(batch), calibration, ranges)


def converted(variant, **target):
    return convert(variant, Target(**target), lambda done, total: None)


def model_of(conversion):
    model = onnx.ModelProto.FromString(b"".join(conversion.main.files.model))
    onnx.checker.check_model(model, full_check=True)
    return model


def probe_of(conversion):
    return Probe(graph_of(model_of(conversion), Path("net.onnx")), is_optimized=False)


def assert_same_as_fixed(conversion, workload, *sizes, tolerance=1e-5):
    """Compares the graph with the workload's own fixed graph at each of the sizes."""
    probe = probe_of(conversion)
    for own in sizes:
        sized, batch = workload.with_dims(own), own.get(BATCH, 1)
        inputs = sized.inputs(batch)
        assert_close(
            probe.run(inputs), Probe(sized.frontend.graph(batch, logits=True)).run(inputs), tolerance
        )


def assert_close(got, wanted, tolerance=1e-5):
    for name, values in wanted.items():
        assert got[name].shape == values.shape
        assert np.linalg.norm(np.float64(got[name]) - values) <= tolerance * np.linalg.norm(
            np.float64(values)
        )
