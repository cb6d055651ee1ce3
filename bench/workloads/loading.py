"""Finds a workload by name or path, and hands it to its frontend."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from bench.errors import BenchError, did_you_mean
from bench.files import StrPath
from bench.frontends.base import Frontend, ImportOptions, InputShapes, parse_input_shapes
from bench.frontends.caffe.frontend import CaffeFrontend
from bench.frontends.onnx.frontend import OnnxFrontend
from bench.workloads.catalog import packages
from bench.workloads.manifest import MANIFEST, Manifest, read_manifest
from bench.workloads.workload import Workload

_USE_TF2ONNX = (
    "Convert the TensorFlow model with tf2onnx (python -m tf2onnx.convert), and give the .onnx file"
)
_USE_TORCH_EXPORT = "is a PyTorch file. Export it with torch.onnx.export, and give the .onnx file"
_OTHER_FORMATS = {
    ".uff": f"is UFF, which TensorRT has dropped. {_USE_TF2ONNX}",
    **dict.fromkeys((".pb", ".tflite", ".keras", ".h5"), f"is a TensorFlow file. {_USE_TF2ONNX}"),
    **dict.fromkeys((".pth", ".safetensors"), _USE_TORCH_EXPORT),
    **dict.fromkeys(
        (".engine", ".plan"), "is a built engine, which nothing can check. Give the net it came from"
    ),
    ".caffemodel": "holds weights. Are the arguments swapped? Give the .prototxt, then --weights with this",
}
_GENERIC_STEMS = ("deploy", "model", "net", "train_val", "test")


def load_workload(
    name_or_path: StrPath,
    weights: StrPath | None = None,
    *,
    input_shapes: InputShapes = (),
    outputs: Iterable[str] = (),
    stages: Iterable[str] = (),
) -> Workload:
    """A built-in's name, a package folder, a .prototxt or an .onnx file. Without weights, they are seeded."""
    given = os.fspath(name_or_path)
    options = ImportOptions(parse_input_shapes(input_shapes), _tuple(outputs), _tuple(stages))
    path = _locate(given)
    folder = path if path.is_dir() else None
    manifest = read_manifest(folder) if folder else Manifest()
    weights_path = Path(weights) if weights is not None else None
    arguments = (given, *_flags(weights_path, options))
    if folder and manifest.weights.file and not weights_path:
        weights_path = folder / manifest.weights.file
    definition = folder / manifest.definition if folder else path
    frontend = _frontend(definition, weights_path, options)
    name = manifest.name or _name_of(path)
    return Workload(name, frontend, manifest, definition, folder, weights_path, options, arguments)


def _tuple(names: Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _locate(given: str) -> Path:
    known, path = packages(), Path(given)
    if given.lower() in known:
        return known[given.lower()]
    if os.path.isdir(given):
        if (path / "saved_model.pb").is_file():
            raise BenchError(f"{path}: this is a TensorFlow SavedModel. {_USE_TF2ONNX}.")
        if not (path / MANIFEST).is_file():
            raise BenchError(
                f"{path}: this folder has no {MANIFEST}. Give the .prototxt or .onnx file in it."
            )
        return path
    if os.path.exists(given) or path.suffix.lower() in _OTHER_FORMATS:
        return path.parent if path.name == MANIFEST else path
    if os.sep in given or path.suffix.lower() in (".prototxt", ".onnx"):
        raise BenchError(f"{path}: no such file or folder. Check the path.")
    raise BenchError(
        f'There is no workload "{given}".{did_you_mean(given.lower(), known)} '
        "`bench list` shows the names; a .prototxt, an .onnx file or a package folder works too."
    )


def _frontend(definition: Path, weights: Path | None, options: ImportOptions) -> Frontend:
    suffix = definition.suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise BenchError(f"{definition}: this {_OTHER_FORMATS[suffix]}.")
    if suffix != ".onnx":
        return CaffeFrontend(definition, weights, options)
    if weights:
        raise BenchError(f"{definition}: an ONNX file holds its own weights. Leave --weights out.")
    return OnnxFrontend(definition, options)


def _name_of(path: Path) -> str:
    """A file called deploy.prototxt goes by its folder. No user's net goes by a built-in's name."""
    path = path.absolute()
    is_generic = path.stem.lower() in _GENERIC_STEMS and path.parent.name
    name = path.name if path.is_dir() else path.parent.name if is_generic else path.stem
    return f"{path.parent.name}/{path.name}" if name.lower() in packages() else name


def _flags(weights: Path | None, options: ImportOptions) -> Iterator[str]:
    if weights:
        yield from ("--weights", str(weights))
    for name, shape in options.input_shapes.items():
        yield from ("--input-shape", f"{name}={'x'.join(map(str, shape))}".removeprefix("="))
    for blob in options.outputs:
        yield from ("--output", blob)
    for stage in options.stages:
        yield from ("--stage", stage)
