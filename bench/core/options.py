"""The options that decide which engine is built."""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self, get_args

from bench.core.declaring import as_flags, changed, option
from bench.core.errors import BenchError
from bench.core.typed import in_lower_case, quantity_in

PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "int8", "fp8")  # the widest first
FULL_WIDTH = ("fp32", "tf32")
QUANTIZED = ("int8", "fp8")
COARSE = ("bf16", *QUANTIZED)  # rounding to these precisions can by itself change a network's answers
# Precisions that a model file may be stored in but that cannot be requested. Each maps to the precision that
# it is built and checked as.
STORED_ONLY = {"int4": "int8", "int16": "int8", "fp4": "fp8", "fp64": "fp32"}
EFFORTS = ("quick", "default", "max")
CALIBRATORS = ("max", "percentile", "entropy", "mse")
OPTIONAL_STEPS = ("smoothing", "correction", "centring", "dynamic")
Rewrite = Literal["attention", "branches", "strides"]
REWRITES: tuple[str, ...] = get_args(Rewrite)
NO_REWRITES = "none"  # turns off those that the backend has by default
_REWRITTEN_BY_DEFAULT = ("fp16", "int8")
# These options have had their own fields in a result, and in its hash, since result format 1.
_WITH_OWN_FIELDS = ("effort", "keep_fp32")
_NOT_AMONG_ABILITIES = ("keep_fp32", "settings", "rewrites")
MAX_THREADS = 1024
MAX_8_BIT_ERROR = 0.4  # the most that the check allows any 8-bit engine
MAX_DROP_HELP = "The most to lose, as a percentage of the reference's score. The default is 1, beyond chance."


def require_choice(noun: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise BenchError(f'There is no {noun} "{value}". Choose from {", ".join(choices)}.')


def require_percentage(max_drop: float | None) -> None:
    if max_drop is not None and not (isinstance(max_drop, int | float) and 0 <= max_drop < 100):
        raise BenchError(f"--max-drop is {max_drop}. Give a percentage from 0 to below 100, such as 1.")


def _words(flag: str, texts: Iterable[str]) -> tuple[str, ...]:
    """Reads names in any letter case and order, with commas between them."""
    words = (word.strip().lower() for text in texts for word in str(text).split(","))
    return tuple(sorted(set(filter(None, words))))


def _chosen(noun: str, texts: Iterable[str], choices: tuple[str, ...]) -> tuple[str, ...]:
    for word in (words := _words(noun, texts)):
        require_choice(noun, word, choices)
    return words


@dataclass(frozen=True)
class BuildOptions:
    """The settings that change which engine is built from a network. The backend receives all of them.

    To add an option, declare a field here, and read it in a backend that lists it in its abilities.
    """

    precision: str = "fp32"
    keep_fp32: tuple[str, ...] = option(
        (), "--keep-fp32", "LAYER", "Keep this layer in fp32. It may be repeated, and * matches any text."
    )
    effort: str = option(
        "default",
        "--effort",
        "|".join(EFFORTS),
        "How long TensorRT searches for fast kernels.",
        parse=in_lower_case,
    )
    settings: tuple[str, ...] = option(
        (),
        "--option",
        "KEY=VALUE",
        "One of the backend's own options, which `bench doctor` lists. It may be repeated.",
        keyword="options",
    )
    threads: int | None = None  # of one cell; the request declares --threads, which gives a cell each
    rewrites: tuple[str, ...] = option(
        (),
        "--rewrite",
        ",".join((*REWRITES, NO_REWRITES)),
        "Compute the same outputs in another way, which `bench tune` may find to be faster.",
        parse=_words,
        keyword="rewrite",
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "rewrites", _chosen("rewrite", self.rewrites, (*REWRITES, NO_REWRITES)))
        require_choice("effort", self.effort, EFFORTS)
        if self.threads is not None and self.threads not in range(1, MAX_THREADS + 1):
            raise BenchError(f"--threads is {self.threads}. Give numbers from 1 to {MAX_THREADS:,}.")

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
        return tuple(sorted({*self.rewrites, *defaults} - {NO_REWRITES}))

    def at(self, precision: str) -> Self:
        return replace(self, precision=precision, keep_fp32=() if precision in FULL_WIDTH else self.keep_fp32)

    @property
    def flags(self) -> list[str]:
        return [*as_flags(self), *(("--threads", str(self.threads)) if self.threads else ())]

    @property
    def further(self) -> dict[str, Any]:
        """Returns, as JSON values, the non-default options that have no field of their own in a result."""
        given = {name: value for name, value in changed(self).items() if name not in _WITH_OWN_FIELDS}
        given.pop("settings", None)
        if given.pop("rewrites", None):
            given["rewrite"] = ",".join(self.rewrites)
        return dict(json.loads(json.dumps(given | self.chosen, sort_keys=True)))

    @property
    def for_the_backend(self) -> list[str]:
        """Returns the names of the non-default options that the backend must implement."""
        return [name for name in changed(self) if name not in _NOT_AMONG_ABILITIES]

    @property
    def sha256(self) -> str:
        given = changed(replace(self, keep_fp32=tuple(sorted(self.keep_fp32))))
        given |= {"threads": self.threads} if self.threads else {}
        return hashlib.sha256(json.dumps([self.precision, given], sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class QuantizationOptions:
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
    method: str | None = option(
        None,
        "--calibrator",
        "|".join(CALIBRATORS),
        "How calibration chooses each tensor's range.",
        parse=in_lower_case,
        keyword="calibrator",
    )
    keep_fp16: tuple[str, ...] = option(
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
        kind=float,
    )
    max_drop: float | None = option(
        None,
        "--max-drop",
        "PERCENT",
        "Lose at most this percentage of the reference's score, by leaving layers unquantised, or fail.",
        parse=quantity_in("%"),
    )
    without: tuple[str, ...] = option(
        (), "--without", ",".join(OPTIONAL_STEPS), "Leave out these steps of quantisation.", parse=_words
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "without", _chosen("step", self.without, OPTIONAL_STEPS))
        if self.method is not None:
            require_choice("calibrator", self.method, CALIBRATORS)
        if self.max_error is not None and not 0 < self.max_error < math.inf:
            raise BenchError(f"--max-error is {self.max_error}. Give a relative error above 0, such as 0.03.")
        require_percentage(self.max_drop)

    @property
    def has_budget(self) -> bool:
        return self.max_error is not None or self.max_drop is not None

    @property
    def flags(self) -> list[str]:
        return as_flags(self)
