"""Groups results into cells: one configuration on one device, however often it was run."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple, TypeVar

from bench.core.errors import spell_shape
from bench.results import figures
from bench.results.schema import (
    DEFAULT_METHODS,
    PRECISIONS,
    UNKNOWN,
    DataScores,
    PublishedFacts,
    Result,
)

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


class Setup(NamedTuple):
    """The same name on other hardware, or with another runtime, is another device. GPUs sort first."""

    is_cpu: bool
    name: str
    hardware: str
    runtime: str


class Net(NamedTuple):
    """The lightest sorts first."""

    macs: int
    name: str
    item: str  # the inputs' shapes, less the batch
    weights: str
    outputs: str
    values: str = ""  # a hash of the input values that the user gave
    content: str = ""  # a hash of its layers and weights, where a result has one


_Configuration = tuple[Setup, Net, int, int, str, tuple[str, ...]]


@dataclass(frozen=True, eq=False)
class Cell:
    history: list[Result]  # oldest first
    setup: Setup
    net: Net
    # Names, with what tells them from others of the same name.
    device: str
    workload: str
    published: PublishedFacts | None

    @property
    def result(self) -> Result:
        return self.history[-1]

    @property
    def latency(self) -> float:
        """0 if it has none."""
        return (self.result.status == "ok" and self.result.timing.median_ms) or 0

    @property
    def is_ranked(self) -> bool:
        return self.result.outcome == "pass" and self.latency > 0

    @cached_property
    def variant(self) -> tuple[str, ...]:
        return (*variant_of(self.result), *filter(None, [_power_mode(self.result)]))

    @property
    def precision(self) -> str:
        return ", ".join([self.result.precision, *self.variant])

    @property
    def title(self) -> str:
        return f"{self.workload} · {self.precision} · batch {self.result.batch}"

    def newest(self, has: Callable[[Result], object]) -> Result | None:
        """A later run without --data or --profile does not take those figures away."""
        graph = self.result.workload.graph_sha256
        runs = (r for r in reversed(self.history) if r.status == "ok" and r.workload.graph_sha256 == graph)
        return next(filter(has, runs), None)

    @property
    def scored(self) -> Result | None:
        return self.newest(lambda result: result.accuracy.data)


def scores_on_one_set(first: Cell, second: Cell) -> tuple[DataScores, DataScores] | None:
    ours, theirs = first.scored, second.scored
    if not (ours and theirs):
        return None
    is_one_recipe = ours.workload.preprocessing == theirs.workload.preprocessing
    sets = (filter(None, (side.accuracy.data, side.accuracy.held_out)) for side in (ours, theirs))
    return next(((a, b) for a, b in product(*sets) if _is_one_set(a, b, is_one_recipe)), None)


def _is_one_set(first: DataScores, second: DataScores, is_one_recipe: bool) -> bool:
    if first.items_sha256 and second.items_sha256:
        return first.items_sha256 == second.items_sha256
    # An older result has no hash of the files. Its tensors tell as much, if they were prepared alike.
    has_other_tensors = is_one_recipe and first.tensors_sha256 != second.tensors_sha256
    return (first.name, first.items) == (second.name, second.items) and not has_other_tensors


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def precision_rank(precision: str) -> int:
    return PRECISIONS.index(precision) if precision in PRECISIONS else len(PRECISIONS)


def setup_of(result: Result) -> Setup:
    device, backend = result.device, result.backend
    return Setup(
        device.kind in ("cpu", None), device.name, device.hardware, f"{backend.name} {backend.version}"
    )


def net_of(result: Result) -> Net:
    net = result.workload
    axes = net.batch_axes or {}
    item = ", ".join(
        spell_shape([size for axis, size in enumerate(shape) if axis != axes.get(name, 0)])
        for name, shape in net.inputs.items()
    )
    hashes = net.inputs_sha256 or "", net.net_sha256 or ""
    return Net(net.macs or 0, net.name, item, net.weights or "", ", ".join(net.outputs), *hashes)


def _unhashed(net: Net) -> Net:
    return net._replace(content="")


def variant_of(result: Result) -> list[str]:
    """What sets a build apart from the plain one at its precision."""
    words = []
    if result.effort != "default" and result.device.kind == "gpu":
        words.append(f"{result.effort} build")
    if result.keep_fp32:
        words.append(f"{figures.counted(len(result.keep_fp32), 'layer')} in fp32")
    words += (name if value is True else f"{name} {value}" for name, value in (result.options or {}).items())
    if (quantization := result.quantization) and quantization.method != DEFAULT_METHODS.get(result.precision):
        words.append("as stored" if quantization.source == "file" else f"by {quantization.method}")
    if quantization and quantization.kept_layers:
        words.append(f"{figures.counted(len(quantization.kept_layers), 'layer')} left out")
    return words


def cells_of(results: Iterable[Result]) -> list[Cell]:
    """By device, then from the lightest net, the smallest batch and the widest precision."""
    ordered = sorted(results, key=lambda result: result.created)
    groups = _by_configuration(ordered)
    devices = _labels({key[0] for key in groups}, _SETUP_MARKS)
    workloads = dict(_labels({key[1] for key in groups}, _NET_MARKS))
    for label, alike in grouped(list(workloads), workloads.__getitem__).items():
        workloads |= {net: f"{label} [{net.content[:8]}]" for net in alike if len(alike) > 1}
    # A figure published for a net holds for its results that do not carry it too.
    published = {_unhashed(net_of(r)): r.workload.published for r in ordered if r.workload.published}
    return [
        Cell(history, setup, net, devices[setup], workloads[net], published.get(_unhashed(net)))
        for (setup, net, *_), runs in sorted(groups.items(), key=lambda pair: pair[0])
        for history in _by_power(runs)
    ]


def _by_configuration(results: Sequence[Result]) -> dict[_Configuration, list[Result]]:
    """A run that ended early knows too little of its device or build, so other runs fill that in."""
    setups = {r.device.name: setup_of(r) for r in results if r.device.hardware != UNKNOWN}
    builds = {_request(r): _build(r) for r in results if r.status == "ok" and r.cell_sha256}
    # A result with no hash of its net goes with the first that has one.
    hashed = {_unhashed(net): net for net in map(net_of, reversed(results)) if net.content}

    def configuration(result: Result) -> _Configuration:
        setup, build = setup_of(result), _build(result)
        if result.device.hardware == UNKNOWN:
            setup = setups.get(setup.name, setup)
        if result.status != "ok" and not result.quantization:
            build = builds.get(_request(result), build)
        rank = precision_rank(result.precision)
        net = net_of(result)
        return setup, hashed.get(net, net), result.batch, rank, result.precision, build

    return grouped(results, configuration)


def _request(result: Result) -> Hashable:
    return result.device.name, result.precision, result.cell_sha256


def _build(result: Result) -> tuple[str, ...]:
    kept = result.quantization.kept_layers if result.quantization else []
    return (*variant_of(result), *kept, *(result.keep_fp32 or ()))


def _power_mode(result: Result) -> str | None:
    return result.telemetry.power_mode if result.telemetry else None


def _by_power(runs: Sequence[Result]) -> list[list[Result]]:
    """Each power mode is a cell. A failure records none, so it stands for them all."""
    failures = [index for index, result in enumerate(runs) if result.status != "ok"]
    past = failures[-1] + 1 if failures else 0
    modes = grouped(runs[past:], _power_mode)
    first, *others = list(modes.values()) or [[]]
    return [[*runs[:past], *first], *others]


_SETUP_MARKS: list[Callable[[Setup], str]] = [lambda s: s.hardware, lambda s: s.runtime]
_NET_MARKS: list[Callable[[Net], str]] = [
    lambda n: n.item,
    lambda n: n.weights,
    lambda n: n.outputs,
    lambda n: f"inputs {n.values[:8] or 'seeded'}",
    lambda n: f"{figures.scaled(n.macs)} MACs",
]
Named = TypeVar("Named", Setup, Net)


def _labels(things: set[Named], marks: Sequence[Callable[[Named], str]]) -> Mapping[Named, str]:
    labels = {}
    for name, namesakes in grouped(things, lambda thing: thing.name).items():
        telling = [mark for mark in marks if len(set(map(mark, namesakes))) > 1]
        for thing in namesakes:
            labels[thing] = f"{name} ({', '.join(mark(thing) for mark in telling)})" if telling else name
    return labels
