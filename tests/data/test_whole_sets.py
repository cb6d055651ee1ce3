"""Every item is scored as its owner meant it, or is named and counted."""

import subprocess
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import bench
from bench.agent.steps.resizing import resize_like_opencv
from bench.data.dataset import Dataset
from bench.data.items import Unreadable
from bench.data.pictures import open_picture
from tests.support.classifiers import COLOURS, colour_net, colour_set, picture
from tests.support.helpers import cli, write

GREYS = np.arange(0, 256, 5, dtype=np.uint8).reshape(4, 13)


def read(path="set"):
    """The readable items' names and labels, why the others are left out, and the warnings."""
    found, skipped = Dataset(path, bench.load_workload(colour_net()["workloads"], preprocess="raw"), 3), {}
    places = [place for place, _ in found.read(skipped, range(len(found.items)))]
    items = [(found.items[place].name, found.items[place].label) for place in places]
    return items, {found.items[place].name: why for place, why in skipped.items()}, found.warnings


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("a.pgm", GREYS.astype(np.int32) * 257),
        ("a.png", GREYS.astype(np.uint16) * 257),
        ("a.tif", GREYS.astype(np.uint16) * 257),
        ("a.tif", GREYS.astype(np.int32)),
        ("a.tif", GREYS.astype(np.float32) / 255),
        ("a.tif", GREYS.astype(np.float32)),
    ],
)
def test_a_deep_picture_keeps_its_greys(name, values):
    Image.fromarray(values).save(name)
    assert np.array_equal(open_picture(Path(name)).convert("L"), GREYS)


@pytest.mark.parametrize(
    "values", [GREYS * np.int32(2**20), GREYS - np.float32(9), GREYS * np.float32("nan")]
)
def test_a_picture_whose_white_is_unknown_is_named(values):
    Image.fromarray(values).save("a.tif")
    with pytest.raises(Unreadable, match="white is unknown"):
        open_picture(Path("a.tif"))


def test_class_folders_lose_no_file():
    for name, kind in (("a.jp2", "JPEG2000"), ("b.jpe", "JPEG"), ("c", "PNG"), ("d.odd", "PNG")):
        picture(f"set/0/{name}", "blue", kind=kind)
    picture("elsewhere/e.png", "lime")
    for name in ("1/f.HEIC", "1/Thumbs.db", "1/f.xml", "2/README", "stray.png"):
        write(b"????", f"set/{name}")
    Path("set/1/linked").symlink_to("../../elsewhere")
    Path("set/1/loop").symlink_to("..")
    items, skipped, _ = read()
    assert items == [("0/a.jp2", 0), ("0/b.jpe", 0), ("0/c", 0), ("0/d.odd", 0), ("1/linked/e.png", 1)]
    assert list(skipped) == ["1/f.HEIC", "stray.png"] and "convert it" in skipped["1/f.HEIC"]


@pytest.mark.parametrize("missing", ["gone.jp2", "img_0001", "sub/gone", "#2.jpg"])
def test_a_leading_row_whose_file_is_missing_is_counted(missing):
    picture("set/#1.jpg", "blue")
    picture("set/old.jpg", "blue")
    write(f"# a note 1\n{missing} 1\n#1.jpg 0\n#old.jpg 2\n", "set/val.txt")
    assert read() == ([("#1.jpg", 0)], {missing: "No such file or directory"}, [])


def test_a_row_that_could_be_a_title_is_named():
    picture("set/a.jpg", "blue")
    write("Split 1\na.jpg 0", "set/val.txt")
    items, skipped, (warning,) = read()
    assert (items, skipped) == ([("a.jpg", 0)], {}) and "taken for a title" in warning


def test_a_file_listed_twice_counts_once_and_with_two_labels_not_at_all():
    colour_set(count=3)
    write("my 0.png 0\nmy 1.png 1\n./my 0.png 0\nmy 1.png 2\nmy 2.png 2", "set/val.txt")
    (result,) = bench.run(**colour_net(), data="set")
    assert (result.accuracy.data.items, result.accuracy.data.unreadable) == (2, 1)
    for text in ("is listed twice", "line 2 gives it class 1, and line 4 class 2"):
        assert text in str(result.warnings)


@pytest.mark.parametrize(
    ("heading", "form"),
    [
        (",file,label\n", "{index},{name},{label}"),
        (",0,1\n", "{index},{name},{label}"),
        ("", "{index}\t{label}.000000\t{name}"),
        ("path,label,split\n", "{name},{label},val"),
        ("", "{name} {label} val"),
        ('"","file","label","split"\n', '"{index}","{name}",{label},"test"'),
        ("", "val;{name};{label}"),
    ],
)
def test_lists_with_more_columns(heading, form):
    items = colour_set()
    rows = (form.format(index=index, name=name, label=label) for index, (name, label) in enumerate(items))
    write(heading + "\n".join(rows), "set/val.txt")
    assert read() == (items, {}, [])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a.png,0,train\nb.png,1,val", "mixes train and val"),
        ("a.png,0,2\nb.png,1,2", "two columns of numbers"),
        ("1,0,a.png\n1,1,b.png", "two columns of numbers"),
        ("a.png,0,cat,val,5\nb.png,1,dog,val,5", "5 columns"),
        ("a.png 0\ncafé.png 1".encode("cp1252"), "val.txt:2: the list's encoding is not UTF-8"),
    ],
)
def test_a_list_that_is_in_doubt_gives_the_true_cause(text, cause):
    for name in ("a", "b", "café"):
        picture(f"set/{name}.png", "blue")
    write(text, "set/val.txt")
    with pytest.raises(bench.BenchError, match=cause):
        read()


@pytest.mark.parametrize(("on_disk", "listed"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_accents_match_however_they_are_composed(on_disk, listed):
    name = unicodedata.normalize(on_disk, "été/café.png")
    picture(f"set/{name}", "blue")
    write(unicodedata.normalize(listed, f"{name} 0"), "set/val.txt")
    assert read() == ([(name, 0)], {}, [])


@pytest.mark.slow
def test_pillow_s_warnings_stay_out_of_the_terminal():
    colour_set()
    Image.new("P", (8, 8)).save("set/my 0.png", transparency=bytes([7]))
    net = colour_net()
    flags = ("--data", "set", "--preprocess", "raw", "--device", "cpu")
    done = cli("run", net["workloads"], "--weights", net["weights"], *flags)
    assert done.returncode == 0 and "PIL" not in done.stderr


@pytest.mark.slow
def test_pytorch_s_mean_gets_a_warning_with_the_right_values():
    recipe = {"mean": "0.485,0.456,0.406", "std": "0.229,0.224,0.225", "scale": "1/255"}
    (result,) = bench.run(**colour_net(), preprocessing=recipe)
    assert "--mean 123.675,116.28,103.53 --scale 1/255 --std 0.229,0.224,0.225" in str(result.warnings)
    assert result.workload.preprocessing["mean"] == [0.485, 0.456, 0.406]
    assert "0 to 255" in " ".join(cli("run", "--help").stdout.replace("│", "").split())


@pytest.mark.slow
def test_float_cells_are_also_scored_on_the_items_of_the_8_bit_cell():
    for index in range(20):
        picture(f"set/{index % 3}/{index}.png", tuple(index + 200 * (c == 2 - index % 3) for c in range(3)))
    full, int8 = bench.run(**colour_net(8, 8), data="set", precisions=["fp32", "int8"])
    rest, theirs = full.accuracy.held_out, int8.accuracy.data
    assert (full.accuracy.data.items, rest.items, theirs.items) == (20, 18, 18)
    assert (rest.items_sha256, rest.tensors_sha256) == (theirs.items_sha256, theirs.tensors_sha256)
    assert rest.reference == theirs.reference and "On 18 of set" in bench.report().read_text()


@pytest.mark.slow
def test_an_engine_that_fails_its_check_is_scored_and_stays_failed(fake_gpu):
    colour_set()
    device = fake_gpu(fault="logits", env="FAKE_CAPABILITY=8.6")
    net = colour_net(8, 8, gain=1e-3) | {"devices": device}
    (result,) = bench.run(**net, data="set", precisions="int8")
    assert (result.outcome, result.accuracy.top1, result.timing.median_ms) == ("fail", 100, None)
    assert "the check against" in result.reason


_OPENCV = """
import cv2, numpy
given = numpy.load("given.npz")
numpy.savez("made.npz", *[cv2.resize(given[name], (171, 128)) for name in given])
"""


def test_the_opencv_resize_gives_opencv_s_own_bytes(caffe_python):
    sizes = [(375, 500), (256, 342), (128, 171), (31, 47), (1, 1), (600, 90), (129, 172)]
    pictures = [np.random.default_rng(size).integers(0, 256, (*size, 3), np.uint8) for size in sizes]
    np.savez("given.npz", *pictures)
    subprocess.run([caffe_python, "-c", _OPENCV], check=True)
    for pixels, theirs in zip(pictures, np.load("made.npz").values(), strict=True):
        ours = resize_like_opencv(pixels, {"resized": (171, 128)}, 171, 128, "down")
        assert np.array_equal(ours, theirs)


@pytest.mark.slow
def test_built_ins_use_it_and_stored_packages_keep_theirs():
    def resize(workload):
        return bench.load_workload(workload).manifest.preprocessing.interpolation

    stored = write('extends = "squeezenet1.1"', "mine/workload.toml").parent
    assert [resize(w) for w in ("squeezenet1.1", stored, bench.new("squeezenet1.1", "fresh"))] == [
        "opencv",
        "bilinear",
        "opencv",
    ]
    picture("set/0/a.png", COLOURS[0])
    assert (
        bench.run(**colour_net(), data="set", preprocessing={"interpolation": "opencv"})[0].accuracy.top1
        == 100
    )
