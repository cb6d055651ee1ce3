"""YOLO's labels give what the same boxes give as a COCO file, and 255 means one thing in a set of masks."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import bench
from bench.data.coco import DetectionSet, find_annotations, read_coco
from tests.support.helpers import write
from tests.support.tiny_onnx import noise, saved

SIZE = (80, 40)
# A class, and a box's left, top, width and height in pixels. The last picture is a background.
BOXES = {"a": [(0, 8, 4, 16, 8), (1, 40, 20, 20, 10)], "b": [(1, 38, 20, 20, 12)], "c": []}
NAMES = "names: [cat, dog]\n"


def row(kind, left, top, width, height):
    return f"{kind} {(left + width / 2) / 80} {(top + height / 2) / 40} {width / 80} {height / 40}"


def polygon(kind, left, top, width, height):
    corners = [(left, top), (left + width, top + height / 2), (left + 1, top + height)]
    return f"{kind} " + " ".join(f"{x / 80} {y / 40}" for x, y in corners)


def yolo_set(settings="val: images/val\n" + NAMES, pictures="set/images/val", form=row, end="\n"):
    for name, boxes in BOXES.items():
        Path(pictures).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", SIZE, (ord(name), 0, 0)).save(f"{pictures}/{name}.1.png")
        if boxes:
            write(
                "".join(form(*box) + end for box in boxes),
                f"{pictures.replace('images', 'labels')}/{name}.1.txt",
            )
    return write(settings, "set/data.yaml")


def assert_has_the_boxes(path, names=("cat", "dog")):
    coco, folder = read_coco(Path(path))
    assert [(one.id, one.name) for one in coco.categories] == list(enumerate(names))
    assert [Path(one.file_name).name[0] for one in coco.images] == list(BOXES)
    for picture, boxes in zip(coco.images, BOXES.values(), strict=True):
        assert (folder / picture.file_name).is_file() and (picture.width, picture.height) == SIZE
        found = [(box.category_id, *box.bbox) for box in coco.annotations if box.image_id == picture.id]
        assert found == [pytest.approx(box) for box in boxes]


@pytest.mark.parametrize(
    ("settings", "pictures"),
    [
        ("val: images/val\nnames:\n  1: dog\n  0: cat\ndownload: open('sprung', 'w')", "set/images/val"),
        ("train: ../train/images\nval: ../valid/images\nnc: 2\n" + NAMES, "set/valid/images"),
        ("path: ../other\nval: images\n" + NAMES, "other/images"),
        ("path: other\nvalidation: [images]\n" + NAMES, "other/images/deeper"),
        ("path: coco8\nval: images\n" + NAMES, "datasets/coco8/images"),
        ("path: /content/moved\nval: images\\val\n" + NAMES, "set/images/val"),
        ("\ufeffnames: {'0': cat, '1': dog}\r\nval: both\r\n", "set/both"),
    ],
)
def test_the_pictures_are_found_as_ultralytics_finds_them(settings, pictures):
    assert_has_the_boxes(yolo_set(settings, pictures))
    write("epochs: 3", "set/args.yaml"), write('{"categories": []}', "set/notes.json")
    assert_has_the_boxes("set")
    assert not Path("sprung").exists()


def test_lists_of_pictures():
    write("\ufeff./images/val/b.1.png\r\n\r\nset/images/val/a.1.png \r\n", "set/one.txt")
    write(str(Path("set/images/val/c.1.png").absolute()), "set/two.txt")
    assert_has_the_boxes(yolo_set("val: [one.txt, two.txt]\nnc: 2"), names=["", ""])


@pytest.mark.parametrize(
    ("form", "end"),
    [
        (polygon, "\n"),
        (lambda *box: row(*box).replace(" ", "\t"), " \r\n\r\n"),
        (lambda *box: f"{row(*box)}\n{row(*box)}", "\n"),
        (lambda *box: row(*box) + " 0.9 0.9 2 0 0 0", "\n"),
    ],
)
def test_other_forms_of_a_row(form, end):
    assert_has_the_boxes(yolo_set("val: images\nkpt_shape: [2, 3]\n" + NAMES, form=form, end=end))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n2 0.5 0.5 0.1 0.1", "line 2 of its labels has the class 2"),
        ("0 16 8 16 8", "outside the picture"),
        ("0 0.5 nan 0.1 0.1", "outside the picture"),
        ("0 0.5 0.5 0.1 0.1 0.9", "has 6 values"),
        ("0 0,5 0,5 0,1 0,1", "not numbers"),
        (row(0, 1, 1, 5, 5) + "\n" + polygon(0, 1, 1, 5, 5), "mix boxes and polygons"),
        ("0 0.5 0.5 0.1 0.1".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_label_file_leaves_its_picture_out(text, cause):
    path = yolo_set()
    write(text, "set/labels/val/a.1.txt")
    coco, _ = read_coco(path)
    assert cause in coco.images[0].problem and "a.1" not in coco.images[0].problem
    assert len(coco.annotations) == 1


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (NAMES, '"val" is missing'),
        ("val: images", "lists no classes"),
        ("val: images\nnc: 3\n" + NAMES, '"nc" is 3'),
        ("val: images\nnames: {1: cat, 2: dog}", "from 0 to 1"),
        ("val: elsewhere\n" + NAMES, "its pictures are not at"),
        ("val: labels\n" + NAMES, "has no pictures"),
        ("val: [images\n" + NAMES, "not valid YAML"),
        ("val: !!python/object/apply:os.mkdir [sprung]\n" + NAMES, "not valid YAML"),
        ("path: .\nval: images\n" + NAMES, '"path" could be'),
    ],
)
def test_a_bad_data_yaml(settings, cause):
    Path("images").mkdir()
    with pytest.raises(bench.BenchError, match=cause):
        read_coco(yolo_set(settings))


def detector():
    """Writes a YOLO that always finds the boxes of the first picture, in a letterbox of 80×80."""
    rows = np.zeros((300, 6), np.float32)
    rows[:2] = [16, 28, 16, 8, 0.9, 0], [50, 45, 20, 10, 0, 0.8]
    graph = """g (float[batch,3,80,80] x) => (float[batch,6,300] y) {
        c = Conv(x, kernel)
        m = ReduceMean<axes=[2,3]>(c)
        s = ReduceMean<axes=[1], keepdims=0>(m)
        t = Mul(s, tiny)
        y = Add(t, rows)
    }"""
    return saved(graph, rows=rows.T[None], tiny=np.float32(1e-5), kernel=noise(16, 3, 3, 3))


def test_the_score_is_that_of_the_same_boxes_as_a_coco_file(torch):
    path = yolo_set()
    content = {
        "images": [{"id": name, "file_name": f"val/{name}.1.png"} for name in BOXES],
        "annotations": [
            {"image_id": name, "category_id": kind + 1, "bbox": box}
            for name in BOXES
            for kind, *box in BOXES[name]
        ],
        "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
    }

    def scores(data):
        (result,) = bench.run(detector(), data=data, preprocess="yolo", devices="cpu")
        return result.metrics["map"].value, result.metrics["map50"].value

    ours = scores(path)
    assert scores("set") == ours and 0 < ours[0] < 100
    assert find_annotations(write(json.dumps(content), "set/boxes.json").parent).name == "boxes.json"
    assert scores("set") == ours
    (result,) = bench.run(detector(), calibration=path, precisions="int8", preprocess="yolo", devices="cpu")
    assert (result.quantization.name, result.quantization.items) == ("data.yaml", 2)  # one is for the check


@pytest.mark.parametrize(("orientation", "angle"), [(3, 180), (6, 90)])
def test_a_picture_is_turned_as_its_exif_says(orientation, angle):
    path, upright = yolo_set(), Image.linear_gradient("L").resize(SIZE).convert("RGB")
    (exif := Image.Exif())[0x0112] = orientation
    upright.rotate(angle, expand=True).save("set/images/val/a.1.png", exif=exif)
    upright.save("set/images/val/b.1.png")
    assert_has_the_boxes(path)
    scenes = DetectionSet(path, bench.load_workload(detector(), preprocess="yolo"))
    (_, turned), (_, plain) = scenes.read({}, [0, 1])
    np.testing.assert_array_equal(turned["x"], plain["x"])


def two_class_score(masks, **options):
    """Scores a net that finds the foreground exactly, if that is the right half of each white picture."""
    shutil.rmtree("set", ignore_errors=True)
    for number, (is_white, mask) in enumerate(masks):
        for folder, picture in (("images", np.uint8([[0, 0, 255, 255]] * 4) * is_white), ("masks", mask)):
            Path("set", folder).mkdir(parents=True, exist_ok=True)
            Image.fromarray(picture).save(f"set/{folder}/{number}.png")
    graph = "g (float[batch,1,4,4] x) => (float[batch,1,4,4] y) { y = Sigmoid(x) }"
    (result,) = bench.run(saved(graph), data="set", preprocess="inception", devices="cpu", **options)
    return result.metrics["miou"].value


@pytest.mark.slow
@pytest.mark.parametrize("limit", [None, 1])
def test_255_is_void_in_every_mask_if_one_numbers_its_classes(limit):
    empty, full = np.uint8([[0, 0, 0, 0]] * 3 + [[255] * 4]), np.uint8([[0, 0, 1, 1]] * 4)
    assert two_class_score([(False, empty)] * 3 + [(True, full)], limit=limit) == 100


@pytest.mark.slow
def test_255_is_the_foreground_in_a_set_of_black_and_white_masks():
    white = np.uint8([[0, 0, 255, 255]] * 4)
    assert two_class_score([(False, white * 0), (True, white), (True, white > 0)]) == 100
    blurred = np.uint8([[0, 1, 254, 255]] * 4)
    assert two_class_score([(True, white), (True, white), (True, blurred)], limit=1) == 100
