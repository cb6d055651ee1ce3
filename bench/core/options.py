"""The options that decide how a network is loaded, and which engine is built from it."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field
from pydantic.dataclasses import dataclass

from bench.core.errors import BenchError
from bench.core.keywords import SORTED, Listed, Options, Texts, one_of, option, with_unit

PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "int8", "fp8", "int4")  # the widest first
FULL_WIDTH = ("fp32", "tf32")
QUANTIZED = ("int8", "fp8")
WEIGHT_ONLY = ("int8", "int4")  # in a model that generates, these quantise the weights alone
COARSE = ("bf16", *QUANTIZED)  # rounding to these precisions can by itself change a network's answers
# Precisions that a model file may be stored in but that one pass cannot be converted to. Each maps to the
# precision that such a file is built and checked as.
STORED_ONLY = {"int4": "int8", "int16": "int8", "fp4": "fp8", "fp64": "fp32"}
EFFORTS = ("quick", "default", "max")
CALIBRATORS = ("max", "percentile", "entropy", "mse")
OPTIONAL_STEPS = ("smoothing", "correction", "centring", "dynamic")
Rewrite = Literal[
    "attention", "branches", "gelu", "linear", "patches", "resizes", "shortcuts", "strides", "sums"
]
REWRITES: tuple[str, ...] = get_args(Rewrite)
REWRITES_BY_FORMAT = {
    "onnx": ("attention", "branches", "gelu", "linear", "resizes", "shortcuts", "strides"),
    "pytorch": ("gelu", "patches", "sums"),
}
GELU = "gelu"  # the one rewrite that is an approximation
NO_REWRITES = "none"  # turns off those that the backend has by default
PIXELS, TOP_K = "pixels", "top-k"  # the steps that an engine can take over from the code around it
_REWRITTEN_BY_DEFAULT = ("fp16", "int8")
# These options have had their own fields in a result, and in its hash, since result format 1.
_WITH_OWN_FIELDS = ("effort", "keep_fp32")
_NOT_AMONG_ABILITIES = ("keep_fp32", "settings", "rewrites", "in_engine", "fast_resize")
MAX_8_BIT_ERROR = 0.4  # the most that the check allows any 8-bit engine
MAX_DROP_HELP = "The most to lose, as a percentage of the reference's score. The default is 1, beyond chance."


PERCENTAGE = "a percentage from 0 to below 100, such as 1"
Percentage = Annotated[float, Field(ge=0, lt=100), with_unit("%")]
Precision = Annotated[str, one_of("precision", PRECISIONS)]
NameOrPath = Annotated[str, BeforeValidator(os.fspath)]
# A network's hash covers these by their effect, however they were written, or they do not change it.
_HASHED_BY_EFFECT = (
    "weights",
    "input_shapes",
    "outputs",
    "stages",
    "dims",
    "preprocess",
    "reference",
    "preprocessing",
    "inputs",
    "name",
    "task",
)


@dataclass(frozen=True)
class LoadOptions(Options):
    """The keywords of `load_workload`. A frontend reads them as `source.loading`."""

    weights: Path | None = option(
        None,
        "--weights",
        "FILE",
        "A .caffemodel, .safetensors or PyTorch checkpoint, `trained` for the published ones, or `seeded`.",
        kind=Path,
    )
    input_shapes: Texts = option(
        (), "--input-shape", "[NAME=]NxCxHxW", "The shape of an input. It may be repeated."
    )
    outputs: Texts = option((), "--output", "BLOB", "Stop the net at this tensor. It may be repeated.")
    stages: Texts = option((), "--stage", "NAME", "A Caffe stage to include. It may be repeated.")
    dims: Texts = option(
        (),
        "--dim",
        "NAME=A,B",
        "A named size, such as sequence. `run` measures each value, or one engine for MIN..BEST..MAX.",
    )
    preprocess: NameOrPath | None = option(
        None,
        "--preprocess",
        "PRESET|FILE",
        "A preset such as imagenet or yolo, or a configuration or tokenizer of timm or Hugging Face.",
    )
    reference: Any = option(
        None,
        "--reference",
        "NET|FILE.npz",
        "The module behind an ONNX file, its outputs for --inputs, or the net behind an engine file.",
    )
    preprocessing: dict[str, Any] | None = option(
        None, "preprocessing", None, "Each step has a flag.", give="a table of steps, such as size and mean"
    )
    inputs: Any = option(
        (),
        "--input",
        "NAME=SPEC",
        "An input's values: a number, LOW..HIGH or an .npy file. It may be repeated.",
    )
    name: str | None = option(
        None, "--name", "NAME", "The net's name in results. The default comes from its file."
    )
    task: Annotated[str, AfterValidator(str.lower)] | None = option(
        None,
        "--task",
        "TASK",
        "How --data is read and scored. By default this follows from the net and the data.",
    )

    @property
    def further(self) -> dict[str, str]:
        """The other options that were given, which make it another network."""
        return {name: str(value) for name, value in self.changed.items() if name not in _HASHED_BY_EFFECT}


@dataclass(frozen=True)
class BuildOptions(Options):
    """The settings that change which engine is built from a network. The backend receives all of them.

    To add an option, declare a field here, and read it in a backend that lists it in its abilities.
    """

    precision: str = "fp32"
    keep_fp32: Texts = option(
        (), "--keep-fp32", "LAYER", "Keep this layer in fp32. It may be repeated, and * matches any text."
    )
    effort: Annotated[str, one_of("effort", EFFORTS)] = option(
        "default", "--effort", "|".join(EFFORTS), "How long TensorRT searches for fast kernels."
    )
    settings: Texts = option(
        (),
        "--option",
        "KEY=VALUE",
        "One of the backend's own options, which `bench doctor` lists. It may be repeated.",
        keyword="options",
    )
    threads: int | None = None  # of one cell; the study declares --threads, which gives a cell each
    rewrites: Annotated[Listed[Annotated[str, one_of("rewrite", (*REWRITES, NO_REWRITES))]], SORTED] = option(
        (),
        "--rewrite",
        ",".join((*REWRITES, NO_REWRITES)),
        "Compute the outputs in another way, which `bench tune` may find to be faster.",
        keyword="rewrite",
    )
    in_engine: Annotated[Listed[Annotated[str, one_of("step", (PIXELS, TOP_K))]], SORTED] = option(
        (),
        "--in-engine",
        f"{PIXELS},{TOP_K}",
        "Have the engine take a picture's bytes and normalise them, or find a classifier's best classes.",
    )
    # The engine is the same, but it is scored, picked and handed over together with its steps.
    fast_resize: bool = option(
        False,
        "--fast-resize",
        None,
        "With --pipeline, resize by OpenCV without smoothing. The scores show what that costs.",
        kind=bool,
    )

    @property
    def chosen(self) -> dict[str, str]:
        """The backend's own settings by key."""
        values: dict[str, str] = {}
        for entry in self.settings:
            key, _, value = (part.strip() for part in str(entry).partition("="))
            if not (key and value):
                raise BenchError(f'--option is "{entry}". Write KEY=VALUE, as in --option workspace=512.')
            if values.setdefault(key := key.lower().replace("-", "_"), value) != value:
                raise BenchError(f"--option {key} is given twice. Keep one, and run the other separately.")
        return values

    def with_settings(self, values: Mapping[str, str]) -> Self:
        return replace(self, settings=tuple(f"{key}={value}" for key, value in sorted(values.items())))

    def rewrites_beside(self, defaults: Iterable[str]) -> tuple[str, ...]:
        """Returns the rewrites to apply on a backend that has these by default."""
        if NO_REWRITES in self.rewrites or self.precision not in _REWRITTEN_BY_DEFAULT:
            defaults = ()
        elif self.precision != "int8":  # only its rounding is far coarser than the approximation
            defaults = set(defaults) - {GELU}
        return tuple(sorted({*self.rewrites, *defaults} - {NO_REWRITES}))

    def require_whole_engine(self, command: str) -> None:
        if self.in_engine:
            raise BenchError(
                f"`bench {command}` checks layers, which --in-engine does not change. Leave it out."
            )

    def at(self, precision: str) -> Self:
        return replace(self, precision=precision, keep_fp32=() if precision in FULL_WIDTH else self.keep_fp32)

    @property
    def flags(self) -> list[str]:
        threads = ["--threads", str(self.threads)] if self.threads else []
        return super().flags + threads

    @property
    def further(self) -> dict[str, Any]:
        """Returns, as JSON values, the non-default options that have no field of their own in a result."""
        given = {name: value for name, value in self.changed.items() if name not in _WITH_OWN_FIELDS}
        given.pop("settings", None)
        if given.pop("rewrites", None):
            given["rewrite"] = ",".join(self.rewrites)
        if self.in_engine:
            given["in_engine"] = ",".join(self.in_engine)
        return dict(json.loads(json.dumps(given | self.chosen, sort_keys=True)))

    @property
    def for_the_backend(self) -> list[str]:
        """Returns the names of the non-default options that the backend must implement."""
        return [name for name in self.changed if name not in _NOT_AMONG_ABILITIES]

    @property
    def sha256(self) -> str:
        given = replace(self, keep_fp32=tuple(sorted(self.keep_fp32))).changed
        given |= {"threads": self.threads} if self.threads else {}
        return hashlib.sha256(json.dumps([self.precision, given], sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class QuantizationOptions(Options):
    """The settings for quantising a network to 8 bits.

    Their effect is written into the graph, so backends never receive them.
    """

    calibration: Path | None = option(
        None,
        "--calibration",
        "DIR",
        "Data for INT8 or fp8 calibration, with or without labels, or a .scales file.",
        kind=Path,
    )
    method: Annotated[str, one_of("calibrator", CALIBRATORS)] | None = option(
        None,
        "--calibrator",
        "|".join(CALIBRATORS),
        "How calibration chooses each tensor's range.",
        keyword="calibrator",
    )
    keep_fp16: Texts = option(
        (),
        "--keep-fp16",
        "LAYER",
        "Do not quantise this layer. It may be repeated, and * matches any text.",
    )
    max_error: float | None = option(
        None,
        "--max-error",
        "X",
        "Leave enough layers unquantised to keep the outputs' relative error within this, such as 0.03.",
        give="a relative error above 0, such as 0.03",
        gt=0,
        allow_inf_nan=False,
    )
    max_drop: Percentage | None = option(
        None,
        "--max-drop",
        "PERCENT",
        "Lose at most this percentage of the reference's score, by leaving layers unquantised, or fail.",
        give=PERCENTAGE,
    )
    without: Annotated[Listed[Annotated[str, one_of("step", OPTIONAL_STEPS)]], SORTED] = option(
        (), "--without", ",".join(OPTIONAL_STEPS), "Leave out these steps of quantisation."
    )

    @property
    def has_budget(self) -> bool:
        return self.max_error is not None or self.max_drop is not None


def require_percentage(max_drop: float | None) -> None:
    QuantizationOptions(max_drop=max_drop)
