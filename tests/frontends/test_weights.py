import numpy as np
import pytest

import bench
from tests.support import nets
from tests.support.caffemodels import BLOBS, caffemodel
from tests.support.helpers import TINY, load, run_onnx, write
from tests.support.onnx_nets import weights

STORED = {"conv": [weights(4, 3, 3, 3), weights(4)], "fc": [weights(5, 144), weights(5)]}


def loaded(content, text=TINY):
    return load(text, write(content, "w.caffemodel"))


def constants(workload):
    return [array.tolist() for array in workload.frontend.graph(None).weights.values()]


@pytest.mark.parametrize("version", [0, 1, 2])
@pytest.mark.parametrize("blob", BLOBS)
def test_every_dialect_gives_the_same_values(version, blob):
    expected = [array.tolist() for arrays in STORED.values() for array in arrays]
    assert constants(loaded(caffemodel({"extra": [weights(2)]} | STORED, version, blob))) == expected


@pytest.mark.parametrize("version", [0, 1])
def test_live_caffe_reads_our_old_style_files_as_we_do(live_caffe, tmp_path, version):
    workload = load(TINY, write(caffemodel(STORED, version, "legacy"), "weights.caffemodel"))
    inputs = workload.inputs(1)
    expected = live_caffe.run(tmp_path, inputs)["prob"]
    np.testing.assert_allclose(run_onnx(workload.to_onnx(), inputs)["prob"], expected, rtol=1e-4)


@pytest.mark.parametrize("blob", ["facebook", "video-caffe"])
def test_five_axis_blobs_fill_a_3d_net(blob):
    stored = {"c": [weights(3, 2, 2, 3, 3), weights(3)], "fc": [weights(4, 216), weights(4)]}
    assert constants(loaded(caffemodel(stored, 1, blob), nets.FACEBOOK_1_0))[0] == stored["c"][0].tolist()


def test_one_layer_of_a_sharing_pair_is_enough():
    workload = loaded(caffemodel({"b": [weights(3, 378), weights(3)]}), nets.STOCK["shared-weights"])
    same = workload.inputs(2)["data"]
    outputs = run_onnx(workload.to_onnx(), {"data": same, "other": same})
    assert workload.summary().parameters == 3 * 378 + 3
    assert outputs["a"].tolist() == outputs["b"].tolist()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (caffemodel(STORED)[:-100], "truncated"),
        (b"", "is empty"),
        (b"version https://example.invalid/git-lfs/spec/v1\noid sha256:0\nsize 5", "Git LFS pointer"),
        (b"\n\n<!DOCTYPE html>\n<html>", "HTML page"),
        (b"\x89HDF\r\n", "HDF5"),
        (TINY, "swapped"),
        (
            caffemodel(STORED | {"fc": [weights(5, 100), weights(5)]}),
            r':4: layer "fc" has 500 weights \(5×100\).*5×144',
        ),
        (caffemodel(STORED | {"fc": [weights(144, 5), weights(5)]}), r"\(144×5\).*\(5×144\)"),
        (caffemodel(STORED | {"fc": [weights(5, 144)]}), "bias_term"),
        (
            caffemodel({"conv": STORED["conv"], "fc1": STORED["fc"]}),
            'needs weights of 5×144 and 5.*mean "fc1"',
        ),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_wrong_file_gives_its_cause(content, cause):
    with pytest.raises(bench.BenchError, match=cause):
        loaded(content)


def test_two_learned_layers_with_one_name_are_refused():
    with pytest.raises(bench.BenchError, match="name of an earlier layer"):
        loaded(caffemodel(STORED), TINY.replace('name: "fc"', 'name: "conv"'))
