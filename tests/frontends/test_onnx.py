import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import bench
from tests.support.helpers import assert_holds, run_onnx, write
from tests.support.onnx_nets import channels_last_decoder, classifier, model, node, save, weights


def refusal(path, batch=None, **options):
    with pytest.raises(bench.BenchError) as error:
        bench.load_workload(path, **options).to_onnx(batch)
    return str(error.value)


def test_a_dynamic_batch_takes_any_size_and_is_counted():
    summary = bench.load_workload(save(classifier())).summary(batch=3)
    assert (summary.inputs["x"].shape, summary.outputs) == ((3, 3, 8, 8), {"y": (3, 5)})
    assert (summary.parameters, summary.macs) == (108 + 720, 3888 + 720)


def test_onnx_runtime_is_the_reference_and_logits_are_checked():
    (result,) = bench.run(save(classifier()), devices="cpu", batches=2)
    assert (result.accuracy.verdict, result.accuracy.reference) == ("pass", "onnxruntime")
    assert result.accuracy.outputs.keys() == {"y", "logits"}


def test_caffe_does_not_run_it(caffe_device):
    assert bench.run(save(classifier()), devices="caffe")[0].status == "unsupported"


def test_other_open_sizes_are_asked_for():
    path = save(channels_last_decoder())
    assert "--input-shape x=1xSIZExSIZEx3" in refusal(path)
    assert "order of axes" in refusal(path, input_shapes="1x3x5x6")
    assert 'no input "z"' in refusal(path, input_shapes="z=1x5x6x3")
    assert "past the limit" in refusal(path, input_shapes="1x20000x20000x3")
    workload = bench.load_workload(path, input_shapes="5x6x3")
    assert run_onnx(workload.to_onnx(2), workload.inputs(2))["y"].shape == (2, 20, 24, 2)
    assert workload.summary().macs == 5 * 6 * 3 * 2 * 9


@pytest.mark.parametrize(("old", "new", "flat"), [(1, 5, (1, -1)), (1, 2, (1, 144)), (4, 1, (4, -1))])
def test_a_fixed_batch_is_changed_correctly(old, new, flat):
    fixed, free = (bench.load_workload(save(net)) for net in (classifier(old, flat), classifier()))
    inputs = free.inputs(new)
    assert_holds(run_onnx(fixed.to_onnx(new), inputs), run_onnx(free.to_onnx(new), inputs))


@pytest.mark.parametrize(
    ("nodes", "constants"),
    [
        ([node("Reshape", ["x", "s"], ["flat"]), node("Softmax", ["flat"], ["y"])], {"s": [-1]}),
        ([node("ReduceMean", ["x"], ["mean"]), node("Sub", ["x", "mean"], ["y"])], {}),
        ([node("Concat", ["x", "c"], ["y"], axis=1)], {"c": weights(1, 2)}),
    ],
)
def test_a_fixed_batch_that_cannot_be_changed_is_refused(nodes, constants):
    assert "fixed at batch 1 and cannot be given batch 2" in refusal(
        save(model(nodes, {"x": [1, 6]}, constants)), 2
    )


def test_external_data_is_read_from_beside_the_file():
    whole = bench.load_workload(save(classifier())).frontend.fingerprint()
    Path("sub").mkdir()
    path = save(
        classifier(), "sub/net.onnx", save_as_external_data=True, location="net.data", size_threshold=64
    )
    assert bench.load_workload(path).frontend.fingerprint() == whole
    Path("sub/net.data").write_bytes(b"short")
    assert "external data cannot be read" in refusal(path)
    Path("sub/net.data").unlink()
    assert "external data cannot be read" in refusal(path)


def in_a_hub_s_cache(has_shared_store=False):
    """Saves a classifier as links to blobs, which newer caches link to a store that repositories share."""
    save(classifier(), "m.onnx", save_as_external_data=True, location="m.data", size_threshold=64)
    for name, blob in (("m.onnx", "1a"), ("m.data", "2b")):
        place = Path("hub/repo/blobs", blob)
        place.parent.mkdir(parents=True, exist_ok=True)
        if has_shared_store:
            write(Path(name).read_bytes(), f"hub/blobs/{blob}/{blob}")
            place.symlink_to(f"../../blobs/{blob}/{blob}")
        else:
            write(Path(name).read_bytes(), place)
        Path(name).unlink()
        (link := Path("hub/repo/snapshots/main/onnx", name)).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(f"../../../blobs/{blob}")
    return link.with_name("m.onnx")


@pytest.mark.parametrize("has_shared_store", [False, True])
def test_a_file_and_its_data_may_be_links(has_shared_store):
    whole = bench.load_workload(save(classifier())).frontend.fingerprint()
    workload = bench.load_workload(path := in_a_hub_s_cache(has_shared_store))
    workload.export("out/exported.onnx")
    with pytest.raises(bench.BenchError, match="it would be lost"):
        workload.export(path.with_name("m.data").resolve())
    bench.add(bench.pack(bench.new(workload, "mine")), name="added")
    shutil.rmtree("hub")
    assert workload.frontend.fingerprint() == bench.load_workload("added").frontend.fingerprint() == whole
    inputs = workload.inputs(1)
    assert_holds(run_onnx(onnx.load("out/exported.onnx"), inputs), run_onnx(workload.to_onnx(), inputs))


@pytest.mark.parametrize("way", ["link", "parent", "absolute", "attribute"])
def test_a_linked_file_still_may_not_point_elsewhere(way):
    path = in_a_hub_s_cache()
    private = write(path.with_name("m.data").read_bytes(), "hub/private").absolute()
    net = onnx.load(path, load_external_data=False)
    outside = [tensor for tensor in net.graph.initializer if tensor.external_data]
    if way == "link":
        path.with_name("m.data").unlink()
        path.with_name("m.data").symlink_to(private)
    else:
        outside[0].external_data[0].value = str(private) if way == "absolute" else "../../../../private"
    if way == "attribute":
        net.graph.node.insert(0, node("Constant", [], [outside[0].name], value=outside[0]))
        net.graph.initializer.remove(outside[0])
    path.write_bytes(net.SerializeToString())
    assert "outside the model's folder" in refusal(path)


def test_a_package_has_the_data_of_constant_nodes_too():
    constant = node("Constant", [], ["c"], value=onnx.numpy_helper.from_array(weights(1, 600), "c"))
    net = model([constant, node("Add", ["x", "c"], ["y"])], {"x": [1, 600]}, {})
    path = save(net, save_as_external_data=True, location="c.data", convert_attribute=True)
    fingerprint = bench.load_workload(path).frontend.fingerprint()
    assert bench.load_workload(bench.new(path, "mine")).frontend.fingerprint() == fingerprint
    assert Path("mine/c.data").is_file()


def test_output_cuts_the_graph():
    workload = bench.load_workload(save(classifier()), outputs="relu")
    outputs = run_onnx(workload.to_onnx(), workload.inputs(1))
    assert list(outputs) == ["relu"] and np.min(outputs["relu"]) == 0


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("net.uff", "x", "tf2onnx"),
        ("net.PB", "x", "tf2onnx"),
        ("net.onnx", classifier().SerializeToString()[:900], "truncated"),
        ("net.onnx", "version https://example.invalid/git-lfs/spec/v1", "Git LFS"),
        (
            "net.onnx",
            model([node("Mystery", ["x"], ["y"])], {"x": [1, 2]}, {}).SerializeToString(),
            "Mystery",
        ),
    ],
    ids=lambda value: value[:10] if isinstance(value, str) else "",
)
def test_other_files_are_named(name, content, cause):
    assert cause in refusal(write(content, name))


def test_weights_are_not_taken_beside_it():
    assert "holds its own weights" in refusal(save(classifier()), weights="w.caffemodel")
