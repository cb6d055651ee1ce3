"""Engine files as other tools write them, and a network that TensorRT runs with a standard plugin."""

import json

import numpy as np

from tests.support import onnx_nets


def with_ultralytics_header(plan, **notes):
    usual = {"author": "Ultralytics", "task": "classify", "batch": 1, "names": {0: "café", 1: "dog"}}
    header = json.dumps(usual | notes).encode()
    return len(header).to_bytes(4, "little", signed=True) + header + plan


def roi_align():
    text = """(float[1,4,8,8] x) => (float[2,4,2,2] y) {
        y = RoiAlign<output_height=2, output_width=2, sampling_ratio=2>(x, boxes, pictures)
    }"""
    boxes = np.float32([[1, 1, 5, 6], [2, 0.5, 7, 4]])
    return onnx_nets.from_text(text, boxes=boxes, pictures=np.zeros(2, np.int64))
