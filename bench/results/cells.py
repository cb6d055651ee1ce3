"""Groups stored results by cell, so that all the results of one cell are held in one `StoredCell`."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import TypeVar

from bench.core import formats
from bench.core.errors import counted
from bench.core.options import PRECISIONS
from bench.core.sizes import NEW_TOKENS, PROMPT_TOKENS, spell_sizes, with_sizes
from bench.results.conditions import Conditions, conditions
from bench.results.evidence import Evidence, Records, evidence_for
from bench.results.figures import LATENCY, PIPELINE, Figure, speed_of
from bench.results.identity import Net, Setup, is_one_set, is_replaced, net_of, setup_of
from bench.results.schema import DEFAULT_METHODS, SEEDED, UNKNOWN, DataScores, PublishedFacts, Result

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

_IN_A_PIPELINE = "in a pipeline"
_Configuration = tuple[Setup, Net, int, int, str, tuple[str, ...]]


@dataclass(frozen=True, eq=False)
class StoredCell:
    """Holds all the stored results of one cell."""

    history: list[Result]  # oldest first
    setup: Setup
    net: Net
    # Display names, with any details needed to tell apart devices or workloads that share a name.
    device: str
    workload: str
    published: PublishedFacts | None
    records: Records  # all the results that it came with
    has_rival_threads: bool = False  # whether its net also ran there with another number of threads
    is_replaced: bool = False  # whether a newer version of its network has been run

    @property
    def result(self) -> Result:
        return self.history[-1]

    @cached_property
    def latency(self) -> float:
        """Returns the newest result's median latency in ms, or 0 if that result is not ok or has none."""
        figure = PIPELINE if self.result.is_application else LATENCY
        return (figure.value(self.result) or 0) if self.result.status == "ok" else 0

    @property
    def speed(self) -> Figure:
        return speed_of(self.result)

    @property
    def tokens(self) -> tuple[int, ...]:
        """The lengths of its prompt and its answer, if it generates. Speeds compare only at equal ones."""
        dims = dict(self.net.dims) if self.result.workload.generates else {}
        return tuple(dims[name] for name in (PROMPT_TOKENS, NEW_TOKENS) if name in dims)

    @property
    def token_size(self) -> str:
        return f"{'+'.join(map(str, self.tokens))} tokens" if self.tokens else ""

    @property
    def slowness(self) -> float:
        """Puts the fastest first, among cells that do the same work."""
        return self.speed.shortfall(self.speed.value(self.result) or 0, 0)

    @cached_property
    def sorted_samples_ms(self) -> list[float]:
        return sorted(self.result.timing.samples_ms)

    @cached_property
    def conditions(self) -> Conditions:
        return conditions(self.result)

    @cached_property
    def evidence(self) -> Evidence:
        return evidence_for(self.result, self.records)

    @cached_property
    def is_sound(self) -> bool:
        """Whether it has a timing and no fault. It may still lose too much to be chosen."""
        return self.latency > 0 and not self.evidence.faults

    @cached_property
    def is_ranked(self) -> bool:
        """Whether it may be named as the best, when the user has set no limits."""
        return self.latency > 0 and not (self.evidence.objections() or self.is_replaced)

    @property
    def is_seeded(self) -> bool:
        return self.result.workload.is_seeded

    @property
    def marked_workload(self) -> str:
        """The workload's name for a table, which says so if its weights are seeded."""
        is_unmarked = self.is_seeded and SEEDED not in self.workload.removeprefix(self.net.name)
        return f"{self.workload} ({SEEDED})" if is_unmarked else self.workload

    @cached_property
    def standing(self) -> str:
        """Returns its outcome or, if it passed but is not ranked, a word or two on why."""
        if self.result.outcome != "pass":
            return self.result.outcome
        if objections := self.evidence.objections():
            return objections[0].label
        return "replaced" if self.is_replaced else "pass"

    @cached_property
    def variant(self) -> tuple[str, ...]:
        words, mode = variant_of(self.result), self.result.at("telemetry.power_mode")
        return (*words, mode) if mode else tuple(words)

    @property
    def build(self) -> tuple[str, ...]:
        """The variant without the threads, which are a variant only where they are not the default."""
        return tuple(word for word in self.variant if word != _threads(self.result))

    @property
    def engine(self) -> Hashable:
        """What a pipeline's cell shares with the plain cell of the same engine."""
        words = tuple(word for word in self.variant if word != _IN_A_PIPELINE)
        return self.setup, self.net, self.result.batch, self.result.precision, words

    @cached_property
    def precision(self) -> str:
        threads = [_threads(self.result)] if self.has_rival_threads and self.result.thread_count else []
        return ", ".join(dict.fromkeys([self.result.precision, *self.variant, *threads]))

    @cached_property
    def title(self) -> str:
        return f"{self.workload} · {self.precision} · batch {self.result.batch}"

    @property
    def full_title(self) -> str:
        return f"{self.title} on {self.device}"

    @property
    def marked_title(self) -> str:
        return self.marked_workload + self.title.removeprefix(self.workload)

    def newest(self, has: Callable[[Result], object]) -> Result | None:
        """Returns the newest ok result of the current graph for which `has` is true.

        This keeps the scores and layer times of an earlier run when a later run omits --data or --profile.
        """
        return next(filter(has, self.current_runs), None)

    @property
    def current_runs(self) -> list[Result]:
        """Returns the ok results of the current graph, newest first."""
        graph = self.result.workload.graph_sha256
        return [r for r in reversed(self.history) if r.status == "ok" and r.workload.graph_sha256 == graph]

    @property
    def scored(self) -> Result | None:
        return self.newest(lambda result: result.accuracy.data)

    @cached_property
    def why_faster_than_scored(self) -> str | None:
        """The results of a range share one score, which a size below that of its items has not earned."""
        data, dims = self.scored and self.scored.accuracy.data, dict(self.net.dims)
        largest = (data and data.largest_sizes) or {}
        if past := {name: size for name, size in largest.items() if size > dims.get(name, size)}:
            sizes = ", ".join(spell_sizes(past))
            return f"its score is of items up to {sizes}, and it was timed on smaller ones"
        return None


def scores_on_one_set(first: StoredCell, second: StoredCell) -> tuple[DataScores, DataScores] | None:
    ours, theirs = first.scored, second.scored
    if not (ours and theirs):
        return None
    is_one_recipe = ours.workload.preprocessing == theirs.workload.preprocessing
    pairs = product(ours.accuracy.score_sets, theirs.accuracy.score_sets)
    return next(((a, b) for a, b in pairs if is_one_set(a, b, is_one_recipe)), None)


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def precision_rank(precision: str) -> int:
    return PRECISIONS.index(precision) if precision in PRECISIONS else len(PRECISIONS)


def _unhashed(net: Net) -> Net:
    return net._replace(content="")


def variant_of(result: Result) -> list[str]:
    """Returns phrases that say how the result's build differs from the default build at its precision."""
    words = []
    if result.effort != "default" and not result.device.is_cpu:
        words.append(f"{result.effort} build")
    if result.keep_fp32:
        words.append(f"{counted(len(result.keep_fp32), 'layer')} in fp32")
    options = dict(result.options or {})
    if options.pop("in_engine", None):
        words.append(f"{' and '.join(result.steps_in_engine)} in the engine")
    if options.pop("fast_resize", None):
        words.append("fast resize")
    words += (name if value is True else f"{name} {value}" for name, value in options.items())
    quantization = result.quantization
    # A scheme for the weights alone is either its runtime's default or among the options.
    if (
        quantization
        and quantization.source != "weights"
        and quantization.method != DEFAULT_METHODS.get(result.precision)
    ):
        words.append("as stored" if quantization.source == "file" else f"by {quantization.method}")
    if quantization and quantization.without:
        words.append(f"without {' and '.join(quantization.without)}")
    if quantization and quantization.kept_layers:
        words.append(f"{counted(len(quantization.kept_layers), 'layer')} left out")
    if result.threads and result.threads != result.backend.details.get("threads"):
        words.append(_threads(result))
    if result.engine.built_elsewhere:
        words.append(f"from {result.engine.built_elsewhere}")
    return words + use_of(result)


def use_of(result: Result) -> list[str]:
    """Returns the phrases of a variant that name its ranges, and say whether it ran in a pipeline."""
    ranges = (result.engine.ranges or {}).items()
    spans = " and ".join(f"{name} {'..'.join(map(str, sizes))}" for name, sizes in sorted(ranges))
    words = [f"for {spans}"] if spans else []
    if result.is_pipeline:
        words.append("whole pipeline" if result.is_application else _IN_A_PIPELINE)
    return words


def _threads(result: Result) -> str:
    return counted(result.thread_count, "thread") if result.thread_count else ""


def cells_of(results: Iterable[Result], among: Sequence[Result] = ()) -> list[StoredCell]:
    """Groups results into cells, sorted by device, then by MACs, batch size and precision, widest first.

    If the results are a selection, `among` has all of them, since the others are evidence too.
    """
    ordered = sorted(results, key=lambda result: result.created)
    everything = sorted(among, key=lambda result: result.created) or ordered
    records = Records(everything)
    namesakes = grouped((result.workload for result in everything), lambda net: (net.name, net.weights))
    groups = _by_configuration(ordered)
    devices = _labels({key[0] for key in groups}, _SETUP_MARKS, lambda setup: setup.name)
    workloads = _labels({key[1] for key in groups}, _NET_MARKS, lambda n: with_sizes(n.name, dict(n.dims)))
    for label, alike in grouped(list(workloads), workloads.__getitem__).items():
        workloads |= {net: f"{label} [{net.content[:8]}]" for net in alike if len(alike) > 1}
    # A network's published accuracy also applies to its results that do not record that accuracy.
    published = {_unhashed(net_of(r)): r.workload.published for r in ordered if r.workload.published}
    counts = {
        key: {result.thread_count for result in own} - {None}
        for key, own in grouped(ordered, lambda result: (setup_of(result), result.workload.name)).items()
    }
    return [
        StoredCell(
            history=history,
            setup=setup,
            net=net,
            device=devices[setup],
            workload=workloads[net],
            published=None if history[-1].is_quantized else published.get(_unhashed(net)),
            records=records,
            has_rival_threads=len(counts.get((setup, net.name), ())) > 1,
            is_replaced=is_replaced(history[-1].workload, namesakes[net.name, history[-1].workload.weights]),
        )
        for (setup, net, *_), runs in sorted(groups.items(), key=_order)
        for history in _by_power(runs)
    ]


def _order(group: tuple[_Configuration, list[Result]]) -> tuple[object, ...]:
    (*configuration, build), runs = group
    return *configuration, runs[-1].thread_count or 0, build


def _by_configuration(results: Sequence[Result]) -> dict[_Configuration, list[Result]]:
    """Groups results by device, network, batch size, precision and build options.

    A run that ended early may lack details of its device or build, so those are taken from other runs.
    """
    setups = {r.device.name: setup_of(r) for r in results if r.device.hardware != UNKNOWN}
    builds = {_request(r): _build(r) for r in results if r.status == "ok" and r.cell_sha256}
    # A result with no hash of its network is grouped with the earliest matching result that has a hash.
    nets = {id(result): net_of(result) for result in results}
    hashed = {_unhashed(net): net for net in reversed(nets.values()) if net.content}

    def configuration(result: Result) -> _Configuration:
        setup, build = setup_of(result), _build(result)
        if result.device.hardware == UNKNOWN:
            setup = setups.get(setup.name, setup)
        if result.status != "ok" and not result.quantization:
            build = builds.get(_request(result), build)
        rank = precision_rank(result.precision)
        net = nets[id(result)]
        return setup, hashed.get(net, net), result.batch, rank, result.precision, build

    return grouped(results, configuration)


def _request(result: Result) -> Hashable:
    return result.device.name, result.precision, result.cell_sha256


def _build(result: Result) -> tuple[str, ...]:
    kept = result.quantization.kept_layers if result.quantization else []
    return (*variant_of(result), *kept, *(result.keep_fp32 or ()))


def _by_power(runs: Sequence[Result]) -> list[list[Result]]:
    """Splits the results of one configuration into a separate history for each power mode.

    A failure records no power mode, so it supersedes the earlier results of every mode. Only the results
    after the last failure are split.
    """
    failures = [index for index, result in enumerate(runs) if result.status != "ok"]
    past = failures[-1] + 1 if failures else 0
    modes = grouped(runs[past:], lambda result: result.at("telemetry.power_mode"))
    first, *others = list(modes.values()) or [[]]
    return [[*runs[:past], *first], *others]


_SETUP_MARKS: list[Callable[[Setup], str]] = [lambda s: s.hardware, lambda s: s.runtime]
_NET_MARKS: list[Callable[[Net], str]] = [
    lambda n: n.item,
    lambda n: n.weights,
    lambda n: n.outputs,
    lambda n: f"inputs {n.values[:8] or 'seeded'}",
    lambda n: f"{formats.scaled(n.macs)} MACs",
]


def _labels(things: set[T], marks: Sequence[Callable[[T], str]], name_of: Callable[[T], str]) -> dict[T, str]:
    labels = {}
    for name, namesakes in grouped(things, name_of).items():
        telling = [mark for mark in marks if len(set(map(mark, namesakes))) > 1]
        for thing in namesakes:
            labels[thing] = f"{name} ({', '.join(mark(thing) for mark in telling)})" if telling else name
    return labels
