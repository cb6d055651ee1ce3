import io
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import bench
from bench.agent import libraries
from bench.agent.wire import Message
from bench.core.errors import BenchError
from bench.data.dataset import Dataset
from bench.devices import pipelines
from bench.devices.config import add_device, find_device
from bench.devices.health import check_device
from bench.devices.link import AgentError
from bench.running import pipeline
from bench.study.files import studies_of
from tests.agent.test_tensorrt_elsewhere import plan
from tests.support import onnx_nets, tiny_onnx
from tests.support.classifiers import colour_net, colour_set
from tests.support.helpers import write
from tests.support.modules import WORDS, saved_bert
from tests.support.texts import jsonl

pytestmark = pytest.mark.slow


def net(**keywords):
    return colour_net(8, 8) | {"data": "set", "threads": 1, "pipeline": True} | keywords


def names_of(result):
    return [stage.name for stage in result.pipeline.stages]


def send_instead(monkeypatch, change):
    """Changes the bytes that the device gets, while the host goes on reading the files."""
    encoded = Dataset.encoded
    monkeypatch.setattr(
        Dataset, "encoded", lambda *given: ((place, change(place, item)) for place, item in encoded(*given))
    )


def in_other_colours(place, item):
    turned = np.roll(np.asarray(Image.open(io.BytesIO(item))), 1, axis=2)
    Image.fromarray(turned).save(file := io.BytesIO(), "png")
    return file.getvalue()


def test_the_whole_job_is_timed_and_scored_as_the_engine_alone_is():
    colour_set()
    write(b"no picture", "set/my 3.png")
    (plain,) = bench.run(**net(pipeline=False, batches=4, save_outputs="plain"))
    (whole,) = bench.run(**net(batches=4, save_outputs="whole", save_study="study.toml"))
    assert (whole.outcome, plain.pipeline) == ("pass", None)
    assert whole.accuracy.data == plain.accuracy.data and whole.accuracy.data.unreadable == 1
    assert any("item 3 (not a picture)" in warning for warning in whole.warnings)
    figures, names = whole.pipeline, names_of(whole)
    assert names[0] == "decode" and names[-4:] == ["copy in", "engine", "copy out", "postprocess"]
    assert sum(stage.median_ms for stage in figures.stages) == pytest.approx(figures.median_ms, rel=0.1)
    assert figures.items == 6 and figures.overlapped_items_per_second and whole.timing.median_ms
    ours, theirs = (np.load(next(Path(folder).glob("*.engine.npz"))) for folder in ("whole", "plain"))
    assert list(ours["items"]) == list(theirs["items"]) and np.allclose(ours["fc"], theirs["fc"])

    assert "--pipeline" in whole.command and whole.cell_sha256 != plain.cell_sha256
    assert studies_of("study.toml", {})[0].extras.pipeline
    assert bench.run("study.toml", resume=True)[0].file == whole.file


def test_it_needs_data():
    with pytest.raises(BenchError, match=r"real items\. Add --data"):
        bench.run(**net(data=None))


@pytest.mark.parametrize("weights", [{}, {"weights": "seeded"}])
def test_wrong_steps_fail_although_the_engine_is_right(monkeypatch, weights):
    colour_set(count=12)
    if weights:
        (right,) = bench.run(**net(**weights))
        assert (right.outcome, right.accuracy.data) == ("pass", None) and right.pipeline
    send_instead(monkeypatch, in_other_colours)
    (result,) = bench.run(**net(**weights))
    assert (result.outcome, result.pipeline) == ("fail", None)
    assert "on 12 items of set" in result.reason and "without --pipeline" in result.reason


def test_an_item_that_only_the_device_cannot_read_is_named_and_left_out(monkeypatch):
    colour_set()
    send_instead(monkeypatch, lambda place, item: b"a new format" if place in (0, 1, 4) else item)
    (result,) = bench.run(**net(batches=2))
    scores = result.accuracy.data
    assert (result.outcome, scores.items, scores.engine.top1, scores.agreement) == ("pass", 4, 100, 100)
    assert scores.unreadable_items == [f"item {place} (on the device, not a picture)" for place in (0, 1, 4)]
    send_instead(monkeypatch, lambda place, item: b"")
    assert "the device can read none of the items" in bench.run(**net())[0].reason


def test_items_that_were_calibrated_on_are_held_out_as_without_it():
    lines = []
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 100, (30, 8, 8, 3), np.uint8)):
        pixels[..., 2 - index % 3] += 150
        Image.fromarray(pixels).save(write(b"", f"set/{index}.png"))
        lines.append(f"{index}.png {index % 3}\n")
    write("".join(lines), "set/val.txt")
    plain, whole = (bench.run(**net(pipeline=own, precisions="fp32,int8", limit=20)) for own in (False, True))
    assert [result.accuracy.score_sets for result in whole] == [one.accuracy.score_sets for one in plain]
    assert [scores.items for result in whole for scores in result.accuracy.score_sets] == [20, 18, 18]


def test_a_camera_and_loadgen_drive_the_whole_job(loadgen):
    colour_set()
    (result,) = bench.run(**net(rate=50, scenario="single-stream", duration=0.1, profile=True))
    assert [(one.name, one.is_pipeline) for one in result.scenarios] == [
        ("single-stream", True),
        ("paced", True),
    ]
    assert result.outcome == "pass" and all(one.inferences for one in result.scenarios)


def test_the_timed_items_are_bounded_and_go_in_pieces(monkeypatch):
    colour_set(count=9)
    size = max(path.stat().st_size for path in Path("set").glob("*.png"))
    monkeypatch.setattr(pipeline, "MAX_TIMED_BYTES", 5 * size)
    monkeypatch.setattr(pipelines, "_PIECE_BYTES", 2 * size)
    (result,) = bench.run(**net())
    assert (result.pipeline.items, result.accuracy.data.items) == (5, 9)
    assert list(map(len, pipelines._pieces([bytes(size)] * 5))) == [2, 2, 1]


@pytest.mark.parametrize("answers", ["[", "{}", "[{}]", "[{}, 3]", 7])
def test_answers_that_do_not_fit_the_items_are_refused(answers):
    class Canned:
        def request(self, name, **arguments):
            return Message({"answers": answers}, {}, b"")

    with pytest.raises(AgentError):
        pipelines.DevicePipeline(Canned(), {}, {}).answer([b"1", b"2"], with_outputs=False)


def test_python_36_times_arrays_and_names_the_library_that_it_lacks_for_pictures(python36):
    add_device("old", {"backend": "onnxruntime", "python": python36})
    colour_set()
    pictures = np.eye(3, dtype="f4")[:, :, None, None] * np.ones((8, 8), "f4")
    np.savez("arrays.npz", data=pictures, labels=np.arange(3))
    (result,) = bench.run(**net(devices="old", data="arrays.npz", rate=50, duration=0.1))
    assert (result.outcome, result.accuracy.top1) == (
        "pass",
        100,
    ) and result.pipeline.overlapped_items_per_second

    (result,) = bench.run(**net(devices="old"))
    line = "pip install --upgrade pip && pip install pillow==8.4.0"
    assert (result.status, result.engine.bytes) == ("unsupported", None) and line in result.reason
    checks = {check.topic: check for check in check_device(find_device("old"))}
    assert checks["Pillow"].state == "absent" and line in checks["Pillow"].text


def test_a_jetson_gets_ubuntus_packages(monkeypatch):
    monkeypatch.setattr(libraries.remedies, "l4t_release", lambda: 36)
    assert libraries.install_line(["pillow", "opencv-python-headless", "tokenizers"]) == (
        "sudo apt-get install python3-pil python3-opencv && python3 -m pip install --user tokenizers"
    )


@pytest.mark.parametrize("version", ["8.2.1", "10.3.0"])
def test_on_tensorrt_no_batch_overwrites_another(fake_gpu, version):
    colour_set()
    (result,) = bench.run(**net(devices=fake_gpu(version=version), threads=(), batches=2, precisions="fp16"))
    assert (result.outcome, result.accuracy.top1) == ("pass", 100)
    assert result.pipeline.overlapped_items_per_second and "copy in" in names_of(result)


def test_it_runs_over_ssh(sshd, tmp_path):
    colour_set()
    add_device(
        "board", {"backend": "onnxruntime", "ssh": "board", "python": sys.executable, "cache": str(tmp_path)}
    )
    (result,) = bench.run(**net(devices="board"))
    assert (result.outcome, result.accuracy.top1, result.pipeline.items) == ("pass", 100, 7)


def noise_set(count=7):
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (count, 9, 12, 3), np.uint8)):
        Image.fromarray(pixels).save(write(b"", f"set/{index}.png"))
    write("".join(f"{index}.png {index % 5}\n" for index in range(count)), "set/val.txt")
    return {"data": "set", "preprocess": "imagenet", "pipeline": True}


def test_a_range_of_batches_has_a_pipeline_at_each_size(openvino):
    path = onnx_nets.save(onnx_nets.classifier())
    results = bench.run(path, devices="openvino", threads=1, batches="1..2..8", **noise_set())
    assert [(one.batch, one.outcome, one.pipeline.items) for one in results] == [
        (n, "pass", 7) for n in (1, 2, 8)
    ]
    assert {one.accuracy.data.agreement for one in results} == {100}


def test_an_engine_from_elsewhere_runs_in_its_references_steps(fake_gpu):
    engine = write(plan(profiles=[[2, 2, 2]]), "a.engine")
    (result,) = bench.run(engine, reference="net.onnx", devices=fake_gpu(), batches=2, **noise_set())
    assert (result.outcome, result.accuracy.data.agreement, result.pipeline.items) == ("pass", 100, 7)


def test_a_text_of_several_windows_goes_through_in_passes(torch):
    folder = saved_bert(kind="BertForTokenClassification", id2label={0: "O", 1: "B-PER", 2: "I-PER"})
    graph = """g (int64[batch, seq] input_ids, int64[batch, seq] attention_mask)
        => (float[batch, seq, 3] logits) {
        rows = Gather(table, input_ids)
        mask = Cast<to=1>(attention_mask)
        wide = Unsqueeze(mask, last)
        logits = Mul(rows, wide)
    }"""
    net = tiny_onnx.saved(graph, table=tiny_onnx.noise(len(WORDS) + 5, 3), last=[-1])
    data = jsonl(
        {"tokens": WORDS[: 2 + 3 * n], "ner_tags": ["B-PER"] * len(WORDS[: 2 + 3 * n])} for n in range(5)
    )
    keywords = {
        "data": data,
        "preprocess": folder,
        "devices": "cpu",
        "threads": 1,
        "dims": "sequence=4..12",
        "batches": 3,
    }
    plain, whole = (
        bench.run(net, pipeline=own, save_outputs=str(own), **keywords)[0] for own in (False, True)
    )
    assert (
        whole.outcome == "pass" and whole.accuracy.data == plain.accuracy.data and whole.pipeline.items == 5
    )
    ours, theirs = (np.load(next(Path(folder).glob("*.engine.npz"))) for folder in ("True", "False"))
    assert list(ours["items"]) == list(theirs["items"]) and len(ours["items"]) > 5
    assert np.allclose(ours["logits"], theirs["logits"], atol=1e-5)
