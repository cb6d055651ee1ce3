"""A pipeline of two networks: one finds the liveliest tiles of a picture, and one classifies their crops.

bench run examples/pipeline/app.py:build --device cpu
"""

from typing import Any

import numpy as np

import bench

CROPS, SIDE = 2, 96


def crop(activity: Any, picture: Any) -> Any:
    """Takes the first network's output, and then the pipeline's input."""
    heat = activity[0].sum(axis=0)
    rows, columns = np.unravel_index(np.argsort(-heat, axis=None)[:CROPS], heat.shape)
    step = (picture.shape[-1] - SIDE) // (heat.shape[-1] - 1)
    return [picture[0, :, y : y + SIDE, x : x + SIDE] for y, x in zip(rows * step, columns * step)]  # noqa: B905


def best_classes(scores: Any) -> Any:
    return scores.reshape(len(scores), -1).argmax(axis=1)


def build() -> bench.Pipeline:
    # These built-in networks need no download. A stage may also be a path, such as "detector.onnx".
    finder = bench.load_workload("squeezenet1.1", outputs="pool3", name="finder")
    classifier = bench.load_workload("squeezenet1.1", input_shapes=f"{CROPS}x3x{SIDE}x{SIDE}")
    return bench.Pipeline(finder=finder, crop=crop, classifier=classifier, best=best_classes)
