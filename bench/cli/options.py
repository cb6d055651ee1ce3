"""Arguments and groups of flags that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from bench.cli.groups import Keywords

WORKLOAD_HELP = (
    "A name from `bench list`, a package folder, a .prototxt, .onnx or .pt2 file, timm:NAME, "
    "torchvision:NAME, hf:REPO, a saved model's folder or FILE.py:FUNCTION."
)


def flag(name: str, metavar: str | None, help: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help)


WorkloadArgument = Annotated[str, typer.Argument(metavar="WORKLOAD", help=WORKLOAD_HELP)]
Weights = Annotated[
    Path | None,
    flag(
        "--weights",
        "FILE",
        "A .caffemodel, .safetensors or PyTorch checkpoint, `trained` for the published ones, or `seeded`.",
    ),
]
Name = Annotated[
    str | None, flag("--name", "NAME", "The net's name in results. The default comes from its file.")
]
Batch = Annotated[
    int | None, flag("--batch", "N", "The batch size. The default is the one that the file declares.")
]
Devices = Annotated[
    list[str] | None,
    flag("--device", "NAME", "A device from `bench devices`. It may be repeated. The default is local."),
]
Tags = Annotated[
    list[str] | None,
    flag("--tags", "A,B,~C", "Take the packages that have these tags, except those with a tag after ~."),
]
Json = Annotated[bool, flag("--json", None, "Print only JSON on stdout.")]
Force = Annotated[bool, flag("--force", None, "Hand it over in spite of the objections to it.")]
Evidence = Annotated[
    list[Path] | None,
    flag(
        "--results", "DIR", "Other results that may show a fault. It may be repeated. The default is results."
    ),
]
Results = Annotated[
    list[Path] | None,
    typer.Argument(
        metavar="[RESULTS]...", help="Result files and folders. The default is the folder `results`."
    ),
]
OnlyDevices = Annotated[
    list[str] | None, flag("--device", "NAME", "Take only this device's results. It may be repeated.")
]
OnlyWorkloads = Annotated[
    list[str] | None, flag("--workload", "NAME", "Take only this workload's results. It may be repeated.")
]
RankedTask = Annotated[
    str | None,
    flag("--task", "TASK", "The task to rank. The default is the one with the most passing cells."),
]
RankedData = Annotated[
    str | None,
    flag("--data", "NAME", "The data set whose scores count, or `published`. The default covers most cells."),
]
Threshold = Annotated[
    str | None, flag("--threshold", "PERCENT", "Ignore changes below this. The default is 2.")
]
Measured = Annotated[str, flag("--on", "latency|throughput|energy|memory", "The figure to compare.")]


def net_flags(
    weights: Weights = None,
    input_shapes: Annotated[
        list[str] | None,
        flag("--input-shape", "[NAME=]NxCxHxW", "The shape of an input. It may be repeated."),
    ] = None,
    input_specs: Annotated[
        list[str] | None,
        flag(
            "--input",
            "NAME=SPEC",
            "An input's values: a number, LOW..HIGH or an .npy file. It may be repeated.",
        ),
    ] = None,
    inputs_file: Annotated[
        Path | None, flag("--inputs", "FILE.npz", "The values of several inputs, by name.")
    ] = None,
    outputs: Annotated[
        list[str] | None, flag("--output", "BLOB", "Stop the net at this tensor. It may be repeated.")
    ] = None,
    stages: Annotated[
        list[str] | None, flag("--stage", "NAME", "A Caffe stage to include. It may be repeated.")
    ] = None,
    dims: Annotated[
        list[str] | None,
        flag("--dim", "NAME=A,B", "A named size, such as sequence or resolution. `run` measures each value."),
    ] = None,
) -> Keywords:
    return {
        "dims": dims or (),
        "weights": weights,
        "input_shapes": input_shapes or (),
        "inputs": [*([inputs_file] if inputs_file else []), *(input_specs or ())],
        "outputs": outputs or (),
        "stages": stages or (),
    }


def reference_flag(
    reference: Annotated[
        str | None,
        flag(
            "--reference",
            "NET|FILE.npz",
            "The module behind an ONNX file, its outputs for --inputs, or the net behind an engine file.",
        ),
    ] = None,
) -> Keywords:
    return {"reference": reference}


def preprocessing_flags(
    preprocess: Annotated[
        str | None,
        flag(
            "--preprocess",
            "PRESET|FILE",
            "A preset such as imagenet or yolo, or a configuration or tokenizer of timm or Hugging Face.",
        ),
    ] = None,
    resize: Annotated[
        str | None,
        flag(
            "--resize", "HOW", "How images are resized: squash, short-side, cover, contain, fit or letterbox."
        ),
    ] = None,
    size: Annotated[str | None, flag("--size", "N|HxW", "The size that images are resized to.")] = None,
    interpolation: Annotated[
        str | None,
        flag(
            "--interpolation", "HOW", "Pillow's bilinear, bicubic, nearest or lanczos, or opencv as in Caffe."
        ),
    ] = None,
    channels: Annotated[
        str | None, flag("--channels", "BGR|RGB", "The order of channels that the net expects.")
    ] = None,
    mean: Annotated[
        str | None,
        flag(
            "--mean",
            "B,G,R|FILE",
            "Subtracted first, from pixels of 0 to 255, in the net's channel order. "
            "A .binaryproto or .npy file works too.",
        ),
    ] = None,
    scale: Annotated[
        str | None,
        flag("--scale", "X", "Multiplies the pixels after the mean. 1/255 turns 0 to 255 into 0 to 1."),
    ] = None,
    std: Annotated[
        str | None, flag("--std", "B,G,R", "Divides each channel last, so it is in the units after --scale.")
    ] = None,
) -> Keywords:
    changes = given(
        mean=mean,
        std=std,
        scale=scale,
        channels=channels,
        resize=resize,
        size=size,
        interpolation=interpolation,
    )
    return {"preprocessing": changes, "preprocess": preprocess}


def float_flags(
    fp32: Annotated[bool, flag("--fp32", None, "Use true fp32, with TF32 off. This is the default.")] = False,
    tf32: Annotated[
        bool, flag("--tf32", None, "Use fp32 with 10-bit products. It needs Ampere or later.")
    ] = False,
    fp16: Annotated[bool, flag("--fp16", None, "Use half precision.")] = False,
    bf16: Annotated[
        bool, flag("--bf16", None, "Use bfloat16. It needs TensorRT 10, and Ampere or later.")
    ] = False,
) -> Keywords:
    return {"floats": precisions(fp32=fp32, tf32=tf32, fp16=fp16, bf16=bf16)}


def eight_bit_flags(
    int8: Annotated[
        bool, flag("--int8", None, "Use 8-bit integers, with fp16 for the other layers.")
    ] = False,
    fp8: Annotated[
        bool, flag("--fp8", None, "Use 8-bit floats. They need TensorRT 10, and Ada or later.")
    ] = False,
) -> Keywords:
    return {"eight_bits": precisions(int8=int8, fp8=fp8)}


def given(**values: str | None) -> dict[str, str]:
    return {name: value for name, value in values.items() if value is not None}


def precisions(**chosen: bool) -> list[str]:
    return [name for name, is_chosen in chosen.items() if is_chosen]


def for_loading(keywords: Keywords) -> Keywords:
    """Removes the keywords that `load_workload` accepts from `keywords`, and returns them."""
    names = (
        "weights",
        "input_shapes",
        "inputs",
        "outputs",
        "stages",
        "preprocessing",
        "dims",
        "preprocess",
        "reference",
    )
    return {name: keywords.pop(name) for name in names if name in keywords}
