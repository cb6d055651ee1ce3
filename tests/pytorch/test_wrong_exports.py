"""An export that differs from its module fails, and `diagnose` names the module."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import bench
from tests.support.modules import built, model_file, run_one

pytestmark = pytest.mark.usefixtures("torch")


@pytest.mark.parametrize(
    "gate",
    [
        "x * (self.fc(x).tanh() if exporting else self.fc(x).sigmoid())",
        "self.fc(x * (1.01 if exporting else 1))",
        "x if exporting else x * 2",
        "x * 2 if exporting else x",
        "x if exporting else self.fc(x)",
    ],
)
def test_a_module_that_exports_wrongly_is_named(gate):
    result = run_one(name := model_file(gate))
    assert result.outcome == "fail" and "against pytorch" in result.reason and not result.timing.median_ms
    assert bench.diagnose(name, device="cpu").first_wrong == "gate"


def test_a_right_export_matches_at_every_module():
    found = bench.diagnose(model_file(), device="cpu", batch=3)
    assert (found.verdict, found.reference) == ("pass", "pytorch") and {b.state for b in found.blobs} == {
        "ok"
    }
    assert [b.layer for b in found.blobs] == [
        "stem.0",
        "stem.1",
        "stem.2",
        "Net",
        "gate.fc",
        "gate",
        "output",
    ]


def test_somebody_else_s_export_is_checked_against_its_module(torch):
    torch.onnx.export(
        built(), (torch.zeros(1, 3, 12, 12),), "m.onnx", input_names=["image"], external_data=False
    )
    name = model_file()
    assert any("against itself" in warning for warning in run_one("m.onnx").warnings)
    for reference in (name, "model.py:bare", built()):
        result = run_one("m.onnx", reference=reference, batches=2)
        assert (result.outcome, result.accuracy.reference) == ("pass", "pytorch")
        assert not any("against itself" in warning for warning in result.warnings)
    model = onnx.load("m.onnx")
    weight = next(tensor for tensor in model.graph.initializer if list(tensor.dims) == [8, 8])
    weight.CopyFrom(
        numpy_helper.from_array(np.ascontiguousarray(numpy_helper.to_array(weight).T), weight.name)
    )
    onnx.save(model, "wrong.onnx")
    assert run_one("wrong.onnx").outcome == "pass" and run_one("wrong.onnx", reference=name).outcome == "fail"
    found = bench.diagnose(bench.load_workload("wrong.onnx", reference=name), device="cpu")
    assert (found.verdict, found.first_wrong, found.reference) == ("fail", "gate.fc", "pytorch")
    assert bench.diagnose(bench.load_workload("m.onnx", reference=name), device="cpu").verdict == "pass"


def test_a_seeded_export_is_checked_against_the_seeded_module():
    bench.load_workload("timm:test_resnet").export("seeded.onnx")
    assert run_one("seeded.onnx", reference="timm:test_resnet").outcome == "pass"


def test_pytorch_s_default_export_of_a_transformer_is_lowered_for_tensorrt_8(torch, fake_gpu):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True).eval()
    torch.onnx.export(layer, (torch.zeros(1, 5, 8),), "layer.onnx")
    assert "Gelu" in {node.op_type for node in onnx.load("layer.onnx").graph.node}
    for version, opset in (("8.6.1", 17), ("8.2.1", 13)):
        device = fake_gpu(version=version, cache=version)
        assert run_one("layer.onnx", devices=device, precisions="fp16", reference=layer).outcome == "pass"
        (sent,) = map(onnx.load_model_from_string, (p.read_bytes() for p in Path(version).glob("*.graph")))
        onnx.checker.check_model(sent, full_check=True)
        assert sent.opset_import[0].version == opset
