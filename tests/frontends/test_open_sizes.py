"""One graph for ranges of sizes, from ONNX files and Caffe definitions."""

import onnx
import pytest

import bench
from bench.converters.graphs import simulated_pair
from bench.converters.ranges import require_ranges
from bench.core.sizes import Range
from bench.frontends.onnx.probe import Probe
from bench.frontends.ranges import FixedSize
from tests.support import nets, onnx_nets
from tests.support.helpers import cli, data, layer, load
from tests.support.onnx_nets import from_text
from tests.support.open_graphs import (
    assert_close,
    assert_same_as_fixed,
    converted,
    model_of,
    probe_of,
    variant_of,
)
from tests.support.quantizing import BLOCKS, conv
from tests.support.tiny_onnx import text_net

BATCHES = [{"batch": size} for size in (1, 2, 5)]


def dims_of(value):
    return [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]


def test_named_sizes_are_left_open_and_the_backend_gets_their_shapes():
    workload = bench.load_workload(text_net(), dims={"sequence": 8})
    conversion = converted(variant_of(workload, batch=(1, 2, 5), sequence=(3, 8, 20)))
    shapes = [[1, 3], [2, 8], [5, 20]]
    assert conversion.main.fields == {"ranges": {"input_ids": shapes, "attention_mask": shapes}}
    ports = model_of(conversion).graph
    assert (dims_of(ports.input[0]), dims_of(ports.output[0])) == (["batch", "sequence"], ["batch", 2])
    assert_same_as_fixed(conversion, workload, {"batch": 1, "sequence": 3}, {"batch": 5, "sequence": 11})


def test_a_size_without_a_range_stays_fixed():
    workload = bench.load_workload(onnx_nets.save(onnx_nets.channels_last_decoder()), dims={"resolution": 6})
    conversion = converted(variant_of(workload, batch=(2, 2, 2), resolution=(3, 6, 9)))
    assert dims_of(model_of(conversion).graph.input[0]) == [2, "height", "width", 3]
    assert_same_as_fixed(conversion, workload, {"batch": 2, "resolution": 3}, {"batch": 2, "resolution": 7})


@pytest.mark.parametrize("flat", [(1, 144), (1, -1), (-1, 144)])
@pytest.mark.parametrize("best", [1, 2])
def test_a_file_with_a_fixed_batch_takes_a_range(flat, best):
    workload = bench.load_workload(onnx_nets.save(onnx_nets.classifier(1, flat)))
    conversion = converted(variant_of(workload, batch=(1, best, 5)))
    assert "Shape" not in {node.op_type for node in model_of(conversion).graph.node}
    assert_same_as_fixed(conversion, workload, *BATCHES)


def test_a_batch_that_is_no_reshapes_to_copy_is_read_from_the_input():
    text = """(float[1,2,4,4] x) => (float[1,3,128] y) {
        large = Resize(x, "", "", sizes)
        flat = Reshape(large, row)
        y = Expand(flat, thrice) }"""
    workload = bench.load_workload(from_text(text, sizes=[1, 2, 8, 8], row=[1, 1, -1], thrice=[1, 3, 128]))
    assert_same_as_fixed(converted(variant_of(workload, batch=(1, 2, 5))), workload, *BATCHES)


def test_a_layer_that_holds_a_size_is_named():
    text = """(float[n,seq,4] x) => (float[n,32] y) { [flatten] y = Reshape(x, shape) }"""
    workload = bench.load_workload(from_text(text, shape=[0, 32]), dims={"sequence": 8})
    with pytest.raises(
        FixedSize, match=r'sequence=4..8..16, as the layer "flatten" \(Reshape\) fails at seq'
    ):
        require_ranges(workload, 1, {"sequence": Range(4, 8, 16)})


def test_a_size_that_the_file_fixes_is_refused():
    workload = bench.load_workload(onnx_nets.save(onnx_nets.classifier()))
    with pytest.raises(FixedSize, match='no open size named "resolution"'):
        require_ranges(workload, 1, {"resolution": Range(4, 8, 16)})


@pytest.mark.parametrize("target", ["cpu", "flags"])
def test_int8_is_what_the_check_simulates_at_each_size(target):
    workload = bench.load_workload(onnx_nets.save(onnx_nets.classifier(1, (1, 144))))
    variant = variant_of(workload, "int8", batch=(1, 2, 5))
    conversion = converted(variant, quantized_as=target)
    for batch in (1, 5):
        rounded, inputs = simulated_pair(variant, conversion.scheme, batch)[1], workload.inputs(batch)
        assert_close(probe_of(conversion).run(inputs), Probe(rounded).run(inputs))


# These hold the batch in their weights, or have time on their first axis.
NOT_BATCHED = {"scale-by-bottom", "lstm", "lstm-static-exposed", "lstm-unit", "rnn-static"}


@pytest.mark.slow
def test_every_caffe_layer_takes_a_range_of_batches():
    for name in nets.ALL.keys() - NOT_BATCHED:
        workload = load(nets.ALL[name])
        conversion = converted(variant_of(workload, batch=(1, 2, 8)))
        assert_same_as_fixed(conversion, workload, {"batch": 1}, {"batch": 7}, tolerance=1e-4)


FULLY_CONVOLUTIONAL = (
    data(1, 3, 16, 16)
    + conv("stem", "data", 4, relu=True)
    + layer("Pooling", "pooling_param { pool: MAX kernel_size: 3 stride: 2 }", "stem", "pool")
    + layer("Deconvolution", "convolution_param { num_output: 2 kernel_size: 6 stride: 2 }", "pool", "up")
    + layer("Crop", "crop_param { axis: 2 offset: 1 }", "up stem", "mask")
    + layer("Pooling", "pooling_param { pool: AVE global_pooling: true }", "pool", "mean")
)


def test_a_fully_convolutional_caffe_net_takes_any_picture():
    workload = load(FULLY_CONVOLUTIONAL)
    conversion = converted(variant_of(workload, batch=(1, 1, 3), resolution=(8, 16, 24)))
    assert_same_as_fixed(conversion, workload, {"batch": 3, "resolution": 9}, {"resolution": 22})
    oblong = load(FULLY_CONVOLUTIONAL, input_shapes="1x3x11x20")
    assert_same_as_fixed(conversion, oblong, {})


@pytest.mark.parametrize(
    ("net", "cause"),
    [
        (BLOCKS, r'"fc" \(InnerProduct\) has weights for an input of 1×32×2×2'),
        (nets.ALL["pool-ave-overhang"], r'"out" \(Pooling\) is converted differently'),
    ],
    ids=["weights", "windows"],
)
def test_a_caffe_layer_that_needs_one_size_is_named(net, cause):
    with pytest.raises(FixedSize, match=f"{cause}.*--dim resolution=12,16,40"):
        converted(variant_of(load(net), resolution=(12, 16, 40)))


@pytest.mark.slow
def test_export_writes_the_open_graph():
    done = cli("export", text_net(), "-o", "open.onnx", "--batch", "1..4", "--dim", "sequence=2..8..9")
    assert done.returncode == 0, done.stderr
    assert dims_of(onnx.load("open.onnx").graph.input[0]) == ["batch", "sequence"]


@pytest.mark.parametrize("ranges", [{"batch": (1, 2, 5)}, {"batch": (1, 2, 5), "resolution": (4, 6, 9)}])
@pytest.mark.parametrize("depth", [1, 2])
def test_int8_passes_that_write_shapes_leave_them_open(ranges, depth):
    """3-D pooling becomes two poolings, and ONNX's converter flattens the input of an old Softmax."""
    text = f"""(float[n,2,4,h,w] x) => (float[n,3,d,a,b] y) {{
        wide = Conv(x, kernel)
        pooled = MaxPool<kernel_shape=[{depth},2,2], strides=[{depth},2,2]>(wide)
        scores = Conv(pooled, last)
        y = Softmax<axis=1>(scores) }}"""
    file = from_text(text, opset=11, kernel=(4, 2, 1, 1, 1), last=(3, 4, 1, 1, 1))
    workload = bench.load_workload(file, dims={"resolution": 6})
    conversion = converted(variant_of(workload, "int8", **ranges), quantized_as="flags")
    assert ["MaxPool"] * depth == [n.op_type for n in model_of(conversion).graph.node if "Pool" in n.op_type]
    sizes = {name: own[2] for name, own in ranges.items()}
    sized = variant_of(workload.with_dims(sizes), "int8")
    rounded, inputs = simulated_pair(sized, conversion.scheme, 5)[1], sized.workload.inputs(5)
    assert_close(probe_of(conversion).run(inputs), Probe(rounded, is_optimized=False).run(inputs))


def test_an_open_graph_is_lowered_for_an_old_runtime():
    text = """(float[n,4,seq] x) => (float[n,4,seq] y) {
        normal = GroupNormalization<num_groups=2>(x, scale, shift)
        rows = Shape<start=0, end=1>(x)
        shape = Concat<axis=0>(rows, rest)
        flat = Reshape<allowzero=1>(normal, shape)
        y = Softmax<axis=-1>(flat) }"""
    file = from_text(text, opset=21, scale=(4,), shift=(4,), rest=[4, -1])
    workload = bench.load_workload(file, dims={"sequence": 6})
    conversion = converted(variant_of(workload, batch=(1, 2, 5), sequence=(2, 6, 9)), lowers_to=13)
    assert model_of(conversion).opset_import[0].version == 13
    assert_same_as_fixed(conversion, workload, {"batch": 5, "sequence": 3})
