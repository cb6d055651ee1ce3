"""The scores of `bench run --weights trained`, beside those of each model's own library.

    python -m benchmarks.pipelines FOLDER [resnet|vit|text|embedding|detr|detr_range]...

FOLDER has ImageNet pictures and a val.txt. The texts and the boxes are made here, and are model-labelled.
"""

import contextlib
import csv
import itertools
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import transformers
from PIL import Image
from sentence_transformers import SentenceTransformer
from sklearn.metrics import f1_score

import bench
from bench.results.schema import Result

_THINGS = ("The film", "This phone", "Our hotel room", "The soup", "Her second novel")
_VERDICTS = (
    "was a delight",
    "broke my heart",
    "is fine, I suppose",
    "was not bad at all",
    "is a waste of money",
)
_ENDINGS = (".", ", but the staff were rude.", ", and I would do it again!", " if you like waiting.")
TEXTS = [f"{thing} {verdict}{end}" for thing, verdict, end in itertools.product(_THINGS, _VERDICTS, _ENDINGS)]


def scored(net: str, data: Path, **more: Any) -> Result:
    """The results of an engine for a range all have the same scores."""
    result, *_ = bench.run(net, weights="trained", data=data, devices="cpu", out=Path("results"), **more)
    assert result.outcome == "pass", result.reason
    return result


def row(net: str, result: Result, **theirs: float) -> None:
    items = result.accuracy.data and result.accuracy.data.items
    for name, value in theirs.items():
        print(
            f"| `{net}` | {items} | `{name}` | {result.metrics[name].value:.2f} | {value:.2f} |", flush=True
        )


def labelled(folder: Path) -> list[tuple[Image.Image, int]]:
    rows = (line.split() for line in (folder / "val.txt").read_text().splitlines())
    return [(Image.open(folder / name).convert("RGB"), int(label)) for name, label in rows]


def resnet(folder: Path) -> None:
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    hits = [int(model(transform(picture)[None]).argmax()) == label for picture, label in labelled(folder)]
    row(net := "timm:resnet18.a1_in1k", scored(net, folder), top1=100 * sum(hits) / len(hits))


def vit(folder: Path) -> None:
    classify = transformers.pipeline("image-classification", name := "google/vit-base-patch16-224")
    names = classify.model.config.id2label
    hits = [classify(picture, top_k=1)[0]["label"] == names[label] for picture, label in labelled(folder)]
    row(f"hf:{name}", scored(f"hf:{name}", folder), top1=100 * sum(hits) / len(hits))


def text(folder: Path) -> None:
    """Every fifth label is the opposite of the pipeline's, so that the scores are not simply 100."""
    name = "distilbert-base-uncased-finetuned-sst-2-english"
    answers = [
        int(one["label"] == "POSITIVE") for one in transformers.pipeline("text-classification", name)(TEXTS)
    ]
    labels = [answer ^ (place % 5 == 0) for place, answer in enumerate(answers)]
    with open("reviews.csv", "w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *zip(TEXTS, labels, strict=True)])
    accuracy, f1 = np.equal(answers, labels).mean(), f1_score(labels, answers, average="macro")
    row(f"hf:{name}", scored(f"hf:{name}", Path("reviews.csv")), accuracy=100 * accuracy, f1=100 * f1)


def embedding(folder: Path) -> None:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    Path("texts.txt").write_text("\n".join(TEXTS))
    result = scored(f"hf:{name}", Path("texts.txt"), save_outputs=Path("outputs"))
    ours = np.load(f"outputs/{result.accuracy.saved_outputs}.engine.npz")["embedding"]
    gap = abs(ours - SentenceTransformer(name, device="cpu").encode(TEXTS)).max()
    print(f"| `hf:{name}` | {len(ours)} | The largest difference in any value | {gap:.1e} | |", flush=True)


def detr(folder: Path) -> None:
    _detect(folder, ["one size", "any size"])


def detr_range(folder: Path) -> None:
    """Its processor gives a picture a short side of at most 800, and a long side of at most 1,333."""
    _detect(folder, ["any size"], dims=["height=400..800..1333", "width=400..800..1333"])


def _detect(folder: Path, sets: list[str], **sizes: Any) -> None:
    """The true boxes are the pipeline's surest, and the pipeline's score counts all that it finds."""
    from torchmetrics.detection import MeanAveragePrecision

    detect = transformers.pipeline("object-detection", name := "facebook/detr-resnet-50")
    ids, every = detect.model.config.label2id, [picture for picture, _ in labelled(folder)]
    one_size = [picture for picture in every if picture.size == (341, 256)][::7][:16]
    for title in sets:
        pictures = one_size if title == "one size" else every[5::31]
        images: list[dict[str, Any]] = []
        boxes: list[dict[str, Any]] = []
        metric = MeanAveragePrecision()
        for number, picture in enumerate(pictures):
            picture.save(f"{number}.png")
            images.append({"id": number, "file_name": f"{number}.png"})
            inputs = detect.image_processor(picture, return_tensors="pt")
            found = detect.image_processor.post_process_object_detection(
                detect.model(**inputs), 0, [picture.size[::-1]]
            )[0]
            sure = detect(picture, threshold=0.8)
            corners = torch.tensor(
                [[one["box"][k] for k in ("xmin", "ymin", "xmax", "ymax")] for one in sure]
            ).reshape(-1, 4)
            classes = torch.tensor([ids[one["label"]] for one in sure], dtype=torch.int64)
            metric.update([found], [{"boxes": corners.float(), "labels": classes}])
            boxes += (
                {"image_id": number, "category_id": kind, "bbox": [x, y, right - x, bottom - y]}
                for (x, y, right, bottom), kind in zip(corners.tolist(), classes.tolist(), strict=True)
            )
        categories = [{"id": own, "name": label} for label, own in ids.items() if label != "N/A"]
        Path("boxes.json").write_text(
            json.dumps({"images": images, "annotations": boxes, "categories": categories})
        )
        theirs = metric.compute()
        scores = {"map": 100 * float(theirs["map"]), "map50": 100 * float(theirs["map_50"])}
        result = scored(f"hf:{name}", Path("boxes.json"), **sizes)
        row(f"hf:{name}`, `{title}{' on a range' if sizes else ''}", result, **scores)


COMPARISONS: dict[str, Callable[[Path], None]] = {
    f.__name__: f for f in (resnet, vit, text, embedding, detr, detr_range)
}


def main() -> None:
    folder = Path(sys.argv[1]).absolute()
    print("| Network | Items | Metric | `bench` | Its library |\n|---|---:|---|---:|---:|")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch), torch.no_grad():
        for name in sys.argv[2:] or COMPARISONS:
            COMPARISONS[name](folder)


if __name__ == "__main__":
    main()
