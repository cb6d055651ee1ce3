"""Scores and inputs equal those of the models' own libraries."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import bench
from bench.agent.steps.resizing import fitted
from bench.data.dataset import Dataset
from tests.support.helpers import write
from tests.support.modules import WORDS, run_one, saved_bert

pytestmark = pytest.mark.usefixtures("torch")
TEXTS = [" ".join(random.Random(seed).choices(WORDS, k=2 + seed % 9)) for seed in range(60)]


def pictures(folder, sizes):
    Path(folder).mkdir(parents=True)
    for number, size in enumerate(sizes):
        coarse = np.random.default_rng(number).integers(256, size=(6, 6, 3), dtype=np.uint8)
        Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC).save(f"{folder}/{number}.png")
    return [Image.open(f"{folder}/{number}.png") for number in range(len(sizes))]


def tensors_of(workload, folder):
    batch = next(Dataset(folder, workload, None, "--calibration").batches(3, {}))
    assert batch.places == [0, 1, 2]
    return batch.tensor


def outputs_of(result, side="engine"):
    return np.load(f"outputs/{result.accuracy.saved_outputs}.{side}.npz")


def test_timm_s_and_torchvision_s_preprocessing():
    import timm
    import torchvision

    made = pictures("set", [(301, 200), (199, 333), (256, 256)])
    config = timm.data.resolve_model_data_config(timm.create_model("test_vit"))
    transforms = {
        "timm:test_vit": timm.data.create_transform(**config),
        "torchvision:squeezenet1_1": torchvision.models.SqueezeNet1_1_Weights.DEFAULT.transforms(),
    }
    for name, transform in transforms.items():
        np.testing.assert_allclose(
            tensors_of(bench.load_workload(name), "set"), list(map(transform, made)), atol=1e-5
        )


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"size": {"height": 32, "width": 32}}),
        ("ConvNext", {"size": {"shortest_edge": 32}, "crop_pct": 0.875}),
        ("CLIP", {"size": {"shortest_edge": 40}, "crop_size": 32}),
        ("MobileViT", {"size": {"shortest_edge": 40}, "crop_size": 32}),
    ],
)
def test_a_bare_onnx_file_takes_an_image_processor_s_file(torch, kind, settings):
    import transformers

    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    processor.save_pretrained("saved")
    bench.load_workload("timm:test_resnet", dims="resolution=32").export("net.onnx")
    made = pictures("set", [(91, 60), (59, 83), (64, 64)])
    ours = tensors_of(bench.load_workload("net.onnx", preprocess="saved/preprocessor_config.json"), "set")
    np.testing.assert_allclose(ours, processor(made, return_tensors="np")["pixel_values"], atol=1e-5)


def test_detr_s_sizes():
    from transformers.image_transforms import get_size_with_aspect_ratio

    for width, height in np.random.default_rng(0).integers(100, 2000, (500, 2)).tolist():
        assert (
            fitted((width, height), 800, 1333) == get_size_with_aspect_ratio((height, width), 800, 1333)[::-1]
        )


def test_a_text_classifier_scores_as_its_pipeline_and_scikit_learn_do():
    import transformers
    from sklearn.metrics import accuracy_score, f1_score

    answers = [one["label"] for one in transformers.pipeline("text-classification", str(saved_bert()))(TEXTS)]
    labels = [answer if place % 4 else "Plain" for place, answer in enumerate(answers)]
    write(
        "".join(
            json.dumps({"text": t, "label": n.upper()}) + "\n" for t, n in zip(TEXTS, labels, strict=True)
        ),
        "a.jsonl",
    )
    short, whole = bench.run("bert", data="a.jsonl", dims={"sequence": [6, 16]}, batches=7, devices="cpu")
    assert len(set(answers)) > 1 and whole.accuracy.task == "text-classification"
    assert whole.metrics["accuracy"].value == pytest.approx(100 * accuracy_score(labels, answers), abs=1e-3)
    assert whole.metrics["f1"].value == pytest.approx(
        100 * f1_score(labels, answers, average="macro"), abs=1e-3
    )
    assert [any("were cut" in warning for warning in r.warnings) for r in (short, whole)] == [True, False]

    bench.load_workload("bert", dims="sequence=16").export("bert.onnx")
    package = bench.new(bench.load_workload("bert.onnx", preprocess="bert/tokenizer.json"), "package")
    write(
        "text\tlabel\n"
        + "".join(
            f"{t}\t{['Sour', 'Plain', 'Sweet'].index(n)}\n" for t, n in zip(TEXTS, labels, strict=True)
        ),
        "a.tsv",
    )
    assert run_one(package, data="a.tsv").metrics["f1"].value == whole.metrics["f1"].value
    quantized = run_one("bert", data="a.tsv", precisions="int8", dims="sequence=16")
    assert quantized.quantization.items == 6 and quantized.accuracy.data.items <= 54


@pytest.mark.parametrize(
    ("kind", "output"),
    [
        ("BertForTokenClassification", "logits"),
        ("BertForMaskedLM", "logits"),
        ("BertForQuestionAnswering", "start_logits"),
    ],
)
def test_a_model_that_scores_each_token_is_held_to_its_library_on_texts(torch, kind, output):
    import transformers

    folder, texts = saved_bert(kind=kind, id2label={0: "No", 1: "Yes"}), write("\n".join(TEXTS), "a.txt")
    result = run_one(folder, data=texts, batches=8, dims="sequence=8", save_outputs="outputs")
    assert (result.accuracy.task, result.metrics["agreement"].value) == ("agreement", 100)
    assert "were cut to 8 tokens" in str(result.warnings) and "same_class" not in result.metrics
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer(TEXTS, padding="max_length", truncation=True, max_length=8, return_tensors="pt")
    with torch.no_grad():
        expected = getattr(transformers, kind).from_pretrained(folder)(**tokens)[output]
    np.testing.assert_allclose(outputs_of(result)[output], expected, atol=1e-4)


def test_detr_scores_as_its_own_post_processing_and_torchmetrics_do(torch):
    import transformers
    from torchmetrics.detection import MeanAveragePrecision

    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], out_features=["stage2"]
    )
    sizes = dict.fromkeys(["encoder_layers", "decoder_layers"], 1) | dict.fromkeys(
        ["encoder_ffn_dim", "decoder_ffn_dim"], 16
    )
    config = transformers.DetrConfig(
        backbone_config=backbone, d_model=32, num_queries=8, num_labels=3, init_std=0.3, **sizes
    )
    torch.manual_seed(0)
    (model := transformers.DetrForObjectDetection(config).eval()).save_pretrained("detr")
    (
        processor := transformers.DetrImageProcessor(size={"shortest_edge": 48, "longest_edge": 80})
    ).save_pretrained("detr")
    metric, boxes = MeanAveragePrecision(), []
    for number, picture in enumerate(pictures("set/images", [(60, 90)] * 6)):
        with torch.no_grad():
            (found,) = processor.post_process_object_detection(
                model(**processor(picture, return_tensors="pt")), 0, [(90, 60)]
            )
        true = {"boxes": found["boxes"][number:][:2] + number / 2, "labels": found["labels"][number:][:2]}
        metric.update([found], [true])
        boxes += (
            {"image_id": number, "category_id": kind, "bbox": [x, y, right - x, bottom - y]}
            for (x, y, right, bottom), kind in zip(
                true["boxes"].tolist(), true["labels"].tolist(), strict=True
            )
        )
    images = [{"id": number, "file_name": f"{number}.png"} for number in range(6)]
    write(
        json.dumps({"images": images, "annotations": boxes, "categories": [{"id": n} for n in range(3)]}),
        "set/a.json",
    )
    result, theirs = run_one("detr", data="set", batches=4), metric.compute()
    assert result.workload.dims == {"height": 72, "width": 48} and 1 < result.metrics["map"].value < 99
    ours = [result.metrics[name].value / 100 for name in ("map", "map50")]
    assert ours == pytest.approx([float(theirs["map"]), float(theirs["map_50"])], abs=1e-4)


def test_miou_equals_torchmetrics_on_the_same_masks(torch):
    from torchmetrics.classification import MulticlassJaccardIndex

    torch.manual_seed(0)
    module = torch.nn.Conv2d(3, 5, 3, stride=2, padding=1)
    made = pictures("set/images", [(40, 30), (33, 47), (64, 64), (25, 25), (50, 20)])
    Path("set/masks").mkdir()
    masks = [np.asarray(picture)[..., 0] // 70 for picture in made]
    for number, mask in enumerate(masks):
        mask[:3] = 255
        Image.fromarray(mask).save(f"set/masks/{number}.png")
    result = run_one(
        module, input_shapes="2x3x24x24", data="set", preprocess="imagenet", save_outputs="outputs"
    )
    metric = MulticlassJaccardIndex(5, ignore_index=255)
    for scores, mask in zip(outputs_of(result)["output"], masks, strict=True):
        stretched = torch.nn.functional.interpolate(torch.tensor(scores)[None], mask.shape, mode="bilinear")
        metric.update(stretched.argmax(1), torch.tensor(mask)[None])
    assert result.accuracy.task == "segmentation" and result.metrics["miou"].change == 0
    assert result.metrics["miou"].value == pytest.approx(100 * float(metric.compute()), abs=1e-3)


def test_a_published_model_has_its_own_preprocessing_and_labels(hub, shared, torch):
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    synsets, hits = timm.data.ImageNetInfo().label_names(), []
    for line in (shared / "data/imagenet-500/val.txt").read_text().splitlines()[::10]:
        name, label = line.split()
        picture = shared / "data/imagenet-500" / name
        write(picture.read_bytes(), f"set/{synsets[int(label)]}/{picture.name}")
        hits.append(int(model(transform(Image.open(picture).convert("RGB"))[None]).argmax()) == int(label))
    for name in ("timm:resnet18.a1_in1k", "hf:timm/resnet18.a1_in1k"):
        result = run_one(name, weights="trained", data="set")
        assert result.accuracy.top1 == 100 * np.mean(hits) > 60 and result.workload.weights == "trained"


def test_a_package_s_own_configuration_takes_weights_from_elsewhere():
    published = saved_bert(kind="BertForMaskedLM")
    config = json.loads((published / "config.json").read_text()) | {"architectures": ["BertModel"]}
    write(json.dumps(config), "mine/config.json")
    write('definition = "config.json"\n[weights]\nurl = "hf:bert"', "mine/workload.toml")
    result = run_one("mine", weights="trained", data=write("\n".join(TEXTS), "a.txt"), dims="sequence=16")
    assert (result.outcome, result.workload.weights, result.accuracy.task) == ("pass", "trained", "embedding")


@pytest.mark.parametrize(
    "names", [["class_10", "class_2", "Class_3"], ["1", "10", "2"], ["a", "b", "c"], ["1", "2", "3"]]
)
def test_class_folders_are_numbered_as_timm_does_for_its_networks(names):
    from timm.data import ImageDataset

    for name in names:
        pictures(f"set/{name}", [(9, 9)])
    theirs = ImageDataset("set").reader.class_to_idx
    workload = bench.load_workload("timm:test_resnet", dims="resolution=32")
    module = workload.frontend.network.module
    assert bench.load_workload(module, input_shapes="1x3x32x32").card.sorts_naturally
    if list(theirs) != sorted(names):
        with pytest.raises(bench.BenchError, match="number these folders in different orders"):
            Dataset("set", workload, 3)
        write("\n".join(theirs), "set/classes.txt")
    items = Dataset("set", workload, 3).items
    assert {item.name.partition("/")[0]: item.label for item in items} == theirs
