"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from bench.errors import BenchError

WORKLOAD_HELP = "A name from `bench list`, a package folder, a .prototxt or an .onnx file."

WorkloadArgument = Annotated[str, typer.Argument(metavar="WORKLOAD", help=WORKLOAD_HELP)]
Weights = Annotated[
    Path | None,
    typer.Option(
        "--weights",
        metavar="FILE",
        help="A .caffemodel or .safetensors file, or `trained` for what `bench fetch` got.",
    ),
]
InputShapes = Annotated[
    list[str] | None,
    typer.Option("--input-shape", metavar="[NAME=]NxCxHxW", help="The size of an input. May be repeated."),
]
InputSpecs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        metavar="NAME=SPEC",
        help="An input's values: a number, LOW..HIGH or an .npy file. May be repeated.",
    ),
]
InputsFile = Annotated[
    Path | None, typer.Option("--inputs", metavar="FILE.npz", help="The values of several inputs, by name.")
]
Outputs = Annotated[
    list[str] | None,
    typer.Option("--output", metavar="BLOB", help="Stop the net at this blob. May be repeated."),
]
Stages = Annotated[
    list[str] | None,
    typer.Option("--stage", metavar="NAME", help="A Caffe stage to include. May be repeated."),
]
Name = Annotated[
    str | None,
    typer.Option("--name", metavar="NAME", help="What results call the net, in place of its file's."),
]
Batch = Annotated[
    int | None, typer.Option("--batch", metavar="N", help="In place of the size that the file declares.")
]
Devices = Annotated[
    list[str] | None,
    typer.Option("--device", metavar="NAME", help="From `bench devices`. May be repeated. Default: local."),
]
Tags = Annotated[
    list[str] | None,
    typer.Option("--tags", metavar="A,B,~C", help="The packages that have these tags, and not those with ~."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON alone on stdout.")]
Effort = Annotated[
    str, typer.Option("--effort", metavar="quick|default|max", help="How long TensorRT searches for kernels.")
]
Fp32 = Annotated[bool, typer.Option("--fp32", help="True fp32, with TF32 off. The default.")]
Fp16 = Annotated[bool, typer.Option("--fp16", help="Half precision.")]
Tf32 = Annotated[bool, typer.Option("--tf32", help="fp32 with 10-bit products, from Ampere on.")]
Bf16 = Annotated[bool, typer.Option("--bf16", help="bfloat16, from TensorRT 10 and Ampere on.")]
Calibration = Annotated[
    Path | None,
    typer.Option(
        "--calibration",
        metavar="DIR",
        help="Items to calibrate 8 bits on, or a .scales file. They need no labels.",
    ),
]
Calibrator = Annotated[
    str | None,
    typer.Option("--calibrator", metavar="max|percentile|entropy", help="Where values are clipped."),
]
Out = Annotated[Path, typer.Option("--out", metavar="DIR", help="Where result files go.")]
KeepFp32 = Annotated[
    list[str] | None,
    typer.Option(
        "--keep-fp32", metavar="LAYER", help="Keep this layer in fp32. May be repeated, and hold *."
    ),
]
Data = Annotated[
    Path | None,
    typer.Option(
        "--data", metavar="DIR", help="Labelled data: a folder, a list such as val.txt, or an .npz."
    ),
]
Mean = Annotated[
    str | None,
    typer.Option(
        "--mean",
        metavar="B,G,R|FILE",
        help="Subtracted first, from pixels of 0 to 255, in the net's order. Or a .binaryproto or .npy.",
    ),
]
Std = Annotated[
    str | None,
    typer.Option(
        "--std", metavar="B,G,R", help="Divides each channel last, so it is in the units after --scale."
    ),
]
Scale = Annotated[
    str | None,
    typer.Option("--scale", metavar="X", help="Multiplies after the mean. 1/255 turns 0 to 255 into 0 to 1."),
]
Channels = Annotated[str | None, typer.Option("--channels", metavar="BGR|RGB", help="The net's order.")]
Resize = Annotated[str | None, typer.Option("--resize", metavar="squash|short-side", help="Before the crop.")]
Size = Annotated[str | None, typer.Option("--size", metavar="N|HxW", help="What pictures are resized to.")]
Interpolation = Annotated[
    str | None,
    typer.Option(
        "--interpolation",
        metavar="HOW",
        help="Pillow's bilinear, bicubic, nearest or lanczos, or opencv as in Caffe.",
    ),
]


def given(**values: str | None) -> dict[str, str]:
    return {name: value for name, value in values.items() if value is not None}


def inputs(specs: list[str] | None, file: Path | None) -> list[str | Path]:
    return [*([file] if file else []), *(specs or ())]


def precisions(**chosen: bool) -> list[str]:
    return [name for name, is_chosen in chosen.items() if is_chosen]


def quantity(flag: str, text: str | None, unit: str) -> float | None:
    """With or without its unit."""
    try:
        return None if text is None else float(text.strip().lower().removesuffix(unit))
    except ValueError:
        raise BenchError(f'{flag} is "{text}". Give a number, as in {flag} 1.5 or 1.5{unit}.') from None
