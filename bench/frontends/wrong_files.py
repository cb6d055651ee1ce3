"""Recognises files given by mistake, such as failed downloads or swapped arguments."""

import re
from pathlib import Path
from typing import Literal

from bench.core.errors import BenchError

_FAILED_DOWNLOADS = {
    rb"\Z": "is empty. Download or save it again",
    rb"version \S+git-lfs": "is a Git LFS pointer, not the file itself. Run `git lfs pull`, or download it",
    rb"(?i)\s*<(!doctype|html|head|\?xml)": "is an HTML page. Download the file by its direct link",
    rb"PK\x03\x04|\x1f\x8b": "is a zip or gzip archive. Unpack it first",
    rb"\x89HDF": "is in HDF5 format. Load it in pycaffe and write a .caffemodel with net.save()",
}
_SWAPPED = "Are the arguments swapped? The .prototxt comes first, then --weights with the .caffemodel"
_PICKLE = (
    "is a PyTorch checkpoint, which holds weights and no network. Give it to --weights, with the network as "
    "timm:NAME, torchvision:NAME, hf:REPO or model.py:FUNCTION"
)
_BINARY = rb"(?s)(?!\xff\xfe|\xfe\xff).*[\x00-\x08\x0e-\x19]"
_DEFINITION = rb"(?s)(?!.*[\x00-\x08\x0e-\x19]).*\blayers?\s*:?\s*\{"
_WRONG_KIND = {
    "definition": {_BINARY: f"is binary, but a definition is text. {_SWAPPED}"},
    "weights": {_DEFINITION: f"is a text definition, not weights. {_SWAPPED}"},
}
Kind = Literal["definition", "weights", "model", "checkpoint"]


def refuse_wrong_file(path: Path, wanted: Kind) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(4096).removeprefix(b"\xef\xbb\xbf")
    except OSError:
        return  # the caller reads the file next, and reports what is wrong with the path
    if wanted == "checkpoint" and start.startswith(b"PK") and re.search(rb"/data(\.pkl|/\d)", start):
        return
    if start.startswith(b"PK") and b"/data.pkl" in start:
        raise BenchError(f"{path}: this file {_PICKLE}.")
    for pattern, problem in (_FAILED_DOWNLOADS | _WRONG_KIND.get(wanted, {})).items():
        if re.match(pattern, start):
            raise BenchError(f"{path}: this file {problem}.")
