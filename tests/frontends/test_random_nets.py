"""Random nets of stock layers. What we import must match live Caffe, and what Caffe runs we must import."""

import os
import shutil

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import bench
from tests.support.helpers import assert_holds, data, inputs_of, layer, load, run_onnx

pytestmark = pytest.mark.slow


def window(random, pooling):
    def pair(name, low, high):
        if random.random() < 0.6:
            return f"{'kernel_size' if name == 'kernel' else name}: {random.randint(low, high)}"
        return f"{name}_h: {random.randint(low, high)} {name}_w: {random.randint(low, high)}"

    stride, pad = pair("stride", 1, 5 if pooling else 3), pair("pad", 0, random.randint(0, 2))
    return f"{pair('kernel', 1, 5)} {stride} {pad}"


def random_layer(random, shapes, number, text):
    """Its text. `shapes` holds the blobs so far, the newest last."""
    pick, flag = random.choice, lambda: random.choice(["true", "false"])
    bottom = list(shapes)[-1] if random.random() < 0.8 else pick(list(shapes))
    shape = shapes[bottom]
    axis = random.randrange(-len(shape), len(shape))
    twin = pick([name for name in shapes if shapes[name] == shape])
    group = pick([g for g in (1, 2, 3) if (*shape, 1)[1] % g == 0])
    convolution = (
        f"convolution_param {{ num_output: {group * random.randint(1, 3)} group: {group} bias_term: {flag()} "
        f"dilation: {pick([1, 1, 2])} {window(random, False)} }}"
    )
    pooling = f"pooling_param {{ pool: {pick(['MAX', 'AVE'])} {window(random, True)} }}"
    region = pick(["ACROSS_CHANNELS", "WITHIN_CHANNEL"])
    on_maps = [
        *[("Convolution", convolution), ("Pooling", pooling)] * 4,
        *[("Deconvolution", convolution)] * 2,
        ("Pooling", f"pooling_param {{ pool: {pick(['MAX', 'AVE'])} global_pooling: true }}"),
        ("LRN", f"lrn_param {{ local_size: {pick([1, 3, 5, 17])} alpha: 0.3 k: 2 norm_region: {region} }}"),
        ("MVN", f"mvn_param {{ across_channels: {flag()} normalize_variance: {flag()} eps: 0.1 }}"),
    ]
    in_place = [
        ("ReLU", f"relu_param {{ negative_slope: {pick([0, 0.1])} }}"),
        ("TanH", ""),
        ("ELU", "elu_param { alpha: 0.5 }"),
        ("Power", f"power_param {{ power: {pick([1, 2])} scale: 0.5 shift: -0.3 }}"),
        ("Scale", f"scale_param {{ axis: {axis} num_axes: {pick([-1, 0, 1])} bias_term: {flag()} }}"),
        ("Bias", f"bias_param {{ axis: {axis} }}"),
        ("Softmax", f"softmax_param {{ axis: {axis} }}"),
        *(
            [("BatchNorm", ""), ("PReLU", f"prelu_param {{ channel_shared: {flag()} }}")]
            * (1 < len(shape) < 5)
        ),
    ]
    others = [
        ("InnerProduct", f"inner_product_param {{ num_output: 3 axis: {axis} transpose: {flag()} }}"),
        ("Flatten", f"flatten_param {{ axis: {axis} }}"),
        (
            "Reshape",
            f"reshape_param {{ shape {{ dim: {pick([0, 1, 2])} dim: -1 }} axis: {axis % len(shape)} }}",
        ),
        ("Tile", f"tile_param {{ axis: {axis} tiles: 2 }}"),
        ("Reduction", f"reduction_param {{ operation: {random.randint(1, 4)} axis: {axis} coeff: 0.1 }}"),
        ("Slice", f"slice_param {{ axis: {axis} {pick(['', 'slice_point: 1'])} }}"),
        ("Split", ""),
        ("Concat", f"concat_param {{ axis: {axis} }}"),
        ("Eltwise", f"eltwise_param {{ {pick(['operation: MAX', 'operation: PROD', 'coeff: [2, -1]'])} }}"),
        ("Crop", f"crop_param {{ axis: {axis} offset: {pick([0, 0, 1])} }}"),
    ]
    kind, options = pick(on_maps if len(shape) == 4 and random.random() < 0.5 else in_place + others)
    top = f"b{number} c{number}" if kind in ("Slice", "Split") else f"b{number}"
    # Caffe refuses to work in place on a blob that another layer has read.
    is_unread = text.count(f'bottom: "{bottom}"') < text.count(f'top: "{bottom}"')
    if (kind, options) in in_place and bottom != "data" and is_unread and random.random() < 0.5:
        top = bottom
    same_rank = pick([name for name in shapes if len(shapes[name]) == len(shape)])
    second = {"Concat": twin, "Eltwise": twin, "Crop": same_rank}.get(kind, "")
    return layer(kind, options, f"{bottom} {second}", top, name=f"layer{number}")


@settings(max_examples=int(os.environ.get("BENCH_RANDOM_NETS", "250")))
@given(random=st.randoms(use_true_random=True))
def test_random_nets_match_live_caffe(live_caffe, tmp_path, random):
    folder = tmp_path / "case"

    def caffe(text, inputs):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        (folder / "net.prototxt").write_text(text)
        return live_caffe.run(folder, inputs)

    shapes = {
        "data": (random.randint(1, 3), random.choice([1, 2, 6]), random.randint(1, 13), random.randint(1, 13))
    }
    text = data(*shapes["data"])
    for number in range(random.randint(1, 7)):
        longer = text + random_layer(random, shapes, number, text)
        try:
            workload = load(longer)
        except bench.BenchError:
            outputs = caffe(longer, {})
            assert outputs is None or any(values.size == 0 for values in outputs.values()), longer
            continue
        text, summary = longer, workload.summary()
        shapes |= {blob: shape for blob, shape in summary.layers[-1].outputs.items() if shape}
        if any("past the edge" in warning for warning in summary.warnings):
            break  # arithmetic on -FLT_MAX overflows, in an order that is each runtime's own

    assume(text != data(*shapes["data"]))
    inputs = inputs_of(load(text))
    expected = caffe(text, inputs)
    assert expected, text + (folder / "caffe.log").read_text()
    workload = bench.load_workload(folder / "net.prototxt", folder / "weights.caffemodel")
    with np.errstate(invalid="ignore"):
        assert_holds(run_onnx(workload.to_onnx(opset=random.choice([11, 13])), inputs), expected)
