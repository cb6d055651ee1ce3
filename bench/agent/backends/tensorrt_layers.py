"""Reads the names and precisions of an engine's layers from TensorRT's engine inspector."""

import json
import re
from typing import Any, List, Optional

from ..wire import Fields
from .base import MAX_NAME
from .tensorrt_builder import has_inspector

# Patterns for the inspector's type descriptions, such as "Four wide channel vectorized row major Int8
# format".
_TYPES = (
    ("int8", r"int8"),
    ("fp8", r"fp8|e4m3"),
    ("bf16", r"bf16|bfloat"),
    ("fp16", r"fp16|half"),
    ("fp32", r"fp32|float"),
)
# What TensorRT puts between the names of fused layers. Before 8.6, nothing else tells a layer's nodes.
_SEPARATORS = re.compile(r" \+ | \|\| |PWN\(|\)|, |\{ForeignNode\[|\.\.\.|\]\}")


def name_parts(name: str) -> List[str]:
    """Returns the parts of a layer's name, among which are the names of the nodes that it was made from."""
    if name.startswith("Reformatting CopyNode"):  # the rest of this name refers to another layer
        return []
    return [re.sub("^node_of_", "", part) for part in _SEPARATORS.split(name) if part]


def inspect_layers(trt: Any, engine: Any) -> Optional[List[Fields]]:
    if not has_inspector(trt):
        return None
    text = engine.create_engine_inspector().get_engine_information(trt.LayerInformationFormat.JSON)
    try:
        # The inspector separates the names in Metadata with control characters, which it does not escape.
        layers = json.loads(text, strict=False)["Layers"]
    except ValueError:  # the inspector does not escape quotation marks in names either
        return None
    # An engine that was built without detailed profiling information has only the layers' names.
    return [describe_layer(layer if isinstance(layer, dict) else {"Name": layer}) for layer in layers]


def describe_layer(layer: Fields) -> Fields:
    nodes = re.findall(r"\[ONNX Layer: (.*?)\](?=[\x1e\x1f]|\[ONNX|$)", layer.get("Metadata", ""))
    return {
        "name": layer["Name"][:MAX_NAME],
        "nodes": [node[:MAX_NAME] for node in nodes],
        "name_parts": name_parts(layer["Name"][:MAX_NAME]),
        "precision": _precision(layer),
    }


def _precision(layer: Fields) -> Optional[str]:
    """Returns the precision of the layer's first input, which is the type that its kernel multiplies in.

    TF32 can be recognised only from the kernel's name.
    """
    tensor = (layer.get("Inputs") or layer.get("Outputs") or [{}])[0]
    description = tensor.get("Datatype") or tensor.get("DataType") or tensor.get("Format/Datatype", "")
    for precision, pattern in _TYPES:
        if re.search(pattern, description, re.IGNORECASE):
            is_tf32 = precision == "fp32" and "tf32" in layer.get("TacticName", "").lower()
            return "tf32" if is_tf32 else precision
    return None
