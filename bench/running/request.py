"""Defines `Request`, which holds all the options of one run. The command line and `bench.run` both use it."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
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
MAX_DURATION_SECONDS = 600
MAX_ARRIVALS = 2 * 10**6
MAX_LABEL_LENGTH = 200
MIN_RATE = 0.1
DEFAULT_DURATION_SECONDS = 10.0
SCENARIOS = ("single-stream", "offline", "server")
DATA_HELP = (
    "Data to score on: a folder or list of pictures, a table of texts, a COCO file, or an .npz of the inputs."
)
TASK_HELP = "How --data is read and scored. By default this follows from the net and the data."


def _scenario_names(flag: str, texts: Iterable[str]) -> list[str]:
    """Reads names with commas between them. MLPerf's own spelling, such as SingleStream, works too."""
    spellings = {name.replace("-", ""): name for name in SCENARIOS}
    words = (word.strip() for text in texts for word in str(text).split(","))
    return [spellings.get(re.sub(r"[-_ ]", "", word.lower()), word) for word in words]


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
    scenarios: tuple[str, ...] = option(
        (),
        "--scenario",
        "|".join(SCENARIOS),
        "Also run this MLPerf scenario through LoadGen. It may be repeated.",
        parse=_scenario_names,
        keyword="scenario",
    )
    rate: float | None = option(
        None,
        "--rate",
        "HZ",
        "Also run at this many frames a second, as a camera does. For a server, its queries a second.",
        parse=quantity_in("hz", "fps"),
    )
    deadline_ms: float | None = option(
        None,
        "--deadline",
        "MS",
        "When a frame or a server's answer counts as late.",
        parse=quantity_in("ms"),
        keyword="deadline",
    )
    duration: float | None = option(
        None,
        "--duration",
        "SECONDS",
        f"How long --scenario and --rate run for. The default is {DEFAULT_DURATION_SECONDS:g}.",
        parse=quantity_in("s"),
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "scenarios", distinct(_scenario_names("--scenario", self.scenarios)))
        self._check_the_load()
        if not 1 <= self.builds <= MAX_BUILDS:
            raise BenchError(f"--builds is {self.builds}. Give a number from 1 to {MAX_BUILDS}.")
        for count in self.streams:
            if not 1 <= count <= MAX_STREAMS:
                raise BenchError(f"--streams is {count}. Give numbers from 1 to {MAX_STREAMS}.")
        if self.max_latency_ms is not None and not 0 < self.max_latency_ms < math.inf:
            raise BenchError(f"--max-latency is {self.max_latency_ms}. Give milliseconds, above 0.")

    def _check_the_load(self) -> None:
        for name in self.scenarios:
            require_choice("scenario", name, SCENARIOS)
        if self.duration is not None and not 0.1 <= self.duration <= MAX_DURATION_SECONDS:
            raise BenchError(
                f"--duration is {self.duration:g}. Give seconds from 0.1 to {MAX_DURATION_SECONDS}."
            )
        most = MAX_ARRIVALS / self.seconds_under_load
        if self.rate is not None and not MIN_RATE <= self.rate <= most:
            raise BenchError(
                f"--rate is {self.rate:g}. Give a number from {MIN_RATE} to {most:,.0f} a second."
            )
        if self.deadline_ms is not None and not 0 < self.deadline_ms < 1e9:
            raise BenchError(f"--deadline is {self.deadline_ms:g}. Give milliseconds, above 0.")
        if self.deadline_ms and not (self.rate or "server" in self.scenarios):
            raise BenchError("--deadline applies to frames and to a server. Add --rate or --scenario server.")
        if self.duration and not (self.rate or self.scenarios):
            raise BenchError("--duration applies to a run under load. Add --rate or --scenario.")

    @property
    def seconds_under_load(self) -> float:
        return self.duration or DEFAULT_DURATION_SECONDS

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
    threads: tuple[int, ...] = option(
        (),
        "--threads",
        "1,2",
        "Numbers of CPU threads, with a cell each. The default is all the cores.",
        parse=whole_numbers,
    )
    names_no_precision: bool = False  # if so, `precisions` is only the default
    label: str | None = option(
        None, "--label", "TEXT", "A note to store in each result, which `bench history` shows."
    )

    @classmethod
    def of(cls, precisions: Any, loading: Mapping[str, Any], keywords: Mapping[str, Any]) -> Self:
        return from_keywords(
            cls,
            keywords,
            precisions=distinct(precisions) or cls.precisions,
            names_no_precision=not distinct(precisions),
            loading=loading,
            build=from_keywords(BuildOptions, keywords),
            quantization=from_keywords(QuantizationOptions, keywords),
            extras=from_keywords(Extras, keywords),
        )

    def __post_init__(self) -> None:
        for precision in self.precisions:
            require_choice("precision", precision, PRECISIONS)
        for count in self.threads:
            replace(self.build, threads=count)  # raises an error for a number out of range
        if self.build.keep_fp32 and set(self.precisions) <= set(FULL_WIDTH):
            raise BenchError("--keep-fp32 changes nothing in fp32. Add --fp16.")
        if self.quantization_flags and set(self.precisions).isdisjoint(QUANTIZED):
            raise BenchError(f"{self.quantization_flags[0]} applies only to INT8 and fp8. Add --int8.")
        if self.limit is not None and not (self.data and isinstance(self.limit, int) and self.limit > 0):
            raise BenchError("--limit takes a sample of --data. Give it 1 or more items, and add --data.")
        if self.task and not self.data:
            raise BenchError("--task says how to score data. Add --data.")
        if self.timeout is not None and not self.timeout > 0:
            raise BenchError(f"--timeout is {self.timeout}. Give a number of seconds above 0.")
        if self.label is not None and not (
            isinstance(self.label, str) and len(self.label) <= MAX_LABEL_LENGTH
        ):
            raise BenchError(
                f"--label takes a text of at most {MAX_LABEL_LENGTH} characters. Give a short one."
            )
        if self.dla is not None and self.dla < 0:
            raise BenchError(f"--dla is {self.dla}. Give the number of a DLA core: 0 or 1.")

    @property
    def quantization_flags(self) -> list[str]:
        """The flags that only quantising can obey. With --data, --max-drop holds for any precision."""
        return (replace(self.quantization, max_drop=None) if self.data else self.quantization).flags

    @property
    def device_settings(self) -> dict[str, Any]:
        """The options that override each device's own settings."""
        given = {"timeout": self.timeout, "dla": self.dla}
        return {name: value for name, value in given.items() if value is not None}


GROUPS = (Request, BuildOptions, QuantizationOptions, Extras)
