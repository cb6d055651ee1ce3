"""Gives commands the flags of declared options, and holds the other flags that several commands share."""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import TypeAdapter

from bench.core.errors import BenchError
from bench.core.keywords import Keywords, Option, with_unit
from bench.core.options import PRECISIONS, LoadOptions
from bench.core.sizes import ONLY_RUN_TAKES_RANGES, is_a_range

Command = Callable[..., None]
WORKLOAD_HELP = (
    "A name from `bench list`, a package folder, a .prototxt, .onnx or .pt2 file, timm:NAME, "
    "torchvision:NAME, hf:REPO, a saved model's folder or FILE.py:FUNCTION."
)


def flag(name: str, metavar: str | None, help: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help)


def _one_batch(text: str) -> int:
    if is_a_range(text):
        raise BenchError(ONLY_RUN_TAKES_RANGES.format(flag="--batch"))
    try:
        return int(text)
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a whole number.") from None


WorkloadArgument = Annotated[str, typer.Argument(metavar="WORKLOAD", help=WORKLOAD_HELP)]
Batch = Annotated[
    int | None,
    typer.Option(
        "--batch",
        metavar="N",
        help="The batch size. The default is the one that the file declares.",
        parser=_one_batch,
    ),
]
BatchOrRange = Annotated[
    str | None,
    typer.Option(
        "--batch",
        metavar="N|MIN..MAX",
        help="The batch size, or a range to leave it open. The default is the one that the file declares.",
        parser=lambda text: text if is_a_range(text) else _one_batch(text),
    ),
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
RankedSizes = Annotated[
    list[str] | None, flag("--dim", "NAME=SIZE", "Take only this named size. It may be repeated.")
]
Threshold = Annotated[str, flag("--threshold", "PERCENT", "Ignore changes below this.")]

FORCE = Option("--force", None, "Hand it over in spite of the objections to it.", kind=bool)
EVIDENCE = Option(
    "--results", "DIR", "Other results that may show a fault. It may be repeated. The default is results.", ()
)
# What a command that only looks at a network takes, with or without its preprocessing.
NET_FLAGS = LoadOptions.declared(without=("reference", "name", "task"))
GRAPH_FLAGS = LoadOptions.declared(without=("reference", "name", "task", "preprocess", "preprocessing"))

_PRECISIONS = {
    "fp32": "Use true fp32, with TF32 off. This is the default.",
    "tf32": "Use fp32 with 10-bit products. It needs Ampere or later.",
    "fp16": "Use half precision.",
    "bf16": "Use bfloat16. It needs TensorRT 10, and Ampere or later.",
    "int8": "Use 8-bit integers, with fp16 for the other layers. A model that generates gets 8-bit weights.",
    "fp8": "Use 8-bit floats. They need TensorRT 10, and Ada or later.",
    "int4": "Use 4-bit weights, in a model that generates.",
}
_STEPS = {
    "mean": Option(
        "--mean",
        "B,G,R|FILE",
        "Subtracted first, from pixels of 0 to 255, in the net's channel order. "
        "A .binaryproto or .npy file works too.",
    ),
    "std": Option("--std", "B,G,R", "Divides each channel last, so it is in the units after --scale."),
    "scale": Option(
        "--scale", "X", "Multiplies the pixels after the mean. 1/255 turns 0 to 255 into 0 to 1."
    ),
    "channels": Option("--channels", "BGR|RGB", "The order of channels that the net expects."),
    "resize": Option(
        "--resize", "HOW", "How images are resized: squash, short-side, cover, contain, fit or letterbox."
    ),
    "size": Option("--size", "N|HxW", "The size that images are resized to."),
    "interpolation": Option(
        "--interpolation", "HOW", "Pillow's bilinear, bicubic, nearest or lanczos, or opencv as in Caffe."
    ),
}
_INPUTS_FILE = Option("--inputs", "FILE.npz", "The values of several inputs, by name.", kind=Path)


def taking(
    *groups: Option | Mapping[str, Option], without: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Adds the options' flags to a command, whose `**keywords` then gets those that the user gave.

    An option that is given by itself has the keyword of its flag.
    """
    flags: dict[str, Option] = {}
    for group in groups:
        if isinstance(group, Option):
            group = {group.flag.removeprefix("--").replace("-", "_"): group}
        for keyword, option in group.items():
            flags |= {name: own for name, own in _flags_of(keyword, option).items() if name not in without}

    def decorate(command: Command) -> Command:
        @wraps(command)
        def with_flags(**values: Any) -> None:
            given = {name: values.pop(name) for name in flags}
            command(**values, **_keywords_of(given))

        *own, _ = inspect.signature(command).parameters.values()
        parameters = [*own[:1], *(_parameter(name, option) for name, option in flags.items()), *own[1:]]
        # Typer reads a command's flags from these two.
        vars(with_flags)["__signature__"] = inspect.Signature(
            [p.replace(kind=p.KEYWORD_ONLY) for p in parameters]
        )
        with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return with_flags

    return decorate


def _flags_of(keyword: str, option: Option) -> dict[str, Option]:
    """Most keywords have one flag. `_keywords_of` gathers the flags of these three again."""
    if keyword == "precisions":
        return {name: Option(f"--{name}", None, help, kind=bool) for name, help in _PRECISIONS.items()}
    if keyword == "preprocessing":
        return _STEPS
    if keyword == "inputs":
        return {keyword: option, "inputs_file": _INPUTS_FILE}
    return {keyword: option}


def _keywords_of(values: Keywords) -> Keywords:
    keywords = {name: value for name, value in values.items() if value is not None}
    if precisions := [name for name in PRECISIONS if keywords.pop(name, False)]:
        keywords["precisions"] = precisions
    if steps := {name: keywords.pop(name) for name in _STEPS if name in keywords}:
        keywords["preprocessing"] = steps
    if file := keywords.pop("inputs_file", None):
        keywords["inputs"] = [file, *keywords.get("inputs", ())]
    return keywords


def _parameter(name: str, option: Option) -> inspect.Parameter:
    kind: Any = list[str] if isinstance(option.default, tuple) else option.kind
    annotation = Annotated[kind | None, flag(option.flag, option.metavar, option.help)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def one_precision(keywords: Keywords, limit: str) -> str:
    """Takes the precision out of the keywords of a command that can have only one."""
    precision, *others = keywords.pop("precisions", ["fp32"])
    if others:
        raise BenchError(f"{limit}. Give --{precision} or --{others[0]}.")
    return str(precision)


def threshold_in(text: str) -> float:
    option = Option("--threshold", None, "", give="a number, as in --threshold 1.5 or 1.5%")
    return option.checked(text, TypeAdapter(Annotated[float, with_unit("%")]).validate_python)
