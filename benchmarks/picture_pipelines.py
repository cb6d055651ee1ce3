"""python -m benchmarks.picture_pipelines DATA [--items N] [--rounds N] [PART...]: --pipeline and its peers.

DATA has ImageNet's pictures and a val.txt. Each peer goes from the same files' bytes to an answer, with its
own library's steps around the engine that `bench engine` hands over, on ONNX Runtime. The routes take turns.

The part `detector` needs `ultralytics`, which is only a peer. Install it apart from bench, for example with
`pip install --target peer --no-deps ultralytics psutil`, and put that folder on PYTHONPATH.
"""

import argparse
import io
import json
import os
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image

import bench
from bench.data.sets import spread
from bench.results.schema import Result
from benchmarks.peers import row

CLASSIFIER = "resnet18.a1_in1k"
SHORT_SIDE = 375  # that of a usual picture of ImageNet, so that a set of shrunk pictures still needs resizing
SECONDS = 2
Route = Callable[[bytes], float]  # it answers an item, and returns the seconds that the engine took


def sample_of(data: Path, count: int, folder: Path) -> list[Path]:
    """Writes some of the pictures at their usual size, with their labels."""
    lines = (data / "val.txt").read_text().splitlines()
    lines = [lines[index] for index in spread(len(lines), min(count, len(lines)))]
    folder.mkdir()
    (folder / "val.txt").write_text("\n".join(lines))
    files = [folder / line.split()[0] for line in lines]
    for file in files:
        with Image.open(data / file.name) as picture:
            width, height = (side * SHORT_SIDE // min(picture.size) for side in picture.size)
            picture.convert("RGB").resize((width, height), Image.Resampling.LANCZOS).save(file, quality=90)
    return files


def medians_ms(route: Route, items: list[bytes]) -> tuple[float, float]:
    """Returns the time of the whole, and of the part outside the engine."""
    for item in items[:5]:
        route(item)
    wholes: list[float] = []
    outside = []
    while sum(wholes) < SECONDS:
        for item in items:
            start = time.perf_counter()
            engine = route(item)
            wholes.append(time.perf_counter() - start)
            outside.append(wholes[-1] - engine)
    return 1000 * median(wholes), 1000 * median(outside)


def compare(
    run: Callable[..., Result],
    ours: Mapping[str, Mapping[str, Any]],
    peers_on: Callable[[Path], Mapping[str, Route]],
    files: list[Path],
    rounds: int,
) -> None:
    """`ours` has the keywords of each of our routes. `peers_on` gives the peers' for an engine's file."""
    plain, items = run(), [file.read_bytes() for file in files]
    peers = peers_on(bench.engine(plain, files[0].parent.with_name("shipped"), force=True).path)
    results: dict[str, list[Result]] = {name: [] for name in ours}
    theirs: dict[str, list[tuple[float, float]]] = {name: [] for name in peers}
    for _ in range(rounds):
        for name, keywords in ours.items():
            results[name].append(run(pipeline=True, **keywords))
        for name, route in peers.items():
            theirs[name].append(medians_ms(route, items))
    row(
        "Route", "Median, ms", "Each round", "Outside the engine", "Stages over the whole", "Scores", "Stages"
    )
    row(*["---"] * 7)
    row("The engine alone, with --data", f"{plain.timing.median_ms:.2f}", "", "", "", scores_of(plain), "")
    for name, own in results.items():
        wholes = [result.pipeline for result in own if result.pipeline]
        best = min(wholes, key=lambda whole: whole.median_ms)
        times = {stage.name: stage.median_ms for stage in best.stages}
        row(
            name,
            f"{best.median_ms:.2f}",
            ", ".join(f"{whole.median_ms:.2f}" for whole in wholes),
            f"{best.median_ms - times['engine']:.2f}",
            f"{sum(times.values()) / best.median_ms:.1%}",
            scores_of(own[0]),
            ", ".join(f"{stage} {ms:.2f}" for stage, ms in times.items()),
        )
    for name, pairs in theirs.items():
        (whole, outside), each = min(pairs), ", ".join(f"{ms:.2f}" for ms, _ in pairs)
        row(name, f"{whole:.2f}", each, f"{outside:.2f}", "", "", "")
    print()


def scores_of(result: Result) -> str:
    metrics = result.accuracy.metrics or {}
    return ", ".join(f"{name} {metric.value:.2f}" for name, metric in metrics.items())


def runner_of(workload: str | Path, folder: Path, **fixed: Any) -> Callable[..., Result]:
    def run(**keywords: Any) -> Result:
        (result,) = bench.run(workload, devices="cpu", out=folder / "results", **fixed, **keywords)
        if result.outcome != "pass":
            raise SystemExit(f"{result.command}: {result.outcome}: {result.reason}")
        return result

    return run


def classifier(files: list[Path], folder: Path, rounds: int) -> None:
    import timm
    import torch

    config = timm.data.resolve_data_config(pretrained_cfg=timm.get_pretrained_cfg(CLASSIFIER).to_dict())
    transform = timm.data.create_transform(**config)
    torch.set_num_threads(1)  # idle threads of PyTorch would take the cores from ONNX Runtime

    def peers_on(engine: Path) -> dict[str, Route]:
        session = onnxruntime.InferenceSession(engine, providers=["CPUExecutionProvider"])
        name = session.get_inputs()[0].name

        def route(item: bytes) -> float:
            pixels = transform(Image.open(io.BytesIO(item)).convert("RGB"))[None].numpy()
            start = time.perf_counter()
            (logits,) = session.run(None, {name: pixels})
            seconds = time.perf_counter() - start
            torch.from_numpy(logits).softmax(1).topk(5)
            return seconds

        return {"timm's transform with Pillow": route}

    ours: dict[str, dict[str, Any]] = {"--pipeline": {}, "--pipeline --fast-resize": {"fast_resize": True}}
    run = runner_of(f"timm:{CLASSIFIER}", folder, weights="trained", data=files[0].parent)
    compare(run, ours, peers_on, files, rounds)


def detector(files: list[Path], folder: Path, rounds: int) -> None:
    offline = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false"}
    os.environ.update(offline, YOLO_CONFIG_DIR=str(folder))
    import cv2
    import torch
    import ultralytics

    ultralytics.settings.update(sync=False)
    net = seeded_yolo(ultralytics.YOLO, files, folder)
    torch.set_num_threads(1)

    def predict(model: Any, score: float, item: bytes) -> Any:
        pixels = cv2.imdecode(np.frombuffer(item, np.uint8), cv2.IMREAD_COLOR)
        return model.predict(pixels, conf=score, device="cpu", verbose=False)[0]

    def route(model: Any, score: float, item: bytes) -> float:
        return float(predict(model, score, item).speed["inference"]) / 1000

    def peers_on(engine: Path) -> dict[str, Route]:
        model = ultralytics.YOLO(engine, task="detect")
        return {
            f"Ultralytics' predictor, conf={score}": partial(route, model, score) for score in (0.001, 0.25)
        }

    boxes = annotate(files, partial(predict, ultralytics.YOLO(net, task="detect"), 0.25))
    run = runner_of(net, folder, data=boxes, preprocess="yolo")
    compare(run, {"--pipeline, which keeps scores over 0.001": {}}, peers_on, files, rounds)


def seeded_yolo(load: Callable[[str], Any], files: list[Path], folder: Path) -> Path:
    """Exports a YOLO11n whose seeded weights find about as many boxes as trained ones.

    A new net finds none, which would leave nothing to suppress. So its BatchNorms take the statistics of some
    pictures, and its scores are spread until 1 in 300 passes 0.001, and 1 in 30,000 passes 0.25. An
    InstanceNorm before the scores makes that hold in every picture.
    """
    import torch

    torch.manual_seed(0)
    model = load("yolo11n.yaml")
    pixels = np.stack([np.asarray(Image.open(file).resize((640, 640))) for file in files[:4]])
    for module in model.model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
    branches = model.model.model[-1].cv3
    lasts = [branch[-1] for branch in branches]
    for branch in branches:
        branch.insert(-1, torch.nn.InstanceNorm2d(branch[-1].in_channels))
    logits = {}
    hooks = [
        last.register_forward_hook(lambda own, _, output: logits.update({own: output})) for last in lasts
    ]
    with torch.no_grad():
        model.model.train()(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255)
        for last, hook in zip(lasts, hooks, strict=True):
            hook.remove()
            low, high = np.quantile(logits[last].numpy(), [1 - 1 / 300, 1 - 1 / 30_000])
            gain = float(np.log(333) / (high - low))
            last.weight *= gain
            last.bias.copy_((last.bias - float(low)) * gain - float(np.log(999)))
    model.model.eval()
    model.save(folder / "yolo.pt")
    return Path(load(str(folder / "yolo.pt")).export(format="onnx", simplify=False, device="cpu"))


def annotate(files: list[Path], predict: Callable[[bytes], Any]) -> Path:
    """Writes the peer's own boxes as the truth, so that the scores say how near ours are to them."""
    annotations = []
    for number, file in enumerate(files):
        found = predict(file.read_bytes()).boxes
        for (left, top, right, bottom), kind in zip(found.xyxy.tolist(), found.cls.tolist(), strict=True):
            box = [left, top, right - left, bottom - top]
            if min(box[2:]) > 0:
                annotations.append({"image_id": number, "category_id": int(kind), "bbox": box})
    content = {
        "images": [{"id": number, "file_name": file.name} for number, file in enumerate(files)],
        "annotations": annotations,
        "categories": [{"id": number} for number in range(80)],
    }
    path = files[0].with_name("boxes.json")
    path.write_text(json.dumps(content))
    return path


PARTS = {"classifier": (classifier, 100), "detector": (detector, 24)}  # each with its usual number of items


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--items", type=int)
    parser.add_argument("--rounds", type=int, default=2)
    given = parser.parse_intermixed_args()
    for part, count in map(PARTS.__getitem__, given.parts):
        with tempfile.TemporaryDirectory() as name:
            part(
                sample_of(given.data, given.items or count, Path(name, "pictures")), Path(name), given.rounds
            )


if __name__ == "__main__":
    main()
