"""Each form of a step for pictures gives what its library gives."""

import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from bench.agent.steps import boxes, decoding, masks, normalizing, resizing
from bench.agent.steps.classes import top_classes
from bench.agent.steps.items import Unreadable

cv2 = pytest.importorskip("cv2")
pytest.importorskip("simplejpeg")
SIZES = st.tuples(st.integers(1, 70), st.integers(1, 70))
quickly = settings(max_examples=60, deadline=None, derandomize=True)


def noise(width, height, channels=3):
    return np.random.default_rng(width).integers(256, size=(height, width, channels), dtype=np.uint8)


def file_of(mode, kind, orientation=None, **options):
    picture = Image.fromarray(noise(37, 22, 4))
    if mode == "I;16":
        picture = Image.fromarray(noise(37, 22, 2).view(np.uint16)[..., 0])
    else:
        picture = (picture if "A" in mode else picture.convert("RGB")).convert(mode)
    if orientation:
        options["exif"] = exif = Image.Exif()
        exif[0x0112] = orientation
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


FILES = {
    **{f"jpeg {mode}": file_of(mode, "JPEG") for mode in ("RGB", "L", "CMYK")},
    **{f"jpeg sampled {way}": file_of("RGB", "JPEG", subsampling=way) for way in range(3)},
    **{f"jpeg turned {way}": file_of("RGB", "JPEG", way) for way in range(2, 9)},
    **{f"png {mode}": file_of(mode, "PNG") for mode in ("RGB", "RGBA", "L", "LA", "P", "1", "I;16")},
    **{kind: file_of("RGB", kind) for kind in ("BMP", "TIFF", "GIF", "WEBP")},
    "progressive": file_of("RGB", "JPEG", progressive=True),
    "jpeg with a tail": file_of("RGB", "JPEG") + b"more",
    "png turned": file_of("RGB", "PNG", 6),
    "png with a clear colour": file_of("P", "PNG", transparency=3),
    "png of 48 bits": cv2.imencode(".png", noise(37, 22, 6).view(np.uint16))[1].tobytes(),
}


@pytest.mark.parametrize("name", FILES)
def test_every_decoder_gives_pillow_s_pixels(name):
    content = FILES[name]
    assert np.array_equal(decoding.decode_with_simplejpeg(content), decoding.decode_picture(content))
    for options in ({}, {"grey": True}, {"upright": True}):
        theirs = decoding.decode_picture(content, **options)
        assert np.array_equal(decoding.decode_with_opencv(content, **options), theirs)


@pytest.mark.parametrize(
    "decode", [decoding.decode_picture, decoding.decode_with_opencv, decoding.decode_with_simplejpeg]
)
def test_a_file_that_is_cut_short_or_no_picture_is_unreadable(decode):
    jpeg, png = FILES["jpeg RGB"], FILES["png RGB"]
    for content in (b"", b"text", jpeg[:30], jpeg[:-200], png[:20], png[:-200]):
        with pytest.raises(Unreadable):
            decode(content)


@quickly
@given(
    SIZES,
    SIZES,
    SIZES,
    st.sampled_from(["bilinear", "bicubic", "nearest", "lanczos", "opencv"]),
    st.booleans(),
)
def test_resizing_and_cropping_give_the_library_s_pixels(size, resized, sides, interpolation, is_grey):
    pixels = noise(*size)[..., 0].copy() if is_grey else noise(*size)
    if interpolation == "opencv":
        whole, more = Image.fromarray(cv2.resize(pixels, resized)), {}
        wholes = {resizing.resize_with_opencv: whole, resizing.resize_like_opencv: whole}
    else:
        own, how, more = (
            Image.fromarray(pixels),
            Image.Resampling[interpolation.upper()],
            {"interpolation": interpolation},
        )
        # Newer releases of Pillow go down first if that saves much work.
        across_first = own.resize((resized[0], size[1]), how).resize(resized, how)
        wholes = {
            resizing.resize_with_pillow: own.resize(resized, how),
            resizing.resize_like_pillow: across_first,
        }
    left, top = (int((have - need) / 2) for have, need in zip(resized, sides, strict=True))
    for resize, whole in wholes.items():
        theirs = np.atleast_3d(whole.crop((left, top, left + sides[0], top + sides[1])))
        for picture in (pixels, Image.fromarray(pixels)):
            note = {"size": size, "resized": resized}
            ours = resize(picture, note, *sides, "down", **more)
            assert np.array_equal(resizing.with_border(ours, note, [0] * theirs.shape[2]), theirs)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(("channels", "bgr"), [(3, False), (3, True), (1, False)])
def test_both_ways_to_normalise_give_the_formula_s_values(channels, bgr, channels_last):
    pictures = [noise(20, 9, channels)[1:, 2:], noise(18, 8, channels)]
    mean, std = [104.5, 0, 123][:channels], [0.2, 1, 3][:channels]
    wanted = (
        (np.stack(pictures)[..., :: -1 if bgr else 1] - np.float32(mean)) * np.float32(0.1) / np.float32(std)
    )
    port = {"name": "x", "dtype": "float32", "channels_last": channels_last}
    for normalize in (normalizing.normalize, normalizing.normalize_with_opencv):
        found = normalize(pictures, mean=mean, scale=0.1, std=std, bgr=bgr, **port)["x"]
        assert np.array_equal(found, wanted if channels_last else wanted.transpose(0, 3, 1, 2))


@pytest.mark.parametrize(("count", "spread", "classes"), [(0, 1, 1), (300, 60, 3), (2500, 9, 1), (700, 9, 4)])
def test_yolo_s_boxes_are_those_of_plain_suppression(count, spread, classes):
    draw = np.random.default_rng(count)
    rows = np.zeros((2600, 4 + classes), np.float32)
    rows[:count] = np.hstack([draw.random((count, 4)) * spread + 20, draw.random((count, classes))])
    found = boxes.yolo_boxes({"y": rows.T}, "y", classes, True, False, 0.001, 0.7, 300)
    places, kinds = np.nonzero(rows[:, 4:] > 0.001)
    scores, corners = rows[places, 4 + kinds], np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, 2:4]])
    kept = cv2.dnn.NMSBoxesBatched(corners[places].tolist(), scores.tolist(), kinds.tolist(), 0, 0.7)
    kept = np.array(kept, int)[:300]
    assert np.array_equal(found["scores"], scores[kept]) and np.array_equal(found["classes"], kinds[kept])
    np.testing.assert_allclose(found["boxes"][:, :2], corners[places[kept], :2], atol=1e-4)


@quickly
@given(SIZES, st.tuples(st.integers(2, 30), st.integers(1, 9), st.integers(1, 9)))
def test_a_mask_is_the_best_of_all_the_stretched_scores(size, shape):
    draw = np.random.default_rng(shape)
    planes = np.float32(draw.normal(size=shape) + draw.normal(0, 2, (shape[0], 1, 1)))
    theirs = np.stack([cv2.resize(plane, size) for plane in planes])
    for step in (masks.mask_of_scores, masks.mask_of_scores_with_opencv):
        mask = step({"y": planes}, {"size": size}, "y", False, False, 0)["mask"]
        np.testing.assert_allclose(
            np.take_along_axis(theirs, mask[None], 0)[0], theirs.max(axis=0), atol=1e-4
        )


def test_top_classes_have_probabilities_and_the_lower_class_wins_a_tie():
    for scores in ([0.1, 0.4, 0.4, 0.1], np.log([0.1, 0.4, 0.4, 0.1]), np.log([1, 4, 4, 1])):
        found = top_classes({"y": np.array(scores)}, "y", 3)
        assert found["classes"].tolist() == [1, 2, 0]
        np.testing.assert_allclose(found["scores"], [0.4, 0.4, 0.1], rtol=1e-5)
    assert top_classes({"y": np.array([1, np.nan])}, "y", 5)["classes"].tolist() == [-1, -1]


WITH_NUMPY_ALONE = """
import sys, types
import numpy as np
sys.modules["bench"] = package = types.ModuleType("bench")
package.__path__ = [sys.argv[1]]
from bench.agent.steps import boxes, classes, items, masks, normalizing, resizing

draw, note, found = np.random.RandomState(0), {}, []
pixels = resizing.size_for_letterbox(draw.randint(0, 256, (30, 41, 3)).astype("B"), note, 24, 24)
for how in ("bilinear", "bicubic", "lanczos", "nearest"):
    found.append(resizing.resize_like_pillow(pixels, note, 24, 24, "down", how))
found.append(resizing.with_border(resizing.resize_like_opencv(pixels, note, 24, 24, "down"), note, [9] * 3))
found.append(normalizing.normalize(found[:2], "x", "float32", [1, 2, 3], 0.5, [1, 2, 3], True, True)["x"])
outputs = {"y": draw.rand(9, 200).astype("f"), "z": draw.rand(9, 4), "m": draw.rand(4, 6, 6)}
for answer in (
    boxes.from_input_pixels(boxes.yolo_boxes(outputs, "y", 5, True, False, 0.001, 0.7, 300), note),
    boxes.from_shares(boxes.detr_boxes(outputs, "y", "z", True, 5), note, True),
    boxes.detr_boxes(outputs, "y", "z", False, 5),
    boxes.final_boxes(outputs, "y", 0.5),
    masks.mask_of_scores(outputs, note, "m", False, True, 0),
    masks.mask_of_indices({"m": 9 * outputs["m"][0]}, note, "m", False, True),
    classes.top_classes(outputs, "z", 5),
    classes.present_classes(outputs, "z", 0.5),
    items.embedding_of(outputs, {}, "z"),
):
    found += [answer[name] for name in sorted(answer)]
np.save(sys.argv[2], np.concatenate([one.ravel() for one in found]))
"""


@pytest.mark.python36
def test_a_tx2_s_python_and_numpy_give_the_same_answers(python36):
    command = ["-c", WITH_NUMPY_ALONE, Path(boxes.__file__).parents[2]]
    old = {"PYTHONPATH": os.environ.get("BENCH_TEST_NUMPY113", ""), "PYTHONDONTWRITEBYTECODE": "1"}
    subprocess.run([python36, *command, "old.npy"], check=True, env=os.environ | old)
    subprocess.run([sys.executable, *command, "new.npy"], check=True)
    np.testing.assert_allclose(np.load("old.npy"), np.load("new.npy"), atol=1e-5)
