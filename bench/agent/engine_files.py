"""Examines an engine that was built elsewhere: its header, whether it is an engine at all, and its inputs."""

import json
import re
from typing import Mapping, Optional, Sequence, Tuple

from .errors import Failure
from .wire import Fields

MAX_HEADER_BYTES = 2**22
LENGTH_BYTES = 4
_CACHE_HEADER = re.compile(rb"(?:<\?xml[^>\n]{0,100}>)?<compiled_blob ([^>\n]{0,10000})>\n")
# How a file starts, and what it then is.
_OTHER_FILES = {
    rb"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` for the engine itself",
    rb"PK\x03\x04": "a zip archive, as PyTorch and torch2trt save. Unpack it, or write out the engine alone",
    rb"(?i)\s*<(!doctype )?html": "a web page. Download the engine again",
    rb"(<\?xml[^>]*>)?\s*<net ": "the XML of an OpenVINO model. Give the ONNX file that it came from",
    rb"\x08[\x03-\x20][\x12\x1a\x22\x28\x32\x3a]": (
        "an ONNX graph. Name it .onnx, and bench builds the engine itself"
    ),
}


def ultralytics_header(start: bytes) -> Tuple[Fields, int]:
    """Returns the notes that Ultralytics writes before a TensorRT engine, and the engine's offset.

    They are JSON, after their length in four bytes. A plain engine has no notes, and the offset 0.
    """
    length = int.from_bytes(start[:LENGTH_BYTES], "little")
    if not (0 < length <= MAX_HEADER_BYTES and start.startswith(b"{", LENGTH_BYTES)):
        return {}, 0
    offset = LENGTH_BYTES + length
    try:
        return json.loads(start[LENGTH_BYTES:offset].decode()), offset
    except (ValueError, RecursionError):
        raise Failure(
            "the file starts as Ultralytics' engines do, but its JSON header is damaged or cut short. "
            "Export or copy it again."
        ) from None


def openvino_cache_header(start: bytes) -> Tuple[Optional[str], int]:
    """Returns the build of OpenVINO that wrote this file to its cache, and the engine's offset.

    The cache puts a line of XML first, and may pad it. An exported engine has no such line.
    """
    header = _CACHE_HEADER.match(start)
    if not header:
        return None, 0
    attributes = dict(re.findall(r'(\w+)="([^"]*)"', header.group(1).decode(errors="replace")))
    spelt = attributes.get("header_size_alignment", "")
    alignment = int(spelt) if re.fullmatch("[0-9]{1,9}", spelt) else 0
    padding = -header.end() % alignment if alignment else 0
    return attributes.get("ie_version"), header.end() + padding


def other_kind_of_file(start: bytes) -> Optional[str]:
    """Returns what a file is and what to do about it, if it is plainly something other than an engine."""
    for pattern, kind in _OTHER_FILES.items():
        if re.match(pattern, start[:1000]):
            return f"The file is {kind}."
    return None


def spell_shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def spell_shapes(shapes: Mapping[str, Sequence[int]]) -> str:
    return ", ".join(f"{name} {spell_shape(shape)}" for name, shape in shapes.items())


def require_shapes(takes: Mapping[str, Sequence[int]], wanted: Mapping[str, Sequence[int]]) -> None:
    """Raises Failure unless an engine from elsewhere takes these inputs. A negative size fits any size."""

    def fits(name: str) -> bool:
        own, given = takes[name], wanted[name]
        return len(own) == len(given) and all(a < 0 or a == b for a, b in zip(own, given))

    if not (set(takes) <= set(wanted) and all(map(fits, takes))):
        raise Failure(
            f"the engine takes {spell_shapes(takes)}, but the reference gives it {spell_shapes(wanted)}. Set "
            "--batch or --input-shape to match, and give --reference the file that it was built from."
        )
