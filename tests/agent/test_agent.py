import ast
import io
import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import bench
from bench.agent import hardware, wire
from bench.devices.config import add_device
from tests.support.helpers import ROOT, TINY, write

SOURCES = sorted((ROOT / "bench/agent").rglob("*.py"))
DTYPES = st.sampled_from(["f4", "f2", ">f4", "i8", "u1", "?"])


@pytest.mark.slow
@given(st.text(), arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0)), st.binary())
def test_messages_arrive_as_sent(name, array, payload):
    stream = io.BytesIO()
    wire.send(stream, {"name": name}, {name: array.T}, [payload])
    message = wire.receive(io.BytesIO(stream.getvalue()))
    assert (message.fields, message.payload) == ({"name": name}, payload)
    np.testing.assert_array_equal(message.arrays[name], array.T, strict=True)
    with pytest.raises(EOFError):
        wire.receive(io.BytesIO(stream.getvalue()[:-1]))


def test_the_agent_imports_nothing_else_of_bench():
    for path in SOURCES:
        depth = len(path.relative_to(ROOT / "bench/agent").parts)
        for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 6))):
            if isinstance(node, ast.ImportFrom):
                assert node.level <= depth and not (node.module or "").startswith("bench"), path
            if isinstance(node, ast.Import):
                assert not any(alias.name.startswith("bench") for alias in node.names), path


def test_a_real_python_3_6_runs_a_workload(python36):
    assert subprocess.check_output([python36, "-V"]).startswith(b"Python 3.6")
    add_device("old", {"python": python36, "backend": "onnxruntime"})
    assert bench.run("squeezenet1.1", devices="old")[0].accuracy.verdict == "pass"


def test_a_folder_named_like_a_runtime_does_not_hide_it():
    write("raise SystemExit", "onnxruntime/__init__.py")
    assert bench.run(write(TINY), devices="cpu")[0].status == "ok"


@pytest.mark.parametrize(
    ("compatible", "board"),
    [
        ("nvidia,quill\0nvidia,tegra186\0", "tx2"),
        ("nvidia,jetson-cv\0nvidia,tegra210\0", "tx1"),
        ("nvidia,p3449-0000-b00+p3448-0000-b00\0nvidia,jetson-nano\0nvidia,tegra210\0", "nano"),
        ("nvidia,p3509-0000+p3668-0001\0nvidia,tegra194\0", "xavier-nx"),
        ("nvidia,p2822-0000+p2888-0001\0nvidia,tegra194\0", "agx-xavier"),
        ("nvidia,p3737-0000+p3701-0000\0nvidia,tegra234\0", "orin"),
        ("raspberrypi,4-model-b\0brcm,bcm2711\0", None),
    ],
)
def test_boards_are_told_by_their_device_tree(compatible, board):
    write(compatible, "root/proc/device-tree/compatible")
    assert hardware.describe("root")["board"] == board
