"""Every tensor that a module returns is an output, whatever holds it."""

import subprocess
import sys

import numpy as np
import pytest

import bench
from tests.support.helpers import run_onnx, write

pytestmark = pytest.mark.usefixtures("torch")
MODEL = """
from collections import defaultdict, deque, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from transformers.utils import ModelOutput

@dataclass(slots=True)
class Plain:
    values: object
    note: object = None

@dataclass
class Registered:
    values: object
    note: object = None

@dataclass
class Scores(ModelOutput):
    loss: object = None
    logits: object = None
    hidden_states: object = None

Pair = namedtuple("Pair", "left right")

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.wide = torch.nn.Linear(8, 3), torch.nn.Linear(8, 64)
    def forward(self, x):
        a, b = self.head(x), self.wide(x)
        return RESULT

def build():
    torch.export.register_dataclass(Registered, serialized_type_name=f"{__name__}.Registered")
    return Net().eval(), torch.zeros(1, 8)
"""


def assert_gives(name, outputs, devices):
    results = bench.run(name, devices=devices)
    assert [result.outcome for result in results] == ["pass"] * len(devices)
    workload = bench.load_workload(name)
    inputs, module = workload.inputs(1), workload.frontend.network.module
    found, state = run_onnx(workload.to_onnx(), inputs), module.state_dict()
    assert list(found) == outputs and workload.summary().macs == 8 * (3 + 64)
    for output, layer in zip(outputs, ("head", "wide"), strict=True):
        wanted = inputs["x"] @ state[f"{layer}.weight"].numpy().T + state[f"{layer}.bias"].numpy()
        np.testing.assert_allclose(found[output], wanted, atol=1e-5)
    assert all(list(result.accuracy.outputs) == outputs for result in results)


@pytest.mark.parametrize(
    ("result", "outputs", "devices"),
    [
        ("Registered(a, Plain([b]))", ["values", "note_values_0"], ["cpu", "torch"]),
        ("{'logits': a, 'more': Plain(b, 'text')}", ["logits", "more_values"], ["cpu"]),
        ("Scores(logits=a, hidden_states=Pair(None, b))", ["logits", "hidden_states_right"], ["cpu"]),
        ("SimpleNamespace(a=a, rest=deque([b]), net=self)", ["a", "rest_0"], ["cpu"]),
        ("{'a_b': a, 'a': {'b': b}}", ["a_b", "a_b_"], ["cpu"]),
    ],
)
def test_all_outputs_are_kept(result, outputs, devices):
    assert_gives(f"{write(MODEL.replace('RESULT', result), 'model.py')}:build", outputs, devices)


@pytest.mark.parametrize("result", ["a, {b}", "a, (one for one in [b])"])
def test_outputs_without_an_order_are_refused(result):
    write(MODEL.replace("RESULT", result), "model.py")
    with pytest.raises(bench.BenchError, match="must be in a tuple"):
        bench.load_workload("model.py:build").summary()


def test_a_program_needs_none_of_the_classes_that_it_returned():
    result = "Registered(Scores(logits=a), defaultdict(list, rest=[b]))"
    saving = "net, x = build(); torch.export.save(torch.export.export(net, (x,)), 'm.pt2')"
    subprocess.run([sys.executable, write(MODEL.replace("RESULT", result) + saving, "save.py")], check=True)
    assert_gives("m.pt2", ["values_logits", "note_rest_0"], ["cpu"])
