"""With a range, each item of --data runs at its own size."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import bench
from bench.devices.connection import Connection
from bench.frontends.processors import Processor
from tests.support.helpers import write
from tests.support.texts import outputs_of, word_tokenizer
from tests.support.tiny_onnx import noise, saved

pytestmark = pytest.mark.slow
LENGTHS = [2, 1, 3, 9, 5, 20, 6]


def length_net():
    """Gives each token's number, and the length of the row that the token came in."""
    graph = """g (int64[batch, seq] input_ids, int64[batch, seq] attention_mask)
        => (float[batch, seq] ids, float[batch, seq] length) {
        kept = Mul(input_ids, attention_mask)
        ids = Cast<to=1>(kept)
        shape = Shape(input_ids)
        side = Gather(shape, second)
        spread = Mul(attention_mask, side)
        length = Cast<to=1>(spread)
    }"""
    return saved(graph, second=np.int64(1))


@pytest.mark.parametrize(
    ("batches", "lengths"), [("1..3..4", [4, 4, 4, 12, 12, 12, 6]), ("2", [4, 4, 9, 9, 12, 12, 6])]
)
def test_texts_are_padded_only_to_the_longest_of_their_batch(torch, batches, lengths):
    word_tokenizer(pad_token="[PAD]").save_pretrained("words")
    data = write("".join("w1 " * count + "\n" for count in LENGTHS), "texts.txt")
    options = {"preprocess": "words", "task": "agreement", "save_outputs": "outputs", "devices": "cpu"}
    results = bench.run(length_net(), data=data, batches=batches, dims="sequence=4..8..12", **options)
    assert [result.outcome for result in results] == ["pass"] * 3
    assert all(result.accuracy.data == results[1].accuracy.data for result in results)
    assert all("1 of the texts were cut to 12" in str(result.warnings) for result in results)
    for side in ("engine", "reference"):
        assert outputs_of(results[0], "length", side)[:, 0].tolist() == lengths
        assert (outputs_of(results[0], "ids", side) > 0).sum(axis=1).tolist() == [2, 1, 3, 9, 5, 12, 6]


def convolution():
    graph = "g (float[batch, 3, length] x) => (float[batch, 4, length] y) { y = Conv<pads=[1, 1]>(x, w) }"
    return saved(graph, w=noise(4, 3, 3))


def test_arrays_run_at_their_size_in_int8_and_the_last_batch_is_not_padded(monkeypatch):
    shapes, infer = [], Connection.infer

    def noting(self, inputs, *arguments):
        shapes.append((self.device.name, inputs["x"].shape))
        return infer(self, inputs, *arguments)

    monkeypatch.setattr(Connection, "infer", noting)
    np.savez("items.npz", x=noise(20, 3, 10) / 2)
    options = {"data": "items.npz", "batches": "1..4..8", "devices": "cpu", "precisions": "int8"}
    results = bench.run(convolution(), dims="length=4..32", **options)
    assert [(result.outcome, result.accuracy.data.items) for result in results] == [("pass", 18)] * 3
    assert [shape[0] for name, shape in shapes if name == "cpu" and shape[2] == 10] == [4, 4, 4, 4, 2]
    np.save("items.npy", noise(20, 3, 10))
    for data in ("items.npz", "items.npy"):
        with pytest.raises(bench.BenchError, match=r"its length is 10, outside --dim length=16\.\.32\.\.32"):
            bench.run(convolution(), dims="length=16..32", **options | {"data": data})


def test_each_file_of_values_runs_at_its_size_and_one_outside_the_range_is_named():
    Path("items").mkdir()
    for length in (5, 9, 16, 17):
        np.save(f"items/{length:02}.npy", noise(3, length))
    options = {"task": "agreement", "save_outputs": "outputs", "devices": "cpu", "batches": "1..2"}
    result, *_ = bench.run(convolution(), data="items", dims="length=4..8..16", **options)
    assert (outputs_of(result, "y")[:, 0] != 0).sum(axis=1).tolist() == [5, 9, 16]
    assert result.accuracy.data.unreadable_items == ["item 3 (it is 3×17, outside the range of 3×4 to 3×16)"]
    whole, *_ = bench.run(convolution(), data="items", dims="length=4..8..16", pipeline=True, **options)
    assert (whole.outcome, whole.accuracy.data) == ("pass", result.accuracy.data)


@pytest.mark.parametrize(("batches", "is_padded"), [("1..2..2", False), ("2", True)])
def test_a_detector_sees_each_picture_at_the_size_that_its_processor_gives(monkeypatch, batches, is_padded):
    monkeypatch.setattr(Processor, "is_installed", False)
    config = {"image_processor_type": "DetrImageProcessor", "size": {"shortest_edge": 32, "longest_edge": 64}}
    write(json.dumps(config), "saved/preprocessor_config.json")
    # It finds a box at the same pixels in any picture, and gives it in shares of the input.
    graph = """g (float[batch, 3, height, width] x)
        => (float[batch, 1, 3] logits, float[batch, 1, 4] pred_boxes) {
        shape = Shape(x)
        sides = Gather(shape, order)
        scale = Cast<to=1>(sides)
        shares = Div(box, scale)
        means = ReduceMean<axes=[2, 3], keepdims=0>(x)
        rows = Unsqueeze(means, second)
        small = Mul(rows, tiny)
        logits = Add(small, scores)
        mean = ReduceMean<axes=[2]>(small)
        pred_boxes = Add(mean, shares)
    }"""
    constants = {
        "box": np.float32([16, 16, 16, 8]),
        "scores": np.float32([9, -9, -9]),
        "tiny": np.float32(1e-4),
    }
    net = saved(graph, order=[3, 2, 3, 2], second=[1], **constants)
    sizes = [(64, 128), (96, 64), (64, 64), (128, 64)]
    for number, size in enumerate(sizes):
        Image.new("RGB", size, (60 * number, 0, 0)).save(f"{number}.png")
    coco = {
        "images": [{"id": n, "file_name": f"{n}.png"} for n in range(len(sizes))],
        "annotations": [
            {"image_id": n, "category_id": 0, "bbox": [16, 24, 32, 16]} for n in range(len(sizes))
        ],
        "categories": [{"id": 0}, {"id": 1}],
    }
    options = {"dims": ["height=16..64", "width=16..64"], "preprocess": "saved", "devices": "cpu"}
    result, *_ = bench.run(net, data=write(json.dumps(coco), "boxes.json"), batches=batches, **options)
    assert (result.metrics["map"].value, result.metrics["map"].reference) == (100, 100)
    assert ("bench padded 3 of the items" in str(result.warnings)) == is_padded
    assert "stretched" not in str(result.warnings)
    whole, *_ = bench.run(net, data="boxes.json", batches=batches, pipeline=True, **options)
    assert (whole.outcome, whole.metrics["map"].value) == ("pass", 100)
