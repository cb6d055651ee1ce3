"""Rewords the errors that ONNX Runtime gives for a valid graph that it does not support."""

import re
from typing import Optional

_LIMITS = {
    r"Opset (\d+) is under development.*?till opset (\d+)": (
        "the file is of opset {0}, and this ONNX Runtime reads up to {1}. "
        "Export it at opset {1} or lower, or upgrade onnxruntime."
    ),
    r"Unsupported model IR version: (\d+), max supported IR version: (\d+)": (
        "the file's opset needs IR version {0}, and this ONNX Runtime reads up to {1}. "
        "Export it at an older opset, such as 17, or upgrade onnxruntime."
    ),
    r"(?:Could not find an implementation|Failed to find kernel) for (\w+)\((\d+)\)": (
        "ONNX Runtime has no CPU kernel for {0} of opset {1} with these types. "
        "Export the net with fp32 tensors or at another opset, or stop before that node with --output."
    ),
    r"(\S+)\(-?\d+\) is not a registered function/op": (
        "ONNX Runtime has no CPU kernel for {0}. Export the net without it, or stop before it with --output."
    ),
}


def limit_behind(message: str) -> Optional[str]:
    for pattern, words in _LIMITS.items():
        found = re.search(pattern, message, re.DOTALL)
        if found:
            return words.format(*found.groups())
    return None
