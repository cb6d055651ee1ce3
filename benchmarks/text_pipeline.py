"""python -m benchmarks.text_pipeline [--threads N] [DEVICE...]: --pipeline beside transformers' pipeline.

Both classify the same reviews one at a time, each at its own length. On `torch` the peer is the library's
pipeline as it comes. On `cpu` it is that pipeline around a session of ONNX Runtime, on the graph that bench
hands over. The reviews are made here from templates that a model wrote, so their labels are model-labelled.
"""

import argparse
import contextlib
import itertools
import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import onnxruntime
import torch
import transformers

import bench
from bench.agent.hardware import usable_cores
from bench.results.schema import Result

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
FIXED, RANGE = "sequence=64", "sequence=4..64..64"
_SUBJECTS = ("The film", "Her second novel", "This small restaurant by the harbour", "The sequel")
# Some are hard to judge, so that the score is not simply 100.
_VERDICTS = (
    ("is a delight", 1),
    ("is not half as bad as people say", 1),
    ("kept me up all night", 1),
    ("is dull", 0),
    ("has all the charm of a tax return", 0),
    ("could have been wonderful", 0),
)
_ENDINGS = (
    ".",
    ", to be honest.",
    ", and I said so to the friends who had come all that way to meet me there.",
)
REVIEWS = [
    (f"{subject} {verdict}{ending}", label)
    for subject, (verdict, label), ending in itertools.product(_SUBJECTS, _VERDICTS, _ENDINGS)
]
Classify = Callable[[str], Any]


def ours(device: str, threads: int, pipeline: bool) -> list[Result]:
    """With `pipeline`, the result for each end of the range has timed the same pipeline anew."""
    results = bench.run(
        f"hf:{MODEL}",
        weights="trained",
        data="reviews.jsonl",
        dims=RANGE if pipeline else FIXED,
        devices=device,
        threads=threads,
        pipeline=pipeline,
        out="results",
    )
    for result in results:
        assert result.outcome == "pass", result.reason
    return results


def theirs(device: str, threads: int, result: Result) -> Classify:
    classify = transformers.pipeline("text-classification", MODEL, device="cpu")
    if device == "cpu":
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(bench.engine(result, "shipped", force=True).path, options)
        names = [one.name for one in session.get_inputs()]

        def forward(**inputs: Any) -> dict[str, torch.Tensor]:
            (logits,) = session.run(["logits"], {name: inputs[name].numpy() for name in names})
            return {"logits": torch.from_numpy(logits)}

        classify.model.forward = forward
    found: Classify = classify
    return found


def timed(classify: Classify) -> tuple[float, float]:
    """Returns the median milliseconds for a review, and the accuracy. The first pass is a warm-up."""
    right = [(classify(text)[0]["label"] == "POSITIVE") == label for text, label in REVIEWS]
    samples = []
    for text, _ in REVIEWS:
        start = time.perf_counter()
        classify(text)
        samples.append(1000 * (time.perf_counter() - start))
    return median(samples), 100 * sum(right) / len(right)


def compare(device: str, threads: int) -> str:
    (plain,), results = ours(device, threads, pipeline=False), ours(device, threads, pipeline=True)
    classify = theirs(device, threads, results[0])
    # Each side is timed as often as the other, and its quickest round counts.
    their_ms, accuracy = min(timed(classify) for _ in results)
    whole = min((one.pipeline for one in results if one.pipeline), key=lambda run: run.median_ms)
    cells = (
        f"`{device}`",
        f"{whole.median_ms:.2f}",
        f"{their_ms:.2f}",
        f"{their_ms / whole.median_ms:.2f}×",
        ", ".join(f"{stage.name} {stage.median_ms:.3f}" for stage in whole.stages),
        f"{sum(stage.median_ms for stage in whole.stages) / whole.median_ms:.1%}",
        *(f"{result.metrics['accuracy'].value:.2f}" for result in (results[0], plain)),
        f"{accuracy:.2f}",
    )
    return "| " + " | ".join(cells) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("devices", nargs="*", default=["torch", "cpu"])
    parser.add_argument("--threads", type=int, default=usable_cores())
    asked = parser.parse_args()
    os.environ["BENCH_CPU_PROCESSES"] = "1"  # more would only time the engine alone again
    torch.set_num_threads(asked.threads)
    print(f"{len(REVIEWS)} reviews, {asked.threads} threads\n")
    print(
        "| Device | `--pipeline` ms | transformers ms | Speed-up | Stages ms | Stages / whole "
        "| Accuracy | Plain `--data` | transformers |\n|---|---:|---:|---:|---|---:|---:|---:|---:|"
    )
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        rows = (json.dumps({"text": text, "label": label}) + "\n" for text, label in REVIEWS)
        Path("reviews.jsonl").write_text("".join(rows))
        for device in asked.devices:
            print(compare(device, asked.threads), flush=True)


if __name__ == "__main__":
    main()
