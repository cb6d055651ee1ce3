"""YOLO's heads, COCO files and masks."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import bench
from bench.agent.steps.boxes import without_overlaps
from bench.data.coco import Box
from bench.tasks.detection import Matching
from tests.support.helpers import write
from tests.support.tiny_onnx import saved

# In a picture of 128×64, which a letterbox of 64×64 halves and moves down by 16.
TRUE = [
    {"image_id": "a", "category_id": 1, "bbox": [10, 10, 40, 20]},
    {"image_id": "a", "category_id": 13, "bbox": [80, 30, 20, 30]},
]
FOUND = [([15, 26, 20, 10], 0.9, 0), ([45, 38.5, 10, 15], 0.8, 11)]
COCO = {
    "images": [{"id": "a", "file_name": "a.png", "width": 128, "height": 64}],
    "annotations": TRUE,
    "categories": [{"id": 1, "name": "person"}, {"id": 13, "name": "stop sign"}],
}


def yolo(version):
    """Writes a net that gives `FOUND`, and for the heads that need NMS a weaker copy of the first box."""
    rows = np.zeros((300, {5: 85, 8: 84, 10: 6}[version]), np.float32)
    for row, ((x, y, width, height), score, kind) in zip(
        rows, [*FOUND, ([15, 26.5, 20, 10], 0.85, 0)], strict=False
    ):
        if version == 10:
            row[:] = x - width / 2, y - height / 2, x + width / 2, y + height / 2, score * (y != 26.5), kind
        else:
            row[:4], row[4], row[kind - 80] = (x, y, width, height), version == 5, score
    graph = """g (float[batch,3,64,64] x) => (float[batch,a,b] y) {
        m = ReduceMean<axes=[2,3]>(x)
        s = ReduceMean<axes=[1], keepdims=0>(m)
        t = Mul(s, tiny)
        y = Add(t, rows)
    }"""
    return saved(graph, rows=(rows.T if version == 8 else rows)[None], tiny=np.float32(1e-4))


def coco_set(**changes):
    Path("set/val2017").mkdir(parents=True)
    Image.new("RGB", (128, 64), "red").save("set/val2017/a.png")
    return write(
        "\ufeff" + json.dumps(COCO | changes, indent=1).replace("\n", "\r\n"),
        "set/annotations/instances_val2017.json",
    )


@pytest.mark.parametrize("version", [5, 8, 10])
def test_yolo_s_boxes_come_back_to_the_picture_with_coco_s_numbers(torch, version):
    coco_set()
    (result,) = bench.run(yolo(version), data="set", preprocess="yolo", devices="cpu", batches=2)
    assert (result.accuracy.task, result.workload.preprocessing["resize"]) == ("detection", "letterbox")
    assert result.metrics["map"].value == result.metrics["map50"].reference == 100


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"annotations": [TRUE[0] | {"bbox": [1, 2, 3]}]}, "annotations.0.bbox"),
        ({"annotations": [TRUE[0] | {"image_id": 7}]}, "annotation 0 has the image_id 7"),
        ({"annotations": []}, "no boxes"),
        ({"images": [COCO["images"][0] | {"width": 64}]}, "its boxes are for 64×64"),
        ({"categories": [{"id": 1}, {"id": 13}]}, "cannot be paired"),
    ],
)
def test_a_bad_coco_file(torch, changes, cause):
    with pytest.raises(bench.BenchError, match=cause):
        bench.run(yolo(8), data=coco_set(**changes), preprocess="yolo", devices="cpu")


def test_suppression_keeps_what_torchvision_keeps(torch):
    from torchvision.ops import batched_nms

    draw = np.random.default_rng(0)
    starts = draw.random((400, 2)) * 8
    corners, classes = np.hstack([starts, starts + 10 + draw.random((400, 2))]), draw.integers(3, size=400)
    theirs = batched_nms(*map(torch.tensor, (corners, np.linspace(1, 0, 400), classes)), 0.7)
    assert list(without_overlaps(corners, classes, 0.7, 300)) == theirs[:300].tolist()


@pytest.mark.parametrize("seed", range(5))
def test_resampled_pictures_score_as_pycocotools_scores_their_copies(torch, seed):
    draw = np.random.default_rng(seed)
    true = draw.random((6, 4, 4)) * 20 + 10
    kinds = draw.integers(1, 4, (6, 4))
    truths = [
        [Box(0, int(k), tuple(b), int(draw.random() < 0.1)) for b, k in zip(*own, strict=True)]
        for own in zip(true, kinds, strict=True)
    ]
    found = np.dstack(
        [np.tile(true, (1, 2, 1)) + draw.normal(0, 2, (6, 8, 4)), draw.random((6, 8)), np.tile(kinds, 2)]
    )
    drawn = draw.integers(6, size=6)
    copies = Matching([truths[n] for n in drawn], found[drawn], [1, 2, 3]).score(np.ones(6), slice(None))
    assert (
        0
        < copies
        == pytest.approx(
            Matching(truths, found, [1, 2, 3]).score(np.bincount(drawn, minlength=6), slice(None))
        )
    )


def mask_set(mask):
    for folder, values in (("Images", np.uint8([[0, 0, 255, 255]] * 4)), ("Masks", mask)):
        Path("set", folder).mkdir(parents=True)
        Image.fromarray(values).save(f"set/{folder}/a{'_mask' * (folder == 'Masks')}.png")
    graph = "g (float[batch,1,4,4] x) => (float[batch,1,4,4] y) { y = Sigmoid(x) }"
    return bench.run(saved(graph), data="set", preprocess="inception", devices="cpu")[0]


@pytest.mark.parametrize("white", [1, 255])
def test_a_mask_of_two_classes(white):
    assert mask_set(np.uint8([[0, white, white, white]] * 4)).metrics["miou"].value == pytest.approx(
        100 * (1 / 2 + 2 / 3) / 2, abs=1e-3
    )


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (np.full((4, 4), 7), "the class 7"),
        (np.ones((4, 5)), "its mask is 5×4"),
        (np.tile([1, 0, 0], (4, 4, 1)), "has colours"),
    ],
)
def test_a_bad_mask(mask, cause):
    with pytest.raises(bench.BenchError, match=cause):
        mask_set(np.uint8(mask))
