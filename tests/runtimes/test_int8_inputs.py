import onnx
import pytest

import bench
from tests.support.helpers import write
from tests.support.quantizing import BLOCKS, WITH_INT8

pytestmark = pytest.mark.slow
INT8 = {"precisions": "int8", "options": {"input_type": "int8"}}


@pytest.mark.parametrize("version", ["8.6.1", "11.0.0"])
def test_an_engine_takes_int8_and_runs_again_from_its_file(fake_gpu, version):
    device = fake_gpu(version=version, env=WITH_INT8)
    (built,) = bench.run(write(BLOCKS), devices=device, weights="seeded", streams=2, **INT8)
    (plain,) = bench.run(write(BLOCKS), devices=device, precisions="int8")
    assert built.outcome == "pass" and built.accuracy.error == pytest.approx(plain.accuracy.error, rel=0.2)
    shipped = bench.engine(built, "out")
    assert shipped.manifest["input_scales"] == built.engine.input_scales and built.engine.input_scales["data"]
    assert (
        onnx.load(shipped.path, "protobuf").graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.INT8
    )
    assert bench.run(shipped.path, reference=write(BLOCKS), devices=device)[0].outcome == "pass"


@pytest.mark.parametrize(
    ("change", "reason"), [({"precisions": "fp16"}, "Use --int8"), ({"keep_fp16": "stem"}, "no input goes")]
)
def test_it_is_unsupported_where_no_input_is_quantised(fake_gpu, change, reason):
    (result,) = bench.run(write(BLOCKS), devices=fake_gpu(env=WITH_INT8), **INT8 | change)
    assert result.status == "unsupported" and reason in result.reason
