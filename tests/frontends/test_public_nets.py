"""Other people's files, read from BENCH_TEST_DATA."""

import json
import shutil

import pytest

import bench
from tests.support.helpers import assert_holds, inputs_of, run_onnx
from tests.support.merging import shared_cases

REFUSED = {
    "bvlc-alexnet-solver": "solver",
    "bvlc-siamese-train-test": "--input-shape",
    "digits-lenet-all-in-one": "--stage",
    "faster-rcnn-vgg16": "(?s)Python.*ROIPooling",
    "jetson-detectnet": "Python",
    "mobilenet-ssd": "DetectionOutput",
    "pspnet-50": '"BN"',
}


def index(shared):
    for entry in json.loads((shared / "data/nets/index.json").read_text()):
        yield shared / "data/nets" / entry["file"], entry | entry.get("with_batch_size_1", {})


def test_the_cases_hold(shared, subtests):
    for case in shared_cases(shared):
        with subtests.test(case.name):
            assert_holds(run_onnx(case.model, case.inputs), case.expected)


@pytest.mark.slow
def test_each_net_imports_as_indexed_or_is_refused_by_name(shared, subtests):
    for path, entry in index(shared):
        with subtests.test(path.name):
            if path.stem in REFUSED:
                with pytest.raises(bench.BenchError, match=REFUSED[path.stem]):
                    bench.load_workload(path)
                continue
            summary = bench.load_workload(path, stages=entry.get("stage", ())).summary()
            inputs = {name: list(spec.shape) for name, spec in summary.inputs.items()}
            assert entry["parameters"] in (None, summary.parameters)
            if entry["kind"] == "train_val":
                assert entry["inputs"] is None or inputs == {"data": entry["inputs"]["data"]}
            elif entry["inputs"]:
                assert inputs == entry["inputs"]
                assert {name: list(shape) for name, shape in summary.outputs.items()} == entry["outputs"]


def test_nets_with_weights_match_live_caffe(shared, live_caffe, tmp_path):
    trained = [(path, path.with_name(entry["weights"])) for path, entry in index(shared) if entry["weights"]]
    squeezenet = shared / "data/squeezenet-trained"
    for definition, weights in [
        *trained,
        (squeezenet / "deploy.prototxt", squeezenet / "weights.caffemodel"),
    ]:
        shutil.copyfile(definition, "net.prototxt")
        shutil.copyfile(weights, "weights.caffemodel")
        workload = bench.load_workload(definition, weights)
        inputs = inputs_of(workload)
        assert_holds(run_onnx(workload.to_onnx(), inputs), live_caffe.run(tmp_path, inputs))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "options"),
    [
        (
            "nets/mobilenet-ssd.prototxt",
            {"outputs": ["mbox_loc", "mbox_conf_flatten"], "dims": "resolution=96"},
        ),
        ("nets/bvlc-siamese-train-test.prototxt", {"input_shapes": "2x28x28"}),
        ("nets/se-resnet-50.prototxt", {}),
        ("nets/densenet-121.prototxt", {"dims": "resolution=64"}),
        (
            "ck-packages/caffemodel-deepscale-squeezenet-1.1-explicit-window-global-pooling/deploy.prototxt",
            {},
        ),
    ],
)
def test_fork_nets_pass_against_caffe(shared, caffe_device, file, options):
    (result,) = bench.run(shared / "data" / file, devices="cpu", **options)
    assert (result.accuracy.verdict, result.accuracy.reference) == ("pass", "caffe"), result.reason


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("alexnet", "bvlc-alexnet"),
        ("squeezenet1.0", "squeezenet-1.0"),
        ("squeezenet1.1", "squeezenet-1.1"),
        ("vgg16", "vgg-16"),
        ("resnet50", "resnet-50"),
        ("c3d", "video-caffe-c3d-ucf101"),
        ("googlenet", "bvlc-googlenet"),
        ("mobilenet", "mobilenet-v1"),
    ],
)
def test_built_ins_are_the_published_nets(shared, name, file):
    """Seeded weights go by layer name, so equal graphs mean that the published weights fit."""
    ours, theirs = (
        bench.load_workload(w).frontend.graph(1) for w in (name, shared / f"data/nets/{file}.prototxt")
    )
    for mine, published in zip(ours.skeleton.graph.node, theirs.skeleton.graph.node, strict=True):
        assert (mine.op_type, mine.attribute, mine.input) == (
            published.op_type,
            published.attribute,
            published.input,
        )
    assert all((array == theirs.weights[key]).all() for key, array in ours.weights.items())
