"""What `bench doctor` finds."""

from dataclasses import dataclass

from bench.devices.config import find_device
from bench.devices.connection import Connection
from bench.errors import BenchError

_CAFFE_ADVICE = (
    "Without Caffe, your own nets are checked against ONNX Runtime; the built-in ones carry Caffe's answers.",
    "`bench install-caffe` needs micromamba, x86-64 Linux and 2 GB.",
    "To use a pycaffe that you have: bench devices add caffe --python PATH",
)


@dataclass(frozen=True)
class Finding:
    works: bool
    lines: tuple[str, ...]


def check_device(name: str) -> Finding:
    device = find_device(name)
    try:
        with Connection(device) as connection:
            found = connection.description
    except BenchError as error:
        return Finding(False, (str(error), *(_CAFFE_ADVICE if device.backend == "caffe" else ())))
    runtime = (
        f"{found.backend} {found.version} on Python {found.machine['python']}: {', '.join(found.precisions)}"
    )
    return Finding(True, (found.hardware, runtime, *found.notes))
