"""Every spelling of a definition, and what a wrong one says."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import bench
from tests.support.helpers import TINY, data, layer, load, write

CONV = "convolution_param { num_output: 4 kernel_size: 3 }"


def graph_of(text, **options):
    return load(text, **options).frontend.graph(1).sha256()


def refusal(text, **options):
    with pytest.raises(bench.BenchError) as error:
        load(text, **options).to_onnx()
    return str(error.value)


@pytest.mark.parametrize(
    "resaved",
    [
        TINY.replace("\n", "\r\n"),
        TINY.replace("\n", "\r"),
        "\ufeff" + TINY,
        TINY.replace(" ", "\t"),
        TINY.replace(" ", "\u00a0"),
        TINY.replace('"', "'"),
        "# réseau d'essai\n\n\n" + TINY.replace("\n", " # größe\n\n"),
        "# réseau\n".encode("latin-1") + TINY.encode(),
        TINY.replace("{", ": <").replace("}", ">,"),
        TINY.replace("layer", "Layer").replace("Convolution", "convolution"),
        TINY.replace("dim: 1 dim: 3 dim: 8 dim: 8", "dim: [1, 0x3, 010, 8]"),
        TINY.replace("dim: 1", "dim: $#batch_size#$"),
    ],
)
def test_a_file_as_people_save_it_reads_the_same(resaved):
    assert graph_of(resaved) == graph_of(TINY)


V2 = layer("Convolution", "convolution_param { num_output: 4 kernel_size: 3 pad: 1 }", top="c") + layer(
    "Pooling", "pooling_param { pool: AVE kernel_size: 2 stride: 2 }", "c", "p"
)
HEADER = 'input: "data" input_dim: 2 input_dim: 3 input_dim: 8 input_dim: 8\n'
V1 = V2.replace("layer ", "layers ").replace('"Convolution"', "CONVOLUTION").replace('"Pooling"', "17")
V0 = """
layers { layer { name: "pad" type: "padding" pad: 1 } bottom: "data" top: "pad" }
layers { layer { name: "c" type: "conv" num_output: 4 kernelsize: 3 blobs_lr: 1. } bottom: "pad" top: "c" }
layers { layer { name: "p" type: "pool" pool: AVE kernelsize: 2 stride: 2 } bottom: "c" top: "p" }
"""
MEMORY = "memory_data_param { batch_size: 2 channels: 3 height: 8 width: 8 }"


@pytest.mark.parametrize(
    "text",
    [
        HEADER + V0,
        HEADER + V1,
        HEADER + V2,
        'input: "data" input_shape { dim: [5, 3, 8, 8] }' + V2,
        layer("MemoryData", MEMORY, "", "data label") + V2,
        layer("DummyData", "dummy_data_param { num: 2 channels: 3 height: 8 width: 8 }", "", "data") + V2,
        layer("ImageData", "image_data_param { new_height: 8 new_width: 8 }", "", "data label") + V2,
    ],
)
def test_every_age_and_way_of_declaring_the_input_gives_one_graph(text):
    assert graph_of(text) == graph_of(data(1, 3, 8, 8) + V2)


TRAIN_VAL = (
    layer("Data", "include { phase: TRAIN } data_param { batch_size: 64 } strange: 1", "", "data label")
    + layer("Data", "include { phase: TEST } data_param { batch_size: 10 }", "", "data label")
    + layer("Convolution", CONV, top="conv")
    + layer("Flatten", bottom="label", top="flat_label")
    + layer("Accuracy", bottom="conv flat_label", top="accuracy")
    + layer("SoftmaxWithLoss", bottom="conv flat_label", top="loss")
)


def test_a_train_val_file_asks_for_a_shape_and_drops_the_losses():
    assert "--input-shape data=" in refusal(TRAIN_VAL)
    for shape in ("1x3x8x8", "data=3,8,8", {"data": (1, 3, 8, 8)}):
        summary = load(TRAIN_VAL, input_shapes=shape).summary()
        assert (list(summary.inputs), summary.outputs) == (["data"], {"conv": (1, 4, 6, 6)})


def test_channels_that_the_data_layer_does_not_give_are_flagged():
    summary = load(TRAIN_VAL.replace("batch_size: 10", "batch_size: 10 crop_size: 8")).summary()
    assert summary.inputs["data"].shape == (10, 3, 8, 8)
    assert "taken to hold 3 channels" in summary.warnings[0]


STAGED = (
    data(1, 2)
    + layer("ReLU", 'include { stage: "deploy" }', top="deployed")
    + layer("TanH", 'exclude { stage: "deploy" }', top="plain")
    + layer("AbsVal", "include { min_level: 1 }", top="deep")
)


def test_stages_and_levels_choose_layers():
    assert list(load(STAGED).summary().outputs) == ["plain"]
    assert list(load(STAGED, stages="deploy").summary().outputs) == ["deployed"]
    assert list(load('state { stage: "deploy" level: 1 }' + STAGED).summary().outputs) == ["deployed", "deep"]
    assert "The stages are: deploy" in refusal(STAGED, stages="delpoy")


UNSUPPORTED = (
    data(1, 3, 8, 8)
    + layer("Convolution", CONV, top="conv")
    + layer("Pooling", "pooling_param { kernel_size: 2\n torch_pooling: true }", "conv", "pool")
    + layer("DetectionOutput", "detection_output_param { num_classes: 2 }", "pool", "boxes")
    + layer("ReLU", "quantization_param { bits: 8 }", "boxes")
)


def test_all_that_is_unsupported_is_listed_at_once_with_lines():
    message = refusal(UNSUPPORTED)
    for part in (
        "torch_pooling: line 4",
        '"DetectionOutput": line 5',
        "quantization_param: line 6",
        "--output conv",
    ):
        assert part in message


def test_output_cuts_the_net_before_what_is_unsupported():
    assert load(UNSUPPORTED, outputs="conv").summary().outputs == {"conv": (1, 4, 6, 6)}
    assert 'Did you mean "conv"' in refusal(UNSUPPORTED, outputs="cnov")


def pooled(options):
    return data(1, 3, 8, 8) + layer("Pooling", f"pooling_param {{ {options} }}")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("My best net\n" + TINY, 'net.prototxt:1: expected ":"'),
        (TINY[:-3], "net.prototxt:5: the block that opens here is never closed"),
        (TINY.encode("utf-16"), "UTF-16"),
        ('net: "train.prototxt"\nbase_lr: 0.01', "solver file"),
        ("<!DOCTYPE html><html>", "HTML page"),
        ("version https://example.invalid/git-lfs/spec/v1\noid sha256:0", "Git LFS pointer"),
        (b"\n\x03net\xa2\x06\x05\x00", "swapped"),
        ("layer {" + "a {" * 5000, "nested past the limit of 32"),
        (TINY + "#" * 2**22, "past the limit of 4 MiB"),
        (TINY.replace("dim: 8 dim: 8", "dim: $#side#$ dim: 8"), "placeholder $#side#$"),
        (
            TINY.replace('bottom: "fc"', 'bottom: "fc1"'),
            ':5: layer "prob": no layer before it makes its bottom "fc1"',
        ),
        (TINY.replace("kernel_size: 3", "kernel_size: 3 stride: 0"), ':2: layer "conv": stride is 0'),
        (TINY.replace("kernel_size: 3", "kernel_size: 30"), "leaves no output"),
        (TINY.replace("kernel_size: 3", "kernel_size: three"), "whole number"),
        (TINY.replace("kernel_size: 3", "kernel_size: 3 group: 2"), "must divide"),
        (TINY.replace("num_output: 5", ""), "num_output is missing"),
        (TINY.replace("num_output: 5", "num_output: 5 num_output: 6"), "more than once"),
        (TINY.replace("dim: 8 dim: 8", "dim: 100000 dim: 100000"), "past the limit of 2,147,483,647"),
        (TINY.replace("dim: 8 dim: 8", "dim: 0 dim: 8"), "at least 1"),
        (TINY.replace("dim: 8 dim: 8", "dim: 8000 dim: 8000"), "limit of 2 GiB"),
        (TINY + layer("ReLU", top="fc"), "already made"),
        (TINY + layer("LRN", "", "conv", "conv"), "cannot compute this LRN in place"),
        (TINY + layer("BatchNorm", "batch_norm_param { scale_filler { } }"), "batch_norm_param.scale_filler"),
        (TINY + "layers { }", "mixes"),
        (pooled("kernel_size: 2 stride: 0"), "stride is 0"),
        (pooled("kernel_size: 2 pad: 2"), "less than the kernel"),
        (pooled("kernel_size: 7 global_pooling: true"), "the map is 8×8"),
        (pooled("kernel_size: 2 ceil_mode: true round_mode: FLOOR"), "disagree"),
        (pooled("kernel_size: 2 pool: MEAN"), "Choose from MAX, AVE"),
    ],
    ids=lambda value: ascii(value[-30:]),
)
def test_a_wrong_definition_gives_its_place_and_cause(text, cause):
    assert cause in refusal(text)


@given(st.data())
def test_no_slip_of_the_hand_gives_anything_but_a_net_or_a_message(drawn):
    words = (TINY + V2.replace('"c"', '"k"')).split()
    replacement = st.sampled_from([*words, "", "0", "-1", "1.5", "99999999999", '""', "[", "axis: 7"])
    for _ in range(drawn.draw(st.integers(1, 3))):
        words[drawn.draw(st.integers(0, len(words) - 1))] = drawn.draw(replacement)
    try:
        assert load(" ".join(words)).to_onnx().graph.output
    except bench.BenchError as error:
        assert str(error).startswith("net.prototxt")


SCORES = layer("Convolution", "convolution_param { num_output: 4 kernel_size: 1 }", "out", "scores")


def classifier(options, tail=True):
    return (
        pooled(options).replace("dim: 8 dim: 8", "dim: 15 dim: 15")
        + layer("Softmax", "", "out", "prob") * tail
    )


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (classifier("pool: AVE kernel_size: 13"), "Use kernel_size: 15 or global_pooling"),
        (classifier("pool: AVE kernel_size: 13", tail=False) + SCORES, "leaves 3×3"),
        (classifier("pool: AVE kernel_size: 13", tail=False), None),
        (pooled("kernel_size: 1 stride: 4"), "past the edge"),
        (classifier("pool: AVE kernel_size: 15"), None),
        (pooled("kernel_size: 2 stride: 2"), None),
    ],
)
def test_known_traps_are_warned_of(text, warning):
    warnings = load(text).summary().warnings
    assert [warning in found for found in warnings] == ([True] if warning else [])


def test_parameters_and_macs_are_counted_for_one_item():
    summary = load(TINY).summary(batch=7)
    assert [(row.parameters, row.macs) for row in summary.layers] == [(112, 3888), (0, 0), (725, 720), (0, 0)]


def test_a_net_fixed_at_one_batch_size_runs_at_that_size():
    path = write(data(4, 6) + layer("Reshape", "reshape_param { shape { dim: [4, 2, 3] } }"))
    assert bench.load_workload(path).default_batch() == 4
    with pytest.raises(bench.BenchError, match="Use 0 to keep"):
        bench.load_workload(path).to_onnx(batch=2)


def test_a_batch_size_in_the_input_shape_is_the_default():
    assert load(TINY, input_shapes="4x3x8x8").default_batch() == 4
