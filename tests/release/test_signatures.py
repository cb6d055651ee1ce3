"""Every name of the first release is still there, and takes the arguments that it took.

In signatures.json, `=` marks an optional argument, `*` starts the keywords, and null is not a function.
"""

import inspect
import json
from pathlib import Path
from pkgutil import resolve_name
from typing import get_args

import numpy as np
import onnx
import pytest

import bench
from bench.agent.backends import open_backend
from bench.agent.backends.base import CpuEngine
from bench.agent.wire import Message
from bench.cli.positions import POSITIONS
from bench.devices.config import load_devices

V1 = Path(__file__).with_name("v1")
SIGNATURES = json.loads((V1 / "signatures.json").read_text())
COLOURS = str(V1 / "colours")
RENAMED = {"Entry": {"top1": "value"}, "Figures": {"launch_bound": "launch_remedy"}}


def require_arguments(function, name, released):
    own = [one for one in inspect.signature(function).parameters.values() if one.name not in ("self", "cls")]
    signature = inspect.Signature(own)
    for old, new in RENAMED.get(name, {}).items():
        released = released.replace(old, new)
    words = released.replace("*", "").split()
    signature.bind(**{word.rstrip("="): None for word in words})
    signature.bind(**{word: None for word in words if not word.endswith("=")})
    positions = [one.name for one in own if one.kind is one.POSITIONAL_OR_KEYWORD]
    if function.__module__.startswith("bench.cli.") and name in POSITIONS:
        positions = POSITIONS[name].split()
    in_order = released.partition("*")[0].replace("=", "").split()
    if function.__module__ != "bench.moved":  # it passes every argument on
        assert positions[: len(in_order)] == in_order, name


@pytest.mark.parametrize("module", SIGNATURES)
def test_each_name_takes_the_arguments_that_it_took(module):
    for name, released in SIGNATURES[module].items():
        found = resolve_name(f"{module}:{name}")
        if released is not None:
            require_arguments(found, name, released)


def test_commands_can_be_called_as_functions(capsys):
    from bench.cli.export import export
    from bench.cli.run import run
    from bench.cli.show import show

    show(COLOURS, None, 3, as_json=True)
    assert json.loads(capsys.readouterr().out)["inputs"]["data"][0] == 3
    export(COLOURS, Path("net.onnx"), None, 2)
    assert onnx.load("net.onnx").graph.input[0].type.tensor_type.shape.dim[0].dim_value == 2
    run([COLOURS], ["cpu"], out=Path("found"))
    assert [result.outcome for result in bench.load_results("found")] == ["pass"]
    with pytest.raises(TypeError, match="workload"):
        show(COLOURS, workload=COLOURS)


@pytest.mark.parametrize(("name", "flag"), [("InputShapes", "--input-shape"), ("KeepFp32", "--keep-fp32")])
def test_the_names_of_single_flags_give_those_flags(name, flag):
    assert get_args(resolve_name(f"bench.cli.options:{name}"))[1].default == flag


def test_an_engine_can_time_itself():
    workload = bench.load_workload(COLOURS)
    workload.export("net.onnx")
    backend, _ = open_backend("onnxruntime", {})
    engine = backend.build(Message({"precision": "fp32"}, {}, Path("net.onnx").read_bytes()))
    expected = engine.infer({"data": np.ones(workload.summary().inputs["data"].shape, np.float32)})
    figures, outputs = engine.time(0.01)
    assert figures["method"] == "wall-clock" and figures["samples_ms"] and not figures["launch_bound"]
    np.testing.assert_equal(outputs, expected)
    assert engine.exercise() >= 1
    assert engine.profile(seconds=0.01)


def test_a_host_ships_a_cell_in_the_opset_that_it_is_given():
    from bench.matrix.host import Host
    from bench.matrix.plan import Cell

    from bench.running.shipment import Wanted

    workload = bench.load_workload(COLOURS)
    cell, host = Cell(workload, load_devices()["cpu"], "fp32", 1, "quick", workload.summary(1)), Host()
    assert isinstance(cell.at_batch(2), Cell) and cell.effort == "quick"
    host.expect("cpu", cell, 11, "flags")
    older = host.shipment(cell, 11)
    assert older is host.shipment(cell, Wanted(opset=11), lambda done, total: None)
    assert older is not host.shipment(cell, opset=13, target="flags")
    host.close()


def test_renamed_fields_are_taken_and_read_by_their_old_names():
    from bench.data.dataset import Batch
    from bench.devices.replies import Figures
    from bench.reporting.pareto import Entry

    assert Entry(cell=None, basis="published", data="a set", top1=57.0, source="a paper").top1 == 57.0
    assert Figures(1.0, [1.0], None, True, "wall-clock", 1.0, None, launch_bound=True).launch_bound
    assert Batch(places=[0], tensor=(values := np.ones(3))).tensor is values


def test_bare_arrays_are_grouped_into_batches():
    from bench.data.dataset import in_batches

    batches = in_batches(enumerate(np.arange(3.0)), 2)
    assert [(one.places, one.tensor.tolist()) for one in batches] == [([0, 1], [0, 1]), ([2], [2, 2])]


def test_an_engine_can_time_itself_on_several_streams():
    class Doubling(CpuEngine):
        def run(self, inputs):
            return {"y": 2 * inputs["x"]}

        def twin(self):
            (other := Doubling()).infer({"x": np.float32(3)})
            return other

    figures, outputs = Doubling().twin().time_streams(2, 0.01)
    assert figures["sustained_ms"] > 0 and outputs == {"0/y": 6, "1/y": 6}
