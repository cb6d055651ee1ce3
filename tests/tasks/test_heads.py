"""A detector's or segmenter's outputs are read as its own library reads them, or refused."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from PIL import Image

import bench
from bench.agent.steps.masks import stretch
from bench.frontends.base import noted_labels
from bench.frontends.processors import Processor
from bench.tasks.base import Sheet
from bench.tasks.plans import plan_steps
from bench.tasks.table import plan_task
from tests.support.helpers import write
from tests.support.modules import run_one
from tests.support.steps import answers_with, pipeline_rows
from tests.support.tiny_onnx import saved

pytestmark = pytest.mark.usefixtures("torch")
SIDE = 64
BOXES = [(0, [8, 8, 16, 12]), (1, [30, 20, 10, 24]), (2, [4, 40, 20, 10])]  # left, top, width and height
NAMES = ["red", "green", "blue"]
CATEGORIES = [
    {"id": number, "name": name, "supercategory": "squares"} for number, name in enumerate(NAMES, 1)
]
PARENT = {"id": 0, "name": "squares", "supercategory": "none"}


def constant_net(notes=None, sides=(SIDE, SIDE), has_a_mask=False, **outputs):
    """Writes a net that gives these arrays for any picture."""
    ports = ", ".join(f"float[1,{','.join(map(str, array.shape))}] {name}" for name, array in outputs.items())
    mask = f", int64[1,{sides[0]},{sides[1]}] pixel_mask" if has_a_mask else ""
    sums = "\n".join(f"{name} = Add(t, own_{name})" for name in outputs)
    graph = f"""g (float[1,3,{sides[0]},{sides[1]}] x{mask}) => ({ports}) {{
        m = ReduceMean<keepdims=0>(x)
        t = Mul(m, tiny)
        {sums}
    }}"""
    arrays = {f"own_{name}": np.float32(array)[None] for name, array in outputs.items()}
    model = onnx.load(path := saved(graph, tiny=np.float32(1e-9), **arrays))
    onnx.helper.set_model_props(model, notes or {})
    onnx.save(model, path)
    return path


def coco_set(boxes=BOXES, categories=CATEGORIES, first_id=1, size=(SIDE, SIDE)):
    Path("set").mkdir(exist_ok=True)
    Image.new("RGB", size, "red").save("set/a.png")
    annotations = [{"image_id": 0, "category_id": kind + first_id, "bbox": box} for kind, box in boxes]
    content = {
        "images": [{"id": 0, "file_name": "a.png"}],
        "annotations": annotations,
        "categories": categories,
    }
    return write(json.dumps(content), "set/boxes.json")


def answers(path, data, **keywords):
    """Returns the task, and its answers to what ONNX Runtime gives. Those of its plan must be the same."""
    import onnxruntime

    workload, session = bench.load_workload(path, **keywords), onnxruntime.InferenceSession(path)
    task, names = plan_task(workload, data), [output.name for output in session.get_outputs()]

    def infer(inputs):
        return dict(zip(names, session.run(None, inputs), strict=True))

    batch = next(task.dataset.batches(1, {}))
    rows = task.answers_to(batch, infer(batch.tensors))
    np.testing.assert_allclose(pipeline_rows(workload, task, infer)[:1], rows, atol=1e-4)
    return task, rows


def score(path, data, metric="map", **keywords):
    task, rows = answers(path, data, **keywords)
    return task.metrics(Sheet(np.arange(1), rows, None))[metric].value


def yolo_rows(version, extras=0, boxes=BOXES, classes=3):
    """The extra values are large, as a mask's coefficients and a pose's key points are."""
    own = {5: 1 + classes, 8: classes, 10: 2}[version]
    rows = np.zeros((300 if version == 10 else 400, 4 + own + extras))
    rows[:, 4 + own :] = np.random.default_rng(0).normal(0, 9, (len(rows), extras))
    for row, (kind, (left, top, width, height)) in zip(rows, boxes, strict=False):
        if version == 10:
            row[:6] = left, top, left + width, top + height, 0.9, kind
        else:
            row[:5] = left + width / 2, top + height / 2, width, height, version == 5
            row[4 + own - classes + kind] = 0.9
    return rows.T if version == 8 else rows


def notes_of(task, **more):
    return {"task": task, "names": str(dict(enumerate(NAMES)))} | more


@pytest.mark.parametrize("version", [5, 8, 10])
@pytest.mark.parametrize("notes", [None, notes_of("segment")])
def test_a_yolo_segmenter_s_mask_coefficients_are_no_classes(version, notes):
    net = constant_net(notes, output0=yolo_rows(version, 32), output1=np.ones((32, 16, 16)))
    assert score(net, coco_set(), preprocess="yolo") == 100


@pytest.mark.parametrize("version", [5, 8, 10])
def test_without_data_a_yolo_s_boxes_are_in_the_upright_picture(version):
    rows = yolo_rows(version)
    steps = plan_steps(bench.load_workload(constant_net(notes_of("detect"), y=rows), preprocess="yolo"))
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (2 * SIDE, SIDE)).save("a.jpg", exif=exif)
    (found,) = answers_with(None, steps, lambda inputs: {"y": rows[None]}, [Path("a.jpg").read_bytes()])
    assert found["boxes"].tolist() == [[0, 16, 16, 40], [28, 40, 48, 88], [0, 80, 16, 100]]
    assert json.loads(steps.files["labels.json"]) == NAMES


@pytest.mark.parametrize("version", [8, 10])
def test_a_pose_s_boxes_are_scored_if_the_file_says_what_it_is(version):
    rows = yolo_rows(version, 51)
    net = constant_net(notes_of("pose", kpt_shape="[17, 3]"), output0=rows)
    assert score(net, coco_set(), preprocess="yolo") == 100
    with pytest.raises(bench.BenchError, match="key points"):
        score(constant_net(output0=rows), coco_set(), preprocess="yolo")


@pytest.mark.parametrize(
    ("notes", "outputs", "cause"),
    [
        (notes_of("obb"), {"y": yolo_rows(8, 1)}, "its boxes are rotated"),
        (None, {"y": np.vstack([yolo_rows(8), np.full(400, 0.3)])}, "angle of a rotated box"),
        (notes_of("detect"), {"y": yolo_rows(8).T / ([SIDE] * 4 + [1] * 3)}, "not in the input's pixels"),
        (notes_of("detect"), {"y": yolo_rows(8, classes=9)}, "does not fit a YOLO head of 3 classes"),
        (None, {"boxes": yolo_rows(8).T[:, :4], "scores": yolo_rows(8).T[:, 4:]}, '"boxes" is in pixels'),
    ],
)
def test_a_head_that_would_be_misread_is_refused(notes, outputs, cause):
    with pytest.raises(bench.BenchError, match=cause):
        score(constant_net(notes, **outputs), coco_set(), preprocess="yolo")


@pytest.mark.parametrize("version", [5, 8, 10])
@pytest.mark.parametrize("notes", [None, {"names": str(NAMES)}])
def test_a_category_that_only_groups_the_others_is_no_class(version, notes):
    data = coco_set(categories=[PARENT, *CATEGORIES])
    assert score(constant_net(notes, y=yolo_rows(version)), data, preprocess="yolo") == 100


@pytest.mark.parametrize("version", [5, 8])
def test_a_net_that_was_trained_with_the_group_as_a_class(version):
    rows = yolo_rows(version, boxes=[(kind + 1, box) for kind, box in BOXES], classes=4)
    assert score(constant_net(y=rows), coco_set(categories=[PARENT, *CATEGORIES]), preprocess="yolo") == 100


@pytest.mark.parametrize("version", [5, 8, 10])
def test_a_class_0_without_boxes_is_still_a_class(version):
    data = coco_set(BOXES[1:], [{"id": number, "name": name} for number, name in enumerate(NAMES)], 0)
    assert score(constant_net(y=yolo_rows(version, boxes=BOXES[1:])), data, preprocess="yolo") == 100


def detr_outputs(boxes, width, is_softmax, queries=10, sides=(SIDE, SIDE)):
    logits, shares = np.full((queries, width), -5.0), np.full((queries, 4), 0.5)
    logits[len(boxes) :, -1] += 10 * is_softmax
    for query, (kind, (left, top, across, down)) in enumerate(boxes):
        logits[query, kind] = 5
        shares[query] = np.divide([left + across / 2, top + down / 2, across, down], sides[::-1] * 2)
    return {"logits": logits, "pred_boxes": shares}


@pytest.mark.parametrize("head", [5, 8, 10, "detr"])
def test_coco_s_limit_of_100_boxes_is_for_each_class(head):
    boxes = [(number % 2, [5 * (number % 12), 5 * (number // 12), 4, 4]) for number in range(120)]
    outputs = detr_outputs(boxes, 4, True, 300) if head == "detr" else {"y": yolo_rows(head, boxes=boxes)}
    assert score(constant_net(**outputs), coco_set(boxes), preprocess="yolo") == 100


@pytest.mark.parametrize("has_a_mask", [False, True])
def test_a_detr_without_a_mask_gives_shares_of_the_padded_input(has_a_mask):
    seen = (SIDE, 48) if has_a_mask else (SIDE, SIDE)
    net = constant_net(has_a_mask=has_a_mask, **detr_outputs(BOXES, 4, True, sides=seen))
    result = run_one(net, data=coco_set(size=(48, SIDE)), preprocess="detr")
    assert result.metrics["map"].value == 100 and ("takes no mask" in str(result.warnings)) != has_a_mask


@pytest.mark.parametrize("is_installed", [True, False])
def test_a_processor_stretches_the_pictures_of_a_net_without_a_mask(monkeypatch, is_installed):
    write(json.dumps({"image_processor_type": "YolosImageProcessor"}), "saved/preprocessor_config.json")
    monkeypatch.setattr(Processor, "is_installed", is_installed)
    net = constant_net(**detr_outputs(BOXES, 4, True, sides=(SIDE, 48)))
    result = run_one(net, data=coco_set(size=(48, SIDE)), preprocess="saved")
    stated = result.workload.preprocessing
    assert result.metrics["map"].value == 100 and "stretched 1 of" in str(result.warnings)
    assert stated["resize"] == "squash" and stated["processor"]["settings"]["size"] == {
        "height": SIDE,
        "width": SIDE,
    }


@pytest.mark.parametrize(
    ("width", "first", "is_softmax"),
    [(91, 1, False), (92, 1, True), (3, 0, False), (4, 0, True), (4, 1, False)],
)
def test_a_bare_detr_says_how_its_scores_were_read(width, first, is_softmax):
    net = constant_net(**detr_outputs([(kind + first, box) for kind, box in BOXES], width, is_softmax))
    task, rows = answers(net, coco_set(categories=[PARENT, *CATEGORIES]), preprocess="detr")
    sheet = Sheet(np.arange(1), rows, None)
    assert task.metrics(sheet)["map"].value == 100
    said = " ".join(task.warnings(SimpleNamespace(by_name={}), sheet, "fp32"))
    assert f"bench inferred a {'softmax' if is_softmax else 'sigmoid'}" in said


def test_scores_that_could_be_either_are_refused():
    net = constant_net(
        logits=np.random.default_rng(0).normal(3, 1, (10, 7)), pred_boxes=np.full((10, 4), 0.5)
    )
    with pytest.raises(bench.BenchError, match="softmax or a sigmoid"):
        score(net, coco_set(), preprocess="detr")


@pytest.mark.parametrize(
    ("family", "is_installed"),
    [
        *((family, True) for family in ("Detr", "Yolos", "ConditionalDetr", "RTDetr", "RfDetr")),
        *((family, False) for family in ("Detr", "Yolos", "ConditionalDetr", "DeformableDetr", "RTDetr")),
    ],
)
def test_91_logits_give_the_boxes_of_the_library_s_post_processing(torch, monkeypatch, family, is_installed):
    import transformers

    processor = getattr(transformers, f"{family}ImageProcessor")(size={"height": SIDE, "width": SIDE})
    processor.save_pretrained("saved")
    monkeypatch.setattr(Processor, "is_installed", is_installed)
    draw = np.random.default_rng(0)
    outputs = {"logits": draw.normal(0, 2, (150, 91)), "pred_boxes": draw.random((150, 4))}
    classes = 90 if family in ("Detr", "Yolos") else 91
    data = coco_set(categories=[{"id": number} for number in range(classes)], first_id=0, size=(80, 50))
    (rows,) = answers(constant_net(**outputs), data, preprocess="saved")[1]
    batch = SimpleNamespace(**{name: torch.tensor(values[None]).float() for name, values in outputs.items()})
    (found,) = processor.post_process_object_detection(batch, 0, [(50, 80)])
    starts, ends = found["boxes"][:, :2], found["boxes"][:, 2:]
    theirs = np.column_stack([starts, ends - starts, found["scores"], found["labels"]])
    np.testing.assert_allclose(
        rows[rows[:, 4] > 0], theirs[np.argsort(-theirs[:, 4], kind="stable")], atol=1e-4
    )


def mask_set(mask):
    for folder in ("images", "masks"):
        Path("masked", folder).mkdir(parents=True)
    Image.new("RGB", mask.shape[::-1], "red").save("masked/images/a.png")
    Image.fromarray(np.uint8(mask)).save("masked/masks/a.png")
    return "masked"


@pytest.mark.parametrize("size", [(50, 80), (13, 9)])
@pytest.mark.parametrize("is_installed", [True, False])
@pytest.mark.parametrize("family", ["Segformer", "MobileViT"])
def test_a_segmenter_s_classes_are_its_library_s(torch, monkeypatch, family, is_installed, size):
    import transformers

    processor = getattr(transformers, f"{family}ImageProcessor")(size=SIDE, crop_size=SIDE)
    processor.save_pretrained("saved")
    monkeypatch.setattr(Processor, "is_installed", is_installed)
    logits = np.random.default_rng(0).normal(size=(5, 32, 32))
    (mask,) = processor.post_process_semantic_segmentation(
        SimpleNamespace(logits=torch.tensor(logits[None])), [size]
    )
    assert score(constant_net(logits=logits), mask_set(mask), "miou", preprocess="saved") == 100


def test_masks_for_each_query_are_joined_by_the_library_or_refused(torch):
    import transformers

    processor = transformers.Mask2FormerImageProcessor(size={"height": SIDE, "width": SIDE})
    processor.save_pretrained("saved")
    draw = np.random.default_rng(0)
    outputs = {
        "class_queries_logits": draw.normal(0, 3, (6, 5)),
        "masks_queries_logits": draw.normal(0, 3, (6, 16, 16)),
    }
    batch = SimpleNamespace(**{name: torch.tensor(values[None]).float() for name, values in outputs.items()})
    data = mask_set(processor.post_process_semantic_segmentation(batch, [(50, 80)])[0])
    assert score(constant_net(**outputs), data, "miou", preprocess="saved") == 100
    with pytest.raises(bench.BenchError, match="a mask for each query"):
        score(constant_net(**outputs), data, "miou", preprocess="imagenet")


@pytest.mark.parametrize("size", [(7, 5), (40, 33), (3, 50)])
def test_a_plane_is_stretched_as_pytorch_does(torch, size):
    plane = np.random.default_rng(0).random((12, 17), np.float32)
    theirs = torch.nn.functional.interpolate(torch.tensor(plane)[None, None], size[::-1], mode="bilinear")
    np.testing.assert_allclose(stretch(plane, (0, 0, 17, 12), size), theirs[0, 0], atol=1e-5)


def test_a_device_pads_as_detr_s_processor_does_without_needing_it():
    import transformers

    transformers.DetrImageProcessor(size={"shortest_edge": 32, "longest_edge": SIDE}).save_pretrained("saved")
    net = constant_net(has_a_mask=True, logits=np.zeros((5, 4)), pred_boxes=np.full((5, 4), 0.5))
    workload = bench.load_workload(net, preprocess="saved")
    task = plan_task(workload, coco_set(size=(80, 50)))
    steps, fed = plan_steps(workload, task), {}
    assert {module for step in (*steps.before, *steps.after) for module in step.needs} == {"PIL"}
    answers_with(None, replace(steps, after=()), fed.update, [Path("set/a.png").read_bytes()])
    theirs = next(task.dataset.batches(1, {})).tensors
    assert np.array_equal(fed["pixel_mask"], theirs["pixel_mask"]) and not fed["pixel_mask"].all()
    np.testing.assert_allclose(fed["x"], theirs["x"], atol=1e-5)


@pytest.mark.parametrize("spell", [str, json.dumps, lambda names: str(list(names.values()))])
def test_noted_names_keep_their_quotes_and_letters(spell):
    names = ["""5' 3" pipe""", "a\\b", "東\u00a0京"]
    assert noted_labels({"names": spell(dict(enumerate(names)))}) == [(name,) for name in names]
    assert noted_labels({"names": "{0: "}) == noted_labels({}) == []
