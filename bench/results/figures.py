"""The table of figures. To add a figure, add a row to `FIGURES`.

Columns, exports, limits, goals, the gate, history, plots and the page's picker all derive from it.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from bench.core import formats
from bench.core.errors import BenchError
from bench.results.schema import WIDE, Result, Timing

_MOST_SAMPLES = 20
Verdict = Literal["faster", "slower", "better", "worse", "same", "cannot tell"]
Reader = Callable[[Result], float | None]


def spread_of_fastest_samples(samples_ms: Iterable[float]) -> float:
    """Returns the relative spread of the quickest 5% of the samples, or of the quickest 20 if that is fewer.

    Undisturbed samples crowd at the least time that the work can take. Disturbed ones thin out instead, so a
    wide gap means that the least time has not been seen.
    """
    ordered = sorted(samples_ms)
    if not ordered or not ordered[0]:
        return 0
    return ordered[min(len(ordered) // 20, _MOST_SAMPLES)] / ordered[0] - 1


@dataclass(frozen=True, kw_only=True)
class Figure:
    name: str  # as --by, --goal and --on take it. Its limit is --max-NAME, or --min-NAME if higher is better
    noun: str  # as in "its latency is 3 ms"
    meaning: str  # for help texts and the titles of axes
    heading: str  # of its column
    unit: str
    path: str  # where it is in a result, as `Result.at` takes it
    interval_path: str | None = None  # where its 95% interval is
    is_higher_better: bool = False
    is_speed: bool = True  # whether a change is "faster" or "slower", rather than "better" or "worse"
    is_size: bool = False  # a size is stored in bytes, has the unit MB, and does not vary within a run
    is_share: bool = False  # a share is stored as a fraction, and has the unit %
    is_goal: bool = True  # whether `pick` ranks by it, `tune` searches for it and summaries show it
    is_always_shown: bool = False  # otherwise it appears only beside results that have it
    is_detail: bool = False  # a detail has a chart and a limit, but no column in the report's tables
    is_of_pipeline: bool = False  # whether it is of the whole job, and so never competes with an engine's
    counterpart: "Figure | None" = None  # what a model that generates has in place of this figure
    gains_from_batches: bool = False  # whether `tune` tries larger batches for it
    # The relative variation between processes, which the interval of a single run does not include.
    # On an H100 speeds differ by up to 0.33%. A shared CPU drifts by 8% from one minute to the next.
    gpu_noise: float = 0.005
    cpu_noise: float = 0.1
    # The rest replace a default, which suits most figures.
    spell: Callable[[Result], str] | None = None  # prints it, without the unit
    regression: str = ""  # words a regression, with {} for the percentage
    missing: str = ""  # says why a result lacks it
    undisturbed: Reader | None = None  # what the gate prefers to compare, if both results have that
    fallback: Reader | None = None  # what the gate compares if a result lacks the figure
    tuned: Reader | None = None  # what `tune` ranks by

    def value(self, result: Result) -> float | None:
        stored: float | None = result.at(self.path)
        if stored is None or self.for_result(result) is not self:
            return None
        if result.is_application and not self.is_of_pipeline:
            return None
        if self.is_share:
            return 100 * stored
        return _megabytes(stored) if self.is_size else stored

    def for_result(self, result: Result) -> "Figure":
        return self.counterpart if self.counterpart and result.workload.generates else self

    def interval(self, result: Result) -> list[float] | None:
        return result.at(self.interval_path) if self.interval_path else None

    def wide_interval(self, result: Result) -> Sequence[float] | None:
        """Returns the interval if it is so wide that the value alone would mislead."""
        if self is LATENCY:
            return result.timing.wide_interval_ms
        ends, value = self.interval(result), self.value(result)
        return ends if ends and value and max(ends) - min(ends) > 2 * WIDE * value else None

    def number(self, result: Result) -> str:
        return self.spell(result) if self.spell else formats.significant(self.value(result))

    def text(self, result: Result) -> str:
        return self.number(result) + self.suffix

    def table_text(self, result: Result) -> str:
        """Sizes span too many powers of ten for one unit, so each has its own."""
        return formats.scaled(result.at(self.path), "B") if self.is_size else self.number(result)

    @property
    def suffix(self) -> str:
        return formats.unit_suffix(self.unit)

    @property
    def key(self) -> str:
        """Its name in CSV and JSON, which hold the value as it is stored."""
        return self.path.removeprefix("timing.").removeprefix("engine.").replace(".", "_")

    @property
    def why_missing(self) -> str:
        return self.missing or f"its {self.noun} was not measured"

    def hint(self, flag: str, results: Iterable[Result]) -> str:
        if self.is_of_pipeline and not any(result.pipeline for result in results):
            return "`bench run --pipeline --data DIR` times a pipeline."
        return self.instead(flag) if any(result.workload.generates for result in results) else ""

    def instead(self, flag: str) -> str:
        """Returns a sentence that names what to ask of a model that generates, if it lacks this figure."""
        if not self.counterpart:
            return ""
        return f"A model that generates has no figure for {self.noun}. Use {flag} {self.counterpart.name}."

    def shortfall(self, value: float, target: float) -> float:
        """Returns by how much a value is worse than a target."""
        return target - value if self.is_higher_better else value - target

    def noise(self, is_on_a_cpu: bool) -> float:
        return self.cpu_noise if is_on_a_cpu else self.gpu_noise

    def verdict(self, has_risen: bool) -> Verdict:
        if has_risen == self.is_higher_better:
            return "faster" if self.is_speed else "better"
        return "slower" if self.is_speed else "worse"

    def worded_regression(self, percent: float) -> str:
        usual = f"its {self.noun} is {{}}% {'lower' if self.is_higher_better else 'higher'}"
        return (self.regression or usual).format(f"{abs(percent):.1f}")

    def tuned_value(self, result: Result) -> float | None:
        return self.tuned(result) if self.tuned else self.value(result)

    def gain(self, result: Result, over: Result) -> float:
        """Returns how many times better `tune` finds a result than another, or 0 if it lacks the figure."""
        ours, theirs = self.tuned_value(result), self.tuned_value(over)
        if not (ours and theirs):
            return math.inf if ours else 0
        return ours / theirs if self.is_higher_better else theirs / ours


def spell_latency(timing: Timing) -> str:
    """Formats the median latency, followed by its confidence interval if that interval is wide."""
    median, interval = formats.significant(timing.median_ms), formats.span(timing.wide_interval_ms)
    return f"{median} ({interval})" if interval else median


def _spell_tokens(result: Result) -> str:
    rate, interval = formats.significant(TOKENS.value(result)), formats.span(TOKENS.wide_interval(result))
    return f"{rate} ({interval})" if interval else rate


def _undisturbed_ms(result: Result) -> float | None:
    """Returns the time of the fastest samples, or None unless the result was timed in several processes.

    Other work on a CPU only adds time. It can double the median for minutes, but a moment of quiet is enough
    to put this low percentile right.
    """
    timing = result.timing
    if not (timing.process_medians_ms and timing.samples_ms):
        return None
    return sorted(timing.samples_ms)[len(timing.samples_ms) // 100]


def _undisturbed_throughput(result: Result) -> float | None:
    ms = _undisturbed_ms(result)
    return 1000 * result.batch / ms if ms else None


def _throughput_with_streams(result: Result) -> float | None:
    return max([result.timing.throughput or 0, *(found.throughput for found in result.streams or ())]) or None


def _megabytes(count: float | None) -> float | None:
    return count / 1e6 if count else None


TOKENS = Figure(
    name="tokens",
    noun="generation speed",
    meaning="speed of generating after the first token",
    heading="Tokens/s",
    unit="tokens/s",
    path="generation.tokens_per_second",
    interval_path="generation.tokens_per_second_interval",
    is_higher_better=True,
    spell=_spell_tokens,
    regression="it generates {}% fewer tokens a second",
    missing="it generates no tokens",
)
FIRST_TOKEN = Figure(
    name="first-token",
    noun="time to the first token",
    meaning="time to the first token",
    heading="First token ms",
    unit="ms",
    path="generation.first_token_ms",
    interval_path="generation.first_token_interval_ms",
    regression="its first token takes {}% longer",
    missing="it generates no tokens",
)
TOKEN_ENERGY = Figure(
    name="token-energy",
    noun="energy for a token",
    meaning="energy for one generated token",
    heading="mJ/token",
    unit="mJ/token",
    path="generation.token_energy_mj",
    is_speed=False,
    gpu_noise=0.03,
    regression="it takes {}% more energy",
)
REALTIME = Figure(
    name="realtime",
    noun="real-time factor",
    meaning="sound transcribed in each second",
    heading="Real-time factor",
    unit="s/s",
    path="timing.realtime_factor",
    is_higher_better=True,
    missing="it transcribes no sound",
)
LATENCY = Figure(
    name="latency",
    noun="latency",
    meaning="median latency of one batch",
    heading="Latency ms",
    unit="ms",
    path="timing.median_ms",
    interval_path="timing.interval_ms",
    is_always_shown=True,
    spell=lambda result: spell_latency(result.timing),
    regression="it takes {}% longer",
    undisturbed=_undisturbed_ms,
)
THROUGHPUT = Figure(
    name="throughput",
    noun="throughput",
    meaning="throughput",
    heading="Items/s",
    unit="items/s",
    path="timing.throughput",
    is_higher_better=True,
    is_always_shown=True,
    counterpart=TOKENS,
    gains_from_batches=True,
    undisturbed=_undisturbed_throughput,
    tuned=_throughput_with_streams,
)
ENERGY = Figure(
    name="energy",
    noun="energy",
    meaning="energy for one item",
    heading="mJ/item",
    unit="mJ/item",
    path="energy_per_item_mj",
    is_speed=False,
    is_always_shown=True,
    counterpart=TOKEN_ENERGY,
    gains_from_batches=True,
    gpu_noise=0.03,  # on an H100 it differs by up to 2.5%
    regression="it takes {}% more energy",
)
MEMORY = Figure(
    name="memory",
    noun="memory",
    meaning="memory that the engine needs",
    heading="Memory",
    unit="MB",
    path="engine.memory_bytes",
    is_speed=False,
    is_size=True,
    is_goal=False,
    is_always_shown=True,
    gpu_noise=0.0,
    cpu_noise=0.05,
    regression="it takes {}% more memory",
    fallback=lambda result: _megabytes(result.at("telemetry.memory_used_bytes")),
)
_NO_PIPELINE = "it was not run with --pipeline"
PIPELINE = Figure(
    name="pipeline",
    noun="pipeline latency",
    meaning="median time of one batch from its bytes to the answer",
    heading="Pipeline ms",
    unit="ms",
    path="pipeline.median_ms",
    interval_path="pipeline.interval_ms",
    is_of_pipeline=True,
    gpu_noise=0.1,  # most of its stages run on the CPU
    regression="its pipeline takes {}% longer",
    missing=_NO_PIPELINE,
)
PIPELINE_THROUGHPUT = Figure(
    name="pipeline-throughput",
    noun="pipeline throughput",
    meaning="pipeline's throughput with one stage after another",
    heading="Pipeline items/s",
    unit="items/s",
    path="pipeline.items_per_second",
    is_higher_better=True,
    is_of_pipeline=True,
    is_detail=True,
    gains_from_batches=True,
    gpu_noise=0.1,
    missing=_NO_PIPELINE,
)
OVERLAPPED = Figure(
    name="overlapped",
    noun="overlapped throughput",
    meaning="pipeline's throughput with the stages overlapped",
    heading="Overlapped items/s",
    unit="items/s",
    path="pipeline.overlapped_items_per_second",
    is_higher_better=True,
    is_of_pipeline=True,
    is_detail=True,
    gains_from_batches=True,
    gpu_noise=0.1,
    missing="it was not timed as a pipeline with its stages overlapped",
)
SWITCH = Figure(
    name="switch",
    noun="cost of a change of size",
    meaning="time that a change of size adds to an inference",
    heading="Switch ms",
    unit="ms",
    path="timing.switch_ms",
    is_goal=False,
    is_detail=True,
    # It is the difference of two medians, and often a small one.
    gpu_noise=0.5,
    cpu_noise=1.0,
    missing="its engine takes only one size",
)
# The figure that takes the place of each of an engine's when --pipeline is given.
OF_THE_PIPELINE = {LATENCY.name: PIPELINE.name, THROUGHPUT.name: PIPELINE_THROUGHPUT.name}
FIGURES = [
    LATENCY,
    THROUGHPUT,
    ENERGY,
    MEMORY,
    TOKENS,
    FIRST_TOKEN,
    TOKEN_ENERGY,
    REALTIME,
    PIPELINE,
    PIPELINE_THROUGHPUT,
    OVERLAPPED,
    Figure(
        name="pipeline-p99",
        noun="pipeline p99",
        meaning="99th percentile of a pipeline's latency",
        heading="Pipeline p99 ms",
        unit="ms",
        path="pipeline.p99_ms",
        is_of_pipeline=True,
        is_goal=False,
        is_detail=True,
        gpu_noise=0.25,
        cpu_noise=0.25,
        missing=_NO_PIPELINE,
    ),
    SWITCH,
    Figure(
        name="prompt-speed",
        noun="prompt speed",
        meaning="speed of reading the prompt",
        heading="Prompt tokens/s",
        unit="tokens/s",
        path="generation.prompt_tokens_per_second",
        is_higher_better=True,
        is_goal=False,
        is_detail=True,
    ),
    Figure(
        name="slowest-token",
        noun="p99 token time",
        meaning="99th percentile of the time for one token",
        heading="p99 token ms",
        unit="ms",
        path="generation.p99_token_ms",
        is_goal=False,
        is_detail=True,
    ),
    Figure(
        name="bandwidth",
        noun="share of the bandwidth",
        meaning="share of the memory's bandwidth that generating uses",
        heading="Bandwidth %",
        unit="%",
        path="generation.bandwidth_share",
        is_higher_better=True,
        is_speed=False,
        is_share=True,
        is_goal=False,
        is_detail=True,
    ),
]


def figure_names() -> str:
    return ", ".join(figure.name for figure in FIGURES)


def goals() -> dict[str, Figure]:
    return {figure.name: figure for figure in FIGURES if figure.is_goal}


def figures_in(results: Sequence[Result]) -> list[Figure]:
    """Returns the figures to show beside these results. Those that generating is known by come first."""
    found = [f for f in FIGURES if f.is_always_shown or any(f.value(one) is not None for one in results)]
    if speed_of(*results) is TOKENS:
        found = [figure for figure in found if not figure.counterpart]
    return sorted(found, key=lambda figure: figure is not TOKENS and figure is not FIRST_TOKEN)


def speed_of(*results: Result) -> Figure:
    """Returns the figure that stands for speed where the user has named none."""
    if results and all(result.is_application for result in results):
        return PIPELINE
    return TOKENS if results and all(result.workload.generates for result in results) else LATENCY


def whole_speed_of(*results: Result) -> Figure:
    """As `speed_of`, but a pipeline stands for itself and not for its engine."""
    return PIPELINE if results and all(result.is_pipeline for result in results) else speed_of(*results)


def find_figure(name: str, flag: str = "--on") -> Figure:
    known = {figure.name: figure for figure in FIGURES}
    if name.lower() not in known:
        raise BenchError(f'{flag} is "{name}". Choose from {", ".join(known)}.')
    return known[name.lower()]
