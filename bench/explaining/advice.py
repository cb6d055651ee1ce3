"""The advice that `bench explain` can give. tests/explaining shows a gain for each rule."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

from bench.core import formats
from bench.core.options import FULL_WIDTH, GELU, PIXELS, TOP_K
from bench.core.sizes import larger_batch
from bench.explaining.breakdown import Breakdown, Kind, kind_of
from bench.explaining.commands import PRECISION_FLAGS, Command
from bench.explaining.one_result import BOUND_BY_BANDWIDTH, copies_ms
from bench.explaining.two_results import Gap
from bench.results.evidence import Records, evidence_for
from bench.results.identity import setup_of
from bench.results.schema import Result

MOST_ADVICE = 4
# The thresholds below separate the gains from the losses among the results in benchmarks/results.
_MOSTLY, _MUCH = 0.5, 0.25  # shares of the time
_LAUNCH_MS = 0.01  # without a profile, a GPU's layers that take less on average count as bound by launches
_SMALL_BATCH = 8
_BUSY_MS = 3.0  # an inference of this length fills a GPU, and is long enough for INT8 to pay in a transformer
_DENSE_MACS = 7e8  # without a profile, a network with fewer may be one of depthwise convolutions
_FEW_MACS = 1e8  # an inference with fewer is not called large, whatever its profile shows
_LARGE_COPY_BYTES = 2**20
_DENSE = (Kind.CONVOLUTION, Kind.PRODUCT)
_FAST_FP16 = 7  # the compute capability from which every GPU has it


@dataclass(frozen=True)
class Case:
    """A result that may be advised, with the stored results around it."""

    result: Result
    command: Command
    others: Sequence[Result] = ()

    @cached_property
    def layers(self) -> Breakdown:
        return Breakdown(self.result)

    @property
    def latency(self) -> float:
        return self.result.timing.median_ms or 0

    @property
    def is_on_a_cpu(self) -> bool:
        return self.result.device.is_cpu

    @cached_property
    def alternatives(self) -> list[str]:
        own = self.result.alternatives
        return list(self._shown_by_others()) if own is None else own

    def _shown_by_others(self) -> Iterator[str]:
        """An older result lists no alternatives, so they are the flags that others had on its device."""
        result = self.result
        if not (result.workload.generates or result.is_application):
            yield "--profile"
        if result.engine.built_elsewhere or result.is_application:
            return
        if not self.is_on_a_cpu:
            yield "--effort"
        major = str(result.device.details.get("compute_capability")).partition(".")[0]
        if major.isdecimal() and int(major) >= _FAST_FP16:
            yield "--fp16"
        for other in self.others:
            is_alike = (setup_of(other), bool(other.generation)) == (
                setup_of(result),
                bool(result.generation),
            )
            if not (is_alike and other.outcome == "pass" and (command := Command.parse(other.command))):
                continue
            yield from filter(command.has, (*PRECISION_FLAGS, "--streams"))
            if other.workload.name == result.workload.name:
                yield from [f"--batch {larger_batch(result.batch)}"] if other.batch != result.batch else []
                yield from filter(command.has, ["--fast-resize"])
                yield from (f"--option {entry}" for entry in command.values("--option"))
                for flag in ("--rewrite", "--in-engine"):
                    yield from (f"{flag} {name}" for name in command.listed(flag))

    def can(self, flag: str) -> bool:
        return flag in self.alternatives

    def can_be(self, precision: str) -> bool:
        """A file that is stored in a precision has no such flag in its command, and cannot be given one."""
        return self.can(f"--{precision}") and self.command.has(*PRECISION_FLAGS)

    def has_option(self, *keys: str) -> bool:
        return any(key in (self.result.options or {}) for key in keys)

    def bound_share(self, bound: str) -> float:
        return self.layers.share(lambda layer: layer.bound == bound)

    @property
    def is_launch_bound(self) -> bool:
        if self.layers.has_bounds:
            return self.bound_share("launch") >= _MOSTLY
        count = len(self.layers.layers)
        return not self.is_on_a_cpu and not self.layers.blocks and self.latency < count * _LAUNCH_MS

    @property
    def leaves_a_gpu_idle(self) -> bool:
        is_small = self.is_launch_bound or self.result.batch < _SMALL_BATCH
        return not self.is_on_a_cpu and is_small and self.latency < _BUSY_MS

    def stage_share(self, *names: str) -> float:
        if not (pipeline := self.result.pipeline):
            return 0
        return sum(stage.median_ms for stage in pipeline.stages if stage.name in names) / pipeline.median_ms

    @property
    def suits_int8(self) -> bool:
        result, layers = self.result, self.layers
        if not self.can_be("int8") or result.precision != ("fp32" if self.is_on_a_cpu else "fp16"):
            return False
        if not self.is_on_a_cpu:
            has_volumes = any(len(shape) > 4 for shape in result.workload.inputs.values())
            if result.batch < _SMALL_BATCH or has_volumes:
                return False
            if layers.blocks:
                return layers.is_fused_whole and self.latency >= _BUSY_MS
        if (result.workload.macs or 0) * result.batch < _FEW_MACS:
            return False
        if layers.has_operators and layers.has_bounds:
            return layers.share(lambda layer: kind_of(layer) in _DENSE and layer.bound != "launch") >= _MOSTLY
        return (result.workload.macs or 0) >= _DENSE_MACS

    @property
    def lacks_items_for_int8(self) -> bool:
        return not (self.result.workload.is_seeded or self.command.has("--data"))


def _fp16(case: Case) -> Command | None:
    is_wide = case.result.precision in FULL_WIDTH and not case.is_on_a_cpu
    return case.command.in_precision("fp16") if is_wide and case.can_be("fp16") else None


def _int8(case: Case) -> Command | None:
    if not case.suits_int8 or case.lacks_items_for_int8:
        return None
    command = case.command.in_precision("int8")
    return command.without("--max-drop") if case.result.workload.is_seeded else command


def _fewer_bits(case: Case) -> Command | None:
    is_bound = (case.result.at("generation.bandwidth_share") or 0) >= BOUND_BY_BANDWIDTH
    if not is_bound or case.result.precision == "int4" or case.has_option("scheme", "group_size"):
        return None
    for precision in ("int4",) if case.result.precision == "int8" else ("int8", "fp16"):
        if case.can_be(precision) and (precision != "fp16" or case.result.precision in FULL_WIDTH):
            return case.command.in_precision(precision)
    return None


def _effort(case: Case) -> Command | None:
    is_quick = case.command.values("--effort") == ["quick"]
    return case.command.without("--effort") if is_quick and case.can("--effort") else None


def _threads(case: Case) -> Command | None:
    result, most = case.result, case.result.backend.details.get("threads")
    has_fewer = case.command.has("--threads") and isinstance(most, int) and (result.threads or most) < most
    is_long = case.latency >= _BUSY_MS and not case.is_launch_bound
    if result.timing.wide_interval_ms:  # the other cores may be busy, and more threads then lose
        return None
    return case.command.setting("--threads", str(most)) if has_fewer and is_long else None


def _cuda_graph(case: Case) -> Command | None:
    is_off = "graph=off" in case.command.values("--option")
    return case.command.without_option("graph") if is_off else None


def _compile(case: Case) -> Command | None:
    if case.is_on_a_cpu or not case.can("--option compile=on") or case.has_option("compile", "graph"):
        return None
    takes_pictures = any(len(shape) == 4 for shape in case.result.workload.inputs.values())
    if takes_pictures and case.can("--option channels_last=on") and not case.has_option("channels_last"):
        return case.command.with_options("channels_last=on", "compile=on")
    return case.command.with_options("compile=on")


def _rewritten(case: Case, name: str) -> Command | None:
    is_new = case.can(f"--rewrite {name}") and name not in case.command.listed("--rewrite")
    return case.command.extending("--rewrite", name) if is_new else None


def _strides(case: Case) -> Command | None:
    is_busy = not case.is_launch_bound and (case.is_on_a_cpu or case.result.batch >= _SMALL_BATCH)
    return _rewritten(case, "strides") if is_busy else None


def _branches(case: Case) -> Command | None:
    return _rewritten(case, "branches") if case.leaves_a_gpu_idle else None


def _gelu(case: Case) -> Command | None:
    """PyTorch was measured only when compiled. There, `patches` gains too little to be advised by itself."""
    is_busy = not case.is_on_a_cpu and case.result.batch >= _SMALL_BATCH
    if not is_busy or case.result.precision != "fp16" or case.can("--option compile=on"):
        return None
    command = _rewritten(case, GELU)
    return command.extending("--rewrite", "patches") if command and case.can("--rewrite patches") else command


def _sums(case: Case) -> Command | None:
    is_compiled = "compile=on" in case.command.values("--option")
    return _rewritten(case, "sums") if is_compiled and not case.is_on_a_cpu else None


def _batch(case: Case) -> Command | None:
    result = case.result
    is_fixed = case.command.values("--batch") == [str(result.batch)] and result.max_latency_ms is None
    larger = str(larger_batch(result.batch))
    is_worth_it = is_fixed and case.can(f"--batch {larger}") and case.leaves_a_gpu_idle
    return case.command.setting("--batch", larger) if is_worth_it else None


def _streams(case: Case) -> Command | None:
    is_new = case.can("--streams") and not case.command.has("--streams")
    return case.command.setting("--streams", "2,4") if is_new and case.leaves_a_gpu_idle else None


def _input_type(case: Case) -> Command | None:
    size = 4 * sum(map(math.prod, case.result.workload.inputs.values()))
    is_costly = copies_ms(case.result) >= _MUCH * case.latency and size >= _LARGE_COPY_BYTES
    if not is_costly or case.has_option("input_type", "in_engine") or case.result.pipeline:
        return None
    for kind in {"int8": ("int8", "fp16"), "fp16": ("fp16",)}.get(case.result.precision, ()):
        if case.can(f"--option input_type={kind}"):
            return case.command.with_options(f"input_type={kind}")
    return None


def _fast_resize(case: Case) -> Command | None:
    is_new = case.can("--fast-resize") and not case.command.has("--fast-resize")
    return (
        case.command.setting("--fast-resize") if is_new and case.stage_share("resize") >= _MUCH / 2 else None
    )


def _in_engine(case: Case) -> Command | None:
    steps = [step for step in (PIXELS, TOP_K) if case.can(f"--in-engine {step}")]
    if case.is_on_a_cpu or PIXELS not in steps or case.has_option("in_engine", "input_type", "input_layout"):
        return None
    is_costly = case.stage_share("normalize", "copy in") >= _MUCH / 4
    return case.command.extending("--in-engine", *steps) if is_costly else None


class Scope(Enum):
    """The results that a rule is for."""

    ENGINE = "one pass"
    STEPS = "a pipeline's steps"
    DECODER = "a model that generates"


@dataclass(frozen=True)
class Rule:
    name: str
    why: str
    command: Callable[[Case], Command | None]  # gives None where the rule does not apply
    scopes: tuple[Scope, ...] = (Scope.ENGINE,)
    changes_answers: bool = False
    measures_more: bool = False  # its gain is not in the latency, so a stored latency says nothing of it


# Those that usually gain most come first.
RULES = (
    Rule(
        "fast-resize",
        "Resizing takes much of the job. OpenCV is quicker, and the scores show what its pixels cost.",
        _fast_resize,
        (Scope.STEPS,),
        changes_answers=True,
    ),
    Rule(
        "in-engine",
        "The engine can normalise the pictures itself, and a quarter of the bytes are then copied to it.",
        _in_engine,
        (Scope.STEPS,),
    ),
    Rule(
        "fewer-bits",
        "Each step waits for its weights, so store them in fewer bits. The run shows what that costs.",
        _fewer_bits,
        (Scope.DECODER,),
        changes_answers=True,
    ),
    Rule("cuda-graph", "The host launches each kernel. A CUDA graph launches them all at once.", _cuda_graph),
    Rule("fp16", "This device has quicker arithmetic in fp16, which also moves half the bytes.", _fp16),
    Rule(
        "compile", "Compiling fuses the small layers, which saves their launches and their bytes.", _compile
    ),
    Rule("threads", "It runs on fewer threads than the device has cores. Use them all.", _threads),
    Rule("effort", "A quick build does not search for the best kernels. Use the default effort.", _effort),
    Rule(
        "int8",
        "Its convolutions and products are large enough to gain from INT8. The run checks the answers.",
        _int8,
        changes_answers=True,
    ),
    Rule("strides", "It computes positions that a later stride skips. A rewrite leaves them out.", _strides),
    Rule("branches", "Its layers are too small for the device. A rewrite merges parallel ones.", _branches),
    Rule(
        "gelu",
        "Each GELU is a kernel of its own. A close approximation can run inside the product before it.",
        _gelu,
        changes_answers=True,
    ),
    Rule("sums", "Its convolutions of one position cannot be fused. A rewrite makes them sums.", _sums),
    Rule(
        "input-type",
        "The copies take long. If your program can supply narrower inputs, fewer bytes are copied.",
        _input_type,
        measures_more=True,
    ),
    Rule(
        "batch", "The device is partly idle. A larger batch raises the throughput, and the latency.", _batch
    ),
    Rule(
        "streams",
        "Several streams fill the device with other inferences, and so raise the throughput.",
        _streams,
        measures_more=True,
    ),
)
PROFILE = "profile"
NEEDS_ITEMS = (
    "INT8 may be quicker, but trained weights need real items to calibrate on. Run it with --data first."
)


@dataclass(frozen=True)
class Advice:
    name: str  # of its rule, or PROFILE
    why: str
    command: str


def advice_for(case: Case, is_objected_to: bool = False) -> list[Advice]:
    """An engine whose answers are already in doubt gets no advice that would change them further."""
    found, scopes, records = [], _scopes(case), Records(case.others)
    for rule in RULES:
        if scopes.isdisjoint(rule.scopes) or (rule.changes_answers and is_objected_to):
            continue
        if not (command := rule.command(case)):
            continue
        why = rule.why
        if not rule.measures_more and (tried := _tried(case, command)):
            gap = Gap.between(case.result, tried)
            if (
                not gap
                or gap.faster is not tried
                or evidence_for(tried, records).objections(tried.drop_limit)
            ):
                continue
            if gap.noise is None:
                each = " for each item" if gap.is_per_item else ""
                why += f" A stored result of this is {formats.times(gap.ratio, 'faster', 'slower')}{each}."
        found.append(Advice(rule.name, why, str(command.without("--max-latency"))))
    return found[:MOST_ADVICE]


def how_to_profile(case: Case) -> list[Advice]:
    if case.command.has("--profile") or not case.can("--profile"):
        return []
    why = "A profile shows each layer's time, what bounds it, and the device's limit."
    return [Advice(PROFILE, why, str(case.command.without("--max-latency").setting("--profile")))]


def _scopes(case: Case) -> set[Scope]:
    result = case.result
    if result.generation:
        return {Scope.DECODER}
    if result.is_application or not case.latency:
        return set()
    if not result.pipeline:
        return {Scope.ENGINE}
    return {Scope.STEPS, Scope.ENGINE} if case.stage_share("engine") >= _MUCH else {Scope.STEPS}


def _tried(case: Case, command: Command) -> Result | None:
    """Returns the newest stored result of the advised command, on the same hardware and network."""

    def place(result: Result) -> object:
        return setup_of(result), result.workload.title, result.workload.net_sha256

    alike = [other for other in case.others if place(other) == place(case.result)]
    if case.result.engine.ranges:
        alike = [other for other in alike if other.batch == case.result.batch]
    same = [other for other in alike if (own := Command.parse(other.command)) and own.cell == command.cell]
    return max(same, key=lambda other: other.created, default=None)
