"""Works out the report's summary: each device's best cells, and head-to-head comparisons.

Only cells with no objection take part, but a precision's loss is shown however large it is.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from bench.core.errors import BenchError, did_you_mean
from bench.results import figures
from bench.results.cells import Cell, grouped, precision_rank, scores_on_one_set
from bench.results.conditions import unlike_in
from bench.results.odd_ones import odd_ones
from bench.results.schema import Metric
from bench.results.sizes import by_size
from bench.results.tasks import commonest, tasks_of

_USUAL_YARDSTICK = "alexnet"


@dataclass(frozen=True)
class Best:
    """The best cells on one device, at one task and size. A winner is None if no cell has that figure."""

    cells: list[Cell]
    latency: Cell | None
    throughput: Cell | None
    energy: Cell | None
    unlike: list[str]
    task: str | None = None
    odd_ones: list[str] = field(default_factory=list)  # `unlike`, with the cells that it concerns
    size: str | None = None

    @property
    def passing(self) -> int:
        return sum(cell.is_ranked for cell in self.cells)

    @property
    def subject(self) -> str:
        return f"{self.task} at {self.size}" if self.size else self.task or ""


def best_by_device(cells: Sequence[Cell]) -> list[Best]:
    """Ranks each device's cells at each of its tasks, the commonest first, and at each size."""
    task_of = tasks_of(cells)
    tasks = commonest(task_of[cell] for cell in cells if cell.is_ranked)
    found = []
    for own in grouped(cells, lambda cell: cell.setup).values():
        by_task = grouped((cell for cell in own if cell.is_ranked), task_of.__getitem__)
        found += [
            _best(own, ranked, task, size)
            for task in tasks
            if task in by_task
            for size, ranked in by_size(by_task[task]).items()
        ] or [_best(own, [], None, None)]
    return found


def _best(own: list[Cell], ranked: list[Cell], task: str | None, size: str | None) -> Best:
    metered = [cell for cell in ranked if cell.result.energy_per_item_mj]
    return Best(
        cells=own,
        latency=min(ranked, key=lambda cell: cell.latency, default=None),
        throughput=max(ranked, key=lambda cell: cell.result.timing.throughput or 0, default=None),
        energy=min(metered, key=lambda cell: cell.result.energy_per_item_mj or 0, default=None),
        unlike=unlike_in(cell.conditions for cell in ranked),
        task=task,
        odd_ones=odd_ones(ranked),
        size=size,
    )


@dataclass(frozen=True)
class Baseline:
    workload: str | None = None
    precision: str | None = None  # None means the widest precision that was run
    device: str | None = None


def choose_baseline(cells: Sequence[Cell], asked: Iterable[str]) -> Baseline:
    known = {
        "workload": [cell.net.name for cell in cells],
        "precision": [cell.result.precision for cell in cells],
        "device": [cell.setup.name for cell in cells],
    }
    chosen: dict[str, str] = {}
    for word in asked:
        found = [(kind, name) for kind in known for name in known[kind] if name.lower() == word.lower()]
        if not found:
            raise BenchError(
                f'--baseline is "{word}", which is no workload, precision or device of these results.'
                + (did_you_mean(word, (name for names in known.values() for name in names)) or " Name one.")
            )
        kind, name = min(found, key=lambda pair: pair[1] != word)
        if chosen.setdefault(kind, name) != name:
            raise BenchError(
                f'--baseline has two names of one kind, "{chosen[kind]}" and "{name}". Keep one.'
            )
    runs = Counter(cell.net.name for cell in reversed(cells) if cell.is_ranked)
    usual = _USUAL_YARDSTICK if _USUAL_YARDSTICK in runs else max(runs, key=runs.__getitem__, default=None)
    return Baseline(chosen.get("workload", usual), chosen.get("precision"), chosen.get("device"))


@dataclass(frozen=True)
class Duel:
    """A comparison of a cell with a baseline cell. Each gain is above 1 if `cell` does better than `base`."""

    cell: Cell
    base: Cell

    @property
    def speed_up(self) -> float:
        return self.base.latency / self.cell.latency

    @cached_property
    def gains(self) -> dict[str, float | None]:
        ours, theirs = self.cell.result, self.base.result
        pairs = {
            "size": (theirs.engine.bytes, ours.engine.bytes),
            "parameters": (theirs.workload.parameters, ours.workload.parameters),
            "macs": (theirs.workload.macs, ours.workload.macs),
            "energy": (theirs.energy_per_item_mj, ours.energy_per_item_mj),
        }
        ratios = {name: a / b if a and b else None for name, (a, b) in pairs.items()}
        return {"speed": self.speed_up, **ratios}

    @cached_property
    def metrics(self) -> dict[str, Metric]:
        """Returns the metrics that both cells have on the same data set, each with its change from `base`."""
        ours, theirs = (
            (data.by_name for data in sets) if (sets := scores_on_one_set(self.cell, self.base)) else ({}, {})
        )
        return {
            name: replace(own, change=own.value - theirs[name].value)
            for name, own in ours.items()
            if name in theirs
        }

    @cached_property
    def score(self) -> tuple[float | None, str]:
        """Returns the change in the main metric, as a number and as text."""
        for name, metric in self.metrics.items() if not self.top1 else ():
            return metric.change, f"{figures.score_change(metric.change, metric.unit)} {name}"
        return (self.top1[0], f"{self.top1[0]:+.1f} {self.top1[1]}") if self.top1 else (None, figures.MISSING)

    @cached_property
    def top1(self) -> tuple[float, str] | None:
        """Returns the gain in top-1 accuracy in percentage points, and whether it is measured or published.

        A measured accuracy is never compared with a published accuracy.
        """
        if measured := self.metrics.get("top1"):
            return measured.change or 0.0, "measured"
        first, second = self.cell.published, self.base.published
        if self.cell.net != self.base.net and first and second and first.set_name == second.set_name:
            return first.top1 - second.top1, "published"
        return None

    @cached_property
    def phrases(self) -> dict[str, str]:
        gains = self.gains
        return {
            "Speed": figures.times(gains["speed"], "faster", "slower"),
            "Engine": figures.times(gains["size"], "smaller", "larger"),
            "Parameters": figures.times(gains["parameters"], "fewer", "more"),
            "MACs": figures.times(gains["macs"], "fewer", "more"),
            "Energy": figures.times(gains["energy"], "less", "more"),
            "Top-1": self.score[1],
        }

    @cached_property
    def unlike(self) -> list[str]:
        return unlike_in([self.cell.conditions, self.base.conditions])


def workload_duels(cells: Sequence[Cell], name: str | None) -> list[Duel]:
    task_of = tasks_of(cells)
    return _duels(
        cells,
        lambda c: (c.setup, c.result.precision, c.result.batch, task_of[c]),
        lambda c: c.net.name == name,
    )


def device_duels(cells: Sequence[Cell], name: str | None) -> list[Duel]:
    return _duels(
        cells, lambda c: (c.net, c.result.precision, c.result.batch), lambda c: c.setup.name == name
    )


def precision_duels(cells: Sequence[Cell], precision: str | None) -> list[Duel]:
    ranked = [cell for cell in cells if cell.is_sound]
    duels = []
    for group in grouped(ranked, lambda c: (c.setup, c.net, c.result.batch)).values():
        yardstick = precision or min((cell.result.precision for cell in group), key=precision_rank)
        duels += _against([cell for cell in group if cell.result.precision == yardstick], group)
    return duels


def _duels(
    cells: Sequence[Cell], shared: Callable[[Cell], Hashable], is_base: Callable[[Cell], bool]
) -> list[Duel]:
    groups = grouped((cell for cell in cells if cell.is_ranked), shared).values()
    return _one_each([duel for group in groups for duel in _against(list(filter(is_base, group)), group)])


def _against(bases: list[Cell], group: list[Cell]) -> list[Duel]:
    """Pairs each other cell of the group with a base of the same size and build, or else the fastest."""
    return [
        Duel(
            cell,
            min(
                bases,
                key=lambda base: (base.net.dims != cell.net.dims, base.variant != cell.variant, base.latency),
            ),
        )
        for cell in group
        if bases and cell not in bases
    ]


def _one_each(duels: list[Duel]) -> list[Duel]:
    """Keeps one duel for each device, network and precision.

    It prefers the smallest batch, then a base of the same build variant, and then the fastest cell.
    """
    groups = grouped(duels, lambda d: (d.cell.setup, d.cell.net, precision_rank(d.cell.result.precision)))
    return [
        min(group, key=lambda d: (d.cell.result.batch, d.cell.variant != d.base.variant, d.cell.latency))
        for _, group in sorted(groups.items(), key=lambda pair: pair[0])
    ]
