"""The forms that labelled data comes in, and the recipe."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import bench
from bench.data.dataset import Dataset
from bench.data.lists import read_list
from tests.support.caffemodels import BLOBS
from tests.support.classifiers import COLOURS, colour_net, colour_set, picture
from tests.support.helpers import data, layer, write


def dataset(path="set", *sides, **recipe):
    net = bench.load_workload(colour_net(*sides)["workloads"], preprocess="raw", preprocessing=recipe)
    return Dataset(path, net, 3)


def tensors(found):
    return np.concatenate([batch.tensor for batch in found.batches(1, {})])


def classes(found):
    """As the pictures show them, and as they are labelled."""
    return [int(t.reshape(3, -1).mean(axis=1).argmax()) for t in tensors(found)], [
        i.label for i in found.items
    ]


@given(
    st.sampled_from([" ", "\t", ",", ", ", ";", "   "]),
    st.sampled_from(["\n", "\r\n", "\n\n", " \n", "\n,,\n"]),
    st.sampled_from(["", "\ufeff", "# mine\n", "file,label\n", "Validation set 2012\n\nname class\n"]),
    st.sampled_from(["{0}{gap}{1}", '"{0}"{gap}"{1}"', "{1}{gap}{0}", "{0}{gap}{1}.0"]),
)
def test_a_list_reads_the_same_however_it_was_saved(gap, ending, start, form):
    items = [("a b 1.JPEG", 0), ("sub/c,d.png", 12), ("é.jpg", 999)]
    path = write(start + "".join(form.format(*item, gap=gap) + ending for item in items), "val.txt")
    assert [(item.name, item.label) for item in read_list(path, False, None, print)[1]] == items


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("my 0.png 0\nmy 1.png cat", r"val.txt:2: \"my 1.png cat\" is not"),
        ("my 0.png\nmy 1.png 1", "val.txt:1"),
        ("my 0.png 1\nmy 1.png 3", "val.txt:2: my 1.png is of class 3.*from 0, not 1"),
        ("", "lists no files"),
        ("gone.png 1", "none of its 1 items can be read.*gone.png: No such file"),
        ("x" * 5000, "over 4096 characters"),
    ],
)
def test_a_wrong_list_gives_its_line(text, cause):
    colour_set()
    write(text, "set/val.txt")
    with pytest.raises(bench.BenchError, match=cause):
        dataset()


def test_a_list_is_found_by_any_name_and_beside_its_folder():
    colour_set()
    write("These are from 2012\n", "set/README.txt")
    Path("set/val.txt").rename("set/Mine.CSV")
    assert len(dataset().items) == 7
    Path("set/Mine.CSV").rename("set.txt")
    seen, labels = classes(dataset("set.txt"))
    assert seen == labels


def test_class_folders_go_by_number_order_or_legend():
    for root, names in {"numbers": ("0", "01", "2"), "order": "abc", "legend": ("z", "Y", "x")}.items():
        for name, colour in zip(names, COLOURS, strict=True):
            picture(f"{root}/{name}/deep/one.PNG", colour, kind="PNG")
            write("", f"{root}/{name}/.DS_Store")
        if root == "legend":
            write("z the first\r\ny\r\nx, the last\r\n".replace(",", ""), "legend/synset_words.txt")
        seen, labels = classes(dataset(root))
        assert seen == labels and sorted(labels) == [0, 1, 2]
    picture("order/d/one.png", "red")
    with pytest.raises(bench.BenchError, match="4 class folders and the net has 3"):
        dataset("order")


def test_tensors_are_fed_as_they_are_and_byte_pictures_get_the_recipe():
    values, labels = np.random.default_rng(0).normal(size=(4, 3, 8, 8)), np.array([0, 1, 2, 1])
    np.savez_compressed("all.npz", y=labels[:, None], x=values)
    Path("pair").mkdir()
    np.save("pair/data.npy", values), np.save("pair/labels.npy", labels)
    for row, one in enumerate(values):
        np.save(f"{row}.npy", one[None])
    write("".join(f"{row}.npy {label}\n" for row, label in enumerate(labels)), "each.txt")
    for path in ("all.npz", "pair", "pair/data.npy", "each.txt"):
        found = dataset(path, 8, 8, mean="9")
        np.testing.assert_array_equal(tensors(found), np.float32(values))
        assert [item.label for item in found.items] == list(labels)
    np.savez("bytes.npz", x=np.full((1, 5, 6, 3), (1, 2, 3), np.uint8), y=[0])
    assert tensors(dataset("bytes.npz", 8, 8, mean="1"))[0, :, 0, 0].tolist() == [2, 1, 0]


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": np.zeros((2, 3, 8, 8))}, "found x.npy .2×3×8×8"),
        ({"x": np.zeros((2, 3, 8, 8)), "y": [0]}, "one of N class numbers"),
        ({"x": np.zeros((1, 3, 8, 8)), "y": [0.5]}, "not whole"),
        ({"x": np.zeros((1, 8, 8, 3)), "y": [0]}, "it is 8×8×3, and the input is 3×8×8"),
        ({"x": np.full((1, 2), None), "y": [0]}, "object"),
    ],
)
def test_wrong_tensors_give_their_cause(arrays, cause):
    np.savez("bad.npz", **arrays)
    with pytest.raises(bench.BenchError, match=cause):
        dataset("bad.npz", 8, 8)


def test_clips_take_the_middle_frames_or_those_that_the_list_names():
    for frame in range(1, 13):
        picture(f"clips/2/walk/frame{frame}.png", (frame, 0, 0))
    picture("clips/2/short/1.png", "red")
    write("clips\\2\\walk 9 2", "list.txt")
    for path, frames in (("clips", [5, 6, 7, 8]), ("list.txt", [9, 10, 11, 12])):
        assert tensors(dataset(path, 4, 8, 8))[0, 2, :, 0, 0].tolist() == frames
    list(dataset("clips", 4, 8, 8).batches(1, skipped := {}))
    assert skipped == {0: "it has 1 frames, and the clip needs 4"}


def test_odd_pictures_decode():
    picture("set/2/cmyk.jpg", "red", "CMYK")
    picture("set/2/png.JPEG", "red", kind="PNG")
    picture("set/2/palette.png", "red", "P")
    picture("set/2/with alpha.png", "red", "RGBA")
    picture("set/0/grey.jpg", "white", "L")
    Image.fromarray(np.full((9, 9), 0x8000, np.uint16)).save("set/0/deep.png")
    expected = [[128] * 3, [255] * 3] + [[0, 0, 255]] * 4
    np.testing.assert_allclose(tensors(dataset())[:, :, 0, 0], expected, atol=2)


@pytest.fixture
def photo():
    pixels = np.random.default_rng(0).integers(256, size=(30, 45, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(write(b"", "set/0/photo.png"))
    return Image.fromarray(pixels)


def test_raw_is_caffe_s_habit_and_each_flag_changes_it(photo):
    squashed = np.float32(photo.resize((256, 256), Image.BILINEAR)).transpose(2, 0, 1)
    np.testing.assert_array_equal(tensors(dataset("set", 227, 227))[0], squashed[::-1, 14:241, 14:241])
    flags = {"resize": "Short-Side", "size": "20", "channels": "rgb", "interpolation": "bicubic"}
    found = dataset("set", 16, 16, **flags, mean="1, 2, 3", scale="1/4", std="2")
    resized = np.float32(photo.resize((30, 20), Image.BICUBIC))[2:18, 7:23]
    np.testing.assert_allclose(tensors(found)[0], ((resized - [1, 2, 3]) / 8).transpose(2, 0, 1))
    assert dataset("set", 299, 299).applied_recipe.size == (299, 299)


def test_a_mean_file_is_cropped_like_the_picture(photo):
    mean = np.float32(np.random.default_rng(1).uniform(0, 255, (3, 256, 256)))
    write(BLOBS["legacy"](mean[None]), "mean.binaryproto")
    np.save("first.npy", mean), np.save("last.npy", mean.transpose(1, 2, 0))
    for name in ("mean.binaryproto", "first.npy", "last.npy"):
        np.testing.assert_array_equal(
            tensors(dataset(mean=name)), tensors(dataset()) - mean[:, 16:240, 16:240]
        )


def test_grey_and_channels_last_inputs_are_served(photo):
    for shape in ((1, 9, 9), (9, 9, 3)):
        workload = bench.load_workload(write(data(1, *shape) + layer("Flatten")), preprocess="raw")
        assert tensors(Dataset("set", workload, 3)).shape == (1, *shape)


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        ({"mean": "1,2"}, "2 values, but the input has 3"),
        ({"mean": "104,117,l23"}, "no such mean file .or list of numbers"),
        ({"mean": "small.npy"}, "3×8×8, which does not cover"),
        ({"mean": "set/0/photo.png"}, "not a .binaryproto"),
        ({"size": "100"}, "larger --size"),
        ({"scale": "1/0"}, '"scale" should be a valid number'),
        ({"scale": "nan"}, "finite"),
        ({"std": "0"}, "greater than 0"),
        ({"resize": "stretch"}, "'squash', 'short-side', 'cover', 'contain', 'fit' or 'letterbox'"),
    ],
)
def test_a_wrong_recipe_gives_its_cause(photo, recipe, cause):
    np.save("small.npy", np.zeros((3, 8, 8)))
    with pytest.raises(bench.BenchError, match=cause):
        dataset(**recipe)
