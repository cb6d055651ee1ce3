"""Each task's run.py gives the answers that its result was scored on."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import bench
from bench.tasks.base import Sheet
from bench.tasks.labels import labels_of
from bench.tasks.plans import plan_steps
from bench.tasks.table import plan_task
from tests.support.helpers import write
from tests.support.modules import saved_bert
from tests.support.shipped import answers, run_py
from tests.support.speech import RATE, babble, saved_ctc, saved_sounds
from tests.support.texts import jsonl
from tests.support.tiny_onnx import noise, saved
from tests.tasks.test_language_steps import TAGS, text
from tests.tasks.test_scenes import coco_set, yolo

pytestmark = pytest.mark.slow
SIZES = [(41, 30), (19, 52), (24, 16)]
PICTURES = [f"set/{number}.png" for number in range(3)]
SUMS = "logits = ReduceSum<keepdims=0>(kept, second)"
MEANS = "g (float[N,3,16,24] x) => (float[N,3] y) { y = ReduceMean<axes=[2,3],keepdims=0>(x) }"


def pictures(names):
    for seed, (name, size) in enumerate(zip(names, SIZES * len(names), strict=False)):
        random = np.random.default_rng(seed)
        pixels = random.integers(100, size=(*size[::-1], 3)) + random.integers(156, size=3)
        Image.fromarray(pixels.astype(np.uint8)).save(write(b"", name))
    return names


def text_net(head, outputs, **settings):
    """Looks each token up in a table, so it needs no export. Returns its file and its tokenizer's."""
    folder = saved_bert(**settings)
    graph = f"""g (int64[N,12] input_ids, int64[N,12] attention_mask) => ({outputs}) {{
        rows = Gather(table, input_ids)
        mask = Cast<to=1>(attention_mask)
        wide = Unsqueeze(mask, last)
        kept = Mul(rows, wide)
        {head}
    }}"""
    width = len(settings.get("id2label", "abc"))
    return saved(graph, table=noise(17, width), last=[-1], second=[1]), str(folder)


def shipped_answers(net, data, task, arguments, pipeline=False, **loading):
    """Holds run.py's answers to those of plain --data on the same engine, and to the result's scores."""
    flags = {"devices": "cpu", "threads": 1, "batches": 2, "pipeline": pipeline}
    (result,) = bench.run(net, data=data, task=task, **flags, **loading)
    assert result.outcome == "pass", result.reason
    assert not bench.engine(result, "ship").warnings
    found = answers(*arguments, without=["torch"])

    task = plan_task(bench.load_workload(net, **loading), data, task)
    session = onnxruntime.InferenceSession("ship/net.onnx")
    names, places, plain = [output.name for output in session.get_outputs()], [], []
    for batch in task.dataset.batches(2, {}):
        outputs = dict(zip(names, session.run(None, task.dataset.feed(batch)), strict=True))
        plain += list(task.answers_to(batch, outputs)[: len(batch.places)])
        places += batch.places
    arrays = [
        {key: np.array(own) if isinstance(own, list) else own for key, own in one.items()} for one in found
    ]
    ours, theirs = task.rows_of(task.dataset.places, arrays), np.array(plain)
    sheet = Sheet(np.array(places), ours, theirs)
    name, metric = next(iter(task.metrics(sheet).items()))
    assert metric.value == pytest.approx(result.metrics[name].value, abs=1e-2)
    return found, task, sheet


def assert_same_rows(sheet):
    np.testing.assert_allclose(sheet.engine, sheet.reference, rtol=1e-4, atol=1e-4)
    assert len(np.unique(sheet.engine)) > 1


def printed(*arguments):
    return run_py(*arguments).stdout.splitlines()[1:]


@pytest.mark.parametrize("task", ["classification", "multi-label", "embedding", "agreement"])
def test_a_picture_s_vector(task):
    if task == "classification":
        write("0.png 0\n1.png 1\n2.png 2\n", "set/val.txt")
        write("n01440764\r\nn01443537 a goldfish\r\nÉcrou\r\n", "set/synset_words.txt")
    elif task == "multi-label":
        write("file_name,labels\n0.png,0;1\n1.png,2\n2.png,1\n", "set/metadata.csv")
    loading = {"preprocess": "imagenet", "pipeline": task == "embedding"}
    found, _, sheet = shipped_answers(saved(MEANS), "set", task, pictures(PICTURES), **loading)
    assert_same_rows(sheet)
    if task == "classification":
        assert {"a goldfish", "Écrou"} < set(found[0]["labels"])


def test_a_library_s_pictures_need_only_pillow(torch):
    config = {"input_size": [3, 16, 24], "crop_pct": 0.8, "mean": [0.5] * 3, "std": [0.25] * 3}
    path = write(json.dumps(config | {"interpolation": "bicubic"}), "config.json")
    assert_same_rows(
        shipped_answers(saved(MEANS), "set", "embedding", pictures(PICTURES), preprocess=str(path))[2]
    )
    assert "pip install numpy onnxruntime pillow\n" in Path("ship/README.md").read_text()


def test_a_clip():
    pictures([f"set/{clip}/{frame}.png" for clip in range(2) for frame in (1, 2, 10, 11)])
    net = saved(MEANS.replace("N,3,16", "N,3,2,16").replace("[2,3]", "[2,3,4]"))
    assert_same_rows(shipped_answers(net, "set", "embedding", ["set/0", "set/1"], preprocess="imagenet")[2])


def test_boxes(torch):
    coco_set()
    assert_same_rows(
        shipped_answers(yolo(8), "set", "detection", ["set/val2017/a.png"], preprocess="yolo")[2]
    )
    assert printed("set/val2017/a.png") == [
        "   90.0%  person: left 10, top 10, right 50, bottom 30",
        "   80.0%  stop sign: left 80, top 30, right 100, bottom 60",
    ]


def test_a_detector_whose_head_is_unknown_gives_its_outputs_as_they_are():
    graph = """g (float[N,3,32,32] pixel_values) => (float[N,4,6] logits, float[N,4,4] pred_boxes) {
        means = ReduceMean<axes=[2,3]>(pixel_values)  mean = ReduceMean<axes=[1],keepdims=0>(means)
        logits = Add(mean, a)  pred_boxes = Add(mean, b)
    }"""
    net = saved(graph, a=noise(1, 4, 6), b=noise(1, 4, 4))
    assert plan_steps(bench.load_workload(net, preprocess="detr")).task == "agreement"


def test_masks():
    names = pictures([f"set/images/{number}.png" for number in range(3)])
    for number, (width, height) in enumerate(SIZES):
        Image.fromarray(np.uint8(np.indices((height, width))[0] % 3)).save(
            write(b"", f"set/masks/{number}.png")
        )
    net = saved("g (float[N,3,16,24] x) => (float[N,3,16,24] y) { y = Identity(x) }")
    found, _, sheet = shipped_answers(net, "set", "segmentation", names, preprocess="yolo")
    assert_same_rows(sheet)
    assert np.shape(found[0]["mask"]) == (30, 41) and "% of the pixels" in printed(names[0])[0]


def test_pairs_of_texts_and_a_text_that_is_too_long(torch):
    pairs = [(text(n, 1 + n), text(-n, 2)) for n in range(7)]
    data = jsonl({"sentence1": first, "sentence2": second, "label": 0} for first, second in pairs)
    arguments = ["--pairs", *(own for pair in pairs for own in pair)]
    net, folder = text_net(SUMS, "float[N,3] logits")
    found, _, sheet = shipped_answers(net, data, "text-classification", arguments, preprocess=folder)
    assert_same_rows(sheet)
    assert set(found[0]["labels"]) == {"Sour", "Plain", "Sweet"}
    done = run_py(write("\ufeff" + text(0, 40), "länge.txt"), "gone.txt", is_ascii=True)
    assert "fills all the engine's 12 tokens" in done.stderr and "'gone.txt': No such file" in done.stderr


def test_entities(torch):
    net, folder = text_net("logits = Identity(kept)", "float[N,12,5] logits", id2label=dict(enumerate(TAGS)))
    texts = [text(n, 2 + 5 * n) for n in range(3)]
    data = jsonl({"tokens": own.split(), "ner_tags": ["B-PER"] * len(own.split())} for own in texts)
    found, task, sheet = shipped_answers(net, data, "token-classification", texts, preprocess=folder)
    items, first = task.by_item(sheet), found[2]["entities"][0]
    assert all(map(np.array_equal, items.engine, items.reference))
    assert printed(texts[2])[0].endswith(f"{first['label']}: {first['text']}")


def test_answers_to_questions(torch):
    head = "start_logits = ReduceMax<axes=[2],keepdims=0>(kept)\n"
    head += "end_logits = ReduceMin<axes=[2],keepdims=0>(kept)"
    net, folder = text_net(head, "float[N,12] start_logits, float[N,12] end_logits")
    pairs = [(text(n, 3), text(-n, 2 + 5 * n)) for n in range(3)]
    data = jsonl({"question": first, "context": second, "answers": ["a"]} for first, second in pairs)
    arguments = [own for pair in pairs for own in pair]
    found, task, sheet = shipped_answers(net, data, "question-answering", arguments, preprocess=folder)
    assert [one["text"] for one in found] == list(task.by_item(sheet).reference)
    assert "each item is 2 texts" in run_py("Only a question?").stderr


def test_a_ranking(torch):
    query, *passages = (text(n, 3) for n in range(4))
    data = jsonl([{"query": query, "positive": passages[:1], "negative": passages[1:]}])
    net, folder = text_net(SUMS, "float[N,1] logits", id2label={0: "a"})
    _, _, sheet = shipped_answers(net, data, "ranking", [query, *passages], preprocess=folder)
    assert_same_rows(sheet)
    assert printed(query, *passages)[0].endswith(passages[sheet.reference.argmax()])


def test_transcripts(torch):
    data = saved_sounds("sounds", [babble(seconds) for seconds in (0.4, 1, 2.7)], ["bad"] * 3)
    names = [f"sounds/{number}.wav" for number in range(3)]
    found, task, sheet = shipped_answers(
        saved_ctc(), data, "speech-recognition", names, dims=f"samples={RATE}"
    )
    assert [one["text"] for one in found] == task.transcripts(sheet)[2]
    assert "cannot be decoded" in run_py(write("no sound", "bad.wav")).stderr


def test_imagenet_s_names_are_only_for_weights_that_were_trained_on_it(torch):
    seeded = bench.load_workload("squeezenet1.1")
    assert labels_of(seeded, {}) == [] == labels_of(seeded, {0: "0", 1: "1"})
    assert labels_of(seeded, {0: "", 1: " "}) == [] and labels_of(seeded, {0: "", 1: "cat"}) == ["0", "cat"]
    assert labels_of(seeded, {1: "n01443537"}) == ["0", "goldfish, Carassius auratus"]
