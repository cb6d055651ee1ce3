import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import bench
from tests.support import warm_cli

ROOT = Path(__file__).parents[2]
STORED = ROOT / "benchmarks/results"


def layer(kind, options="", bottom="data", top="out", name=None):
    blobs = [("bottom", blob) for blob in bottom.split()] + [("top", blob) for blob in top.split()]
    wiring = " ".join(f'{role}: "{blob}"' for role, blob in blobs)
    return f'layer {{ name: "{name or top.replace(" ", "_")}" type: "{kind}" {wiring} {options} }}\n'


def data(*shape, name="data"):
    dims = " ".join(f"dim: {size}" for size in shape)
    return layer("Input", f"input_param {{ shape {{ {dims} }} }}", "", name)


def write(text, name="net.prototxt"):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


def load(text, weights=None, **options):
    return bench.load_workload(write(text), weights, **options)


def run_onnx(model, inputs):
    onnx.checker.check_model(model, full_check=True)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    names = [output.name for output in model.graph.output]
    return dict(zip(names, session.run(names, dict(inputs)), strict=True))


def inputs_of(workload):
    return workload.inputs(workload.summary().batch)


def assert_holds(outputs, expected):
    assert outputs.keys() == expected.keys()
    for name, wanted in expected.items():
        assert outputs[name].shape == wanted.shape, name
        got, wanted = np.maximum(outputs[name], -1e30), np.maximum(wanted, -1e30)
        np.testing.assert_allclose(got, wanted, rtol=1e-3, atol=1e-4, err_msg=name)


def cli(*arguments):
    """Runs the `bench` command in a process of its own."""
    words = [str(argument) for argument in arguments]
    if warm_cli.can_fork():
        done = warm_cli.run_forked(words)
    else:
        done = subprocess.run([sys.executable, "-m", "bench", *words], capture_output=True, text=True)
    assert "Traceback" not in done.stderr, done.stderr
    return done


TINY = (
    data(1, 3, 8, 8)
    + layer("Convolution", "convolution_param { num_output: 4 kernel_size: 3 }", top="conv")
    + layer("ReLU", "", "conv", "conv", name="relu")
    + layer("InnerProduct", "inner_product_param { num_output: 5 }", "conv", "fc")
    + layer("Softmax", "", "fc", "prob")
)
