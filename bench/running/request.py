"""Defines `Request`, which holds all the options of one run. The command line and `bench.run` both use it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from bench.core.declaring import as_flags, distinct, from_keywords, option
from bench.core.errors import BenchError
from bench.core.options import (
    FULL_WIDTH,
    PRECISIONS,
    QUANTIZED,
    BuildOptions,
    QuantizationOptions,
    require_choice,
)
from bench.core.typed import in_lower_case, quantity_in, whole_numbers

MAX_BUILDS = 100
MAX_STREAMS = 64
DATA_HELP = (
    "Data to score on: a folder or list of pictures, a table of texts, a COCO file, or an .npz of the inputs."
)
TASK_HELP = "How --data is read and scored. By default this follows from the net and the data."


@dataclass(frozen=True)
class Extras:
    """Options for further measurements, beyond timing one engine on one stream."""

    builds: int = option(
        1, "--builds", "N", "Build this many engines, and record how much they differ.", kind=int
    )
    streams: tuple[int, ...] = option(
        (),
        "--streams",
        "2,4",
        "Also measure with this many CUDA streams running at once.",
        parse=whole_numbers,
    )
    profile: bool = option(False, "--profile", None, "Also time each layer, in a separate pass.", kind=bool)
    max_latency_ms: float | None = option(
        None,
        "--max-latency",
        "MS",
        "Find the batch size that has the best throughput within this latency.",
        parse=quantity_in("ms"),
        keyword="max_latency",
    )
    save_outputs: Path | None = option(
        None,
        "--save-outputs",
        "DIR",
        "Keep the engine's and the reference's outputs as .npz files.",
        kind=Path,
    )

    def __post_init__(self) -> None:
        if not 1 <= self.builds <= MAX_BUILDS:
            raise BenchError(f"--builds is {self.builds}. Give a number from 1 to {MAX_BUILDS}.")
        for count in self.streams:
            if not 1 <= count <= MAX_STREAMS:
                raise BenchError(f"--streams is {count}. Give numbers from 1 to {MAX_STREAMS}.")
        if self.max_latency_ms is not None and not 0 < self.max_latency_ms < math.inf:
            raise BenchError(f"--max-latency is {self.max_latency_ms}. Give milliseconds, above 0.")

    @property
    def flags(self) -> list[str]:
        return as_flags(self)


@dataclass(frozen=True)
class Request:
    devices: tuple[str, ...] = option(
        (), "--device", "NAME", "A device from `bench devices`. It may be repeated. The default is local."
    )
    batches: tuple[int, ...] = option(
        (), "--batch", "1,8", "Batch sizes. The default is 1.", parse=whole_numbers
    )
    tags: tuple[str, ...] = option(
        (), "--tags", "A,B,~C", "Run the packages that have these tags, except those with a tag after ~."
    )
    data: Path | None = option(None, "--data", "DIR", DATA_HELP, kind=Path)
    task: str | None = option(None, "--task", "TASK", TASK_HELP, parse=in_lower_case)
    limit: int | None = option(None, "--limit", "N", "Score only this many items, spread evenly.", kind=int)
    out: Path = option(Path("results"), "--out", "DIR", "The folder for result files.", kind=Path)
    resume: bool = option(
        False, "--resume", None, "Skip whatever already has a successful result in --out.", kind=bool
    )
    timeout: float | None = option(
        None,
        "--timeout",
        "SECONDS",
        "Stop any step, such as a build, after this long. The default is 3600.",
        kind=float,
    )
    dla: int | None = option(None, "--dla", "CORE", "Run on this DLA core of a Xavier or an Orin.", kind=int)
    precisions: tuple[str, ...] = ("fp32",)
    loading: Mapping[str, Any] = field(default_factory=dict)  # the keywords for `load_workload`
    build: BuildOptions = field(default_factory=BuildOptions)
    quantization: QuantizationOptions = field(default_factory=QuantizationOptions)
    extras: Extras = field(default_factory=Extras)

    @classmethod
    def of(cls, precisions: Any, loading: Mapping[str, Any], keywords: Mapping[str, Any]) -> Self:
        return from_keywords(
            cls,
            keywords,
            precisions=distinct(precisions) or cls.precisions,
            loading=loading,
            build=from_keywords(BuildOptions, keywords),
            quantization=from_keywords(QuantizationOptions, keywords),
            extras=from_keywords(Extras, keywords),
        )

    def __post_init__(self) -> None:
        for precision in self.precisions:
            require_choice("precision", precision, PRECISIONS)
        if self.build.keep_fp32 and set(self.precisions) <= set(FULL_WIDTH):
            raise BenchError("--keep-fp32 changes nothing in fp32. Add --fp16.")
        if self.quantization.flags and set(self.precisions).isdisjoint(QUANTIZED):
            raise BenchError(f"{self.quantization.flags[0]} applies only to INT8 and fp8. Add --int8.")
        if self.limit is not None and not (self.data and isinstance(self.limit, int) and self.limit > 0):
            raise BenchError("--limit takes a sample of --data. Give it 1 or more items, and add --data.")
        if self.task and not self.data:
            raise BenchError("--task says how to score data. Add --data.")
        if self.timeout is not None and not self.timeout > 0:
            raise BenchError(f"--timeout is {self.timeout}. Give a number of seconds above 0.")
        if self.dla is not None and self.dla < 0:
            raise BenchError(f"--dla is {self.dla}. Give the number of a DLA core: 0 or 1.")

    @property
    def device_settings(self) -> dict[str, Any]:
        """The options that override each device's own settings."""
        given = {"timeout": self.timeout, "dla": self.dla}
        return {name: value for name, value in given.items() if value is not None}


GROUPS = (Request, BuildOptions, QuantizationOptions, Extras)
