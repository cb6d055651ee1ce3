"""Implements `bench tune`."""

import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from bench.calibration.request import Calibration
from bench.core.declaring import distinct, from_keywords
from bench.core.errors import BenchError
from bench.core.options import QUANTIZED
from bench.devices.connection import Description
from bench.devices.pipe import Cancelled
from bench.results.objections import SEEDED_NOTE, how_to_train
from bench.results.schema import Result
from bench.results.store import load_results, prepare_folder
from bench.running.observer import Observer
from bench.running.plan import Cell
from bench.running.request import Request
from bench.running.runner import Workloads, planned_cells, request_of
from bench.tuning.goals import GOALS, Aim, Judge
from bench.tuning.search import LEAST_GAIN, Search, Trial
from bench.tuning.space import Space
from bench.tuning.trials import Trials

_STREAMS = (2, 4)
# The time to keep for measuring the winner and the default in full, as a multiple of the longest trial's.
_RESERVE = 3
_MAX_RESERVED_SHARE = 0.5
_NEEDS_DATA = (
    "INT8 and fp8 were not tried, as trained weights need real data for them. Add --data or --calibration."
)
_LEFT_OUT = (
    "Some engines passed their check but were left out. --max-drop or --min-score sets the loss to accept."
)
_WAS_LUCK = "The best trial did not keep its gain when it was measured again, so the default stands."


@dataclass(frozen=True)
class Tuning:
    goal: str
    best: Result | None  # None if no engine passed
    default: Result | None
    tried: list[Result]
    ended: Literal["complete", "budget", "interrupted"]
    objections: list[str | None]  # for each of `tried`, why it could not compete
    notes: list[str] = field(default_factory=list)

    @property
    def gain(self) -> float | None:
        """How many times better the best is than the default, if both have a figure."""
        goal = GOALS[self.goal]
        if not (self.best and self.default and goal.figure(self.default)):
            return None
        return goal.gain(self.best, self.default)

    def to_dict(self) -> dict[str, Any]:
        return {
            "goal": self.goal,
            "best": self.best and self.best.to_dict(),
            "default": self.default and self.default.to_dict(),
            "gain": self.gain,
            "command": self.best and self.best.command,
            "ended": self.ended,
            "notes": self.notes,
            "tried": [result.to_dict() for result in self.tried],
        }


def tune(
    workload: Workloads,
    *,
    device: str | None = None,
    goal: str = "latency",
    budget: float | None = None,
    max_drop: float | None = None,
    min_score: float | None = None,
    precisions: str | Iterable[str] = (),
    observer: Observer | None = None,
    **keywords: Any,
) -> Tuning:
    """Searches for a workload's best engine on one device, as `bench tune` does.

    The other keywords are those of `run`. Ctrl-C ends the search, and the best so far is returned.
    """
    started, observer = time.monotonic(), observer or Observer()
    aim = from_keywords(Aim, {"goal": goal, "budget": budget, "max_drop": max_drop, "min_score": min_score})
    request, cells = _planned(workload, aim, distinct(precisions), keywords | {"devices": device or ()})
    notes: list[str] = []
    ended: Literal["complete", "budget", "interrupted"] = "budget"
    with ExitStack() as stack:
        trials = Trials(stack, cells[0].device, request, observer, aim.max_drop)
        prepare_folder(request.out)
        own_net = cells[0].workload.net_sha256
        stored = load_results(request.out, on_skip=lambda message: None)
        judge = Judge(
            aim, [one for one in stored if one.workload.net_sha256 in (own_net, None)], trials.results
        )
        default = _default(cells, aim, trials.found)
        calibration = _calibration(cells, request, trials.found, notes)
        search = Search(
            Space(default, request, trials.found, GOALS[aim.goal], calibration), judge, trials.briefly
        )
        try:
            with suppress(Cancelled):
                _require_a_figure(search.start(), aim)
                reserve = min(_RESERVE * trials.timing_seconds, _MAX_RESERVED_SHARE * aim.seconds)
                trials.stop_at(started + aim.seconds - reserve)
                search.climb()
                ended = "complete"
        except KeyboardInterrupt:
            ended = "interrupted"
    tried, (best, base) = (
        trials.results,
        (one.result if one else None for one in (search.best, search.default)),
    )
    if search.best and search.default and ended != "interrupted":
        try:
            with ExitStack() as stack:
                (trials := Trials(stack, default.device, request, observer, aim.max_drop)).results = tried
                best, base = _confirmed(trials, search.best, search.default, judge, notes)
        except KeyboardInterrupt:
            ended = "interrupted"
    objections = list(map(judge.objection, tried))
    if any(result.outcome == "pass" and why for result, why in zip(tried, objections, strict=True)):
        notes.append(_LEFT_OUT)
    if best and best.workload.is_seeded:
        notes.append(f"{SEEDED_NOTE} {how_to_train(best)}")
    return Tuning(aim.goal, best, base, tried, ended, objections, notes)


def _planned(
    workload: Workloads, aim: Aim, precisions: tuple[str, ...], keywords: dict[str, Any]
) -> tuple[Request, list[Cell]]:
    # With no precision given, the flags that only narrower ones take are still allowed.
    request = request_of(precisions or ("fp32", "fp16", "int8"), **keywords)
    for flag, limit in (("--max-drop", aim.max_drop), ("--min-score", aim.min_score)):
        if limit is not None and not request.data:
            raise BenchError(f"{flag} limits the score on real data. Add --data.")
    if request.extras.max_latency_ms or request.extras.builds > 1:
        raise BenchError("--max-latency and --builds belong to `bench run`. Leave them out.")
    request, planned = planned_cells(request, workload)
    cells = list(planned)
    if len({(id(cell.workload), cell.device) for cell in cells}) != 1:
        raise BenchError(
            "One workload is tuned at a time, on one device. Give one, and one value for each --dim."
        )
    if engine := cells[0].workload.engine:
        raise BenchError(f"{engine.path}: it is already built. Tune the net that it was built from.")
    return replace(request, names_no_precision=not precisions), cells


def _default(cells: list[Cell], aim: Aim, found: Description) -> Cell:
    cell = next((cell for cell in cells if not cell.why_unsupported(found)), cells[0])
    if reason := cell.why_unsupported(found):
        raise BenchError(f'Device "{cell.device.name}": {reason}. Choose another precision or device.')
    if aim.goal == "throughput" and found.has_streams and not cell.extras.streams:
        cell = replace(cell, extras=replace(cell.extras, streams=_STREAMS))
    return cell.fitted_to(found)


def _calibration(
    cells: list[Cell], request: Request, found: Description, notes: list[str]
) -> Calibration | None:
    """A trained network that is calibrated on noise could only be unchecked, so it is not worth a trial."""
    calibration = cells[0].others_calibration
    is_blind = calibration and not (calibration.workload.is_seeded or calibration.is_from_data)
    if is_blind and request.names_no_precision:
        notes += [_NEEDS_DATA] * any(precision in found.precisions for precision in QUANTIZED)
        return None
    return calibration


def _require_a_figure(result: Result, aim: Aim) -> None:
    if result.status == "ok" and not GOALS[aim.goal].figure(result):
        raise BenchError(
            f'Device "{result.device.name}" has no power sensor that can be read, so energy cannot be tuned. '
            "See `bench doctor`, or use --goal throughput, which usually saves energy too."
        )


def _confirmed(
    trials: Trials, winner: Trial, default: Trial, judge: Judge, notes: list[str]
) -> tuple[Result | None, Result]:
    """Measures the winner and the default again, since the best of many noisy trials is partly lucky."""
    best = trials.fully(winner.cell)
    if winner is default:
        return None if judge.objection(best) else best, best
    base = default.result if judge.objection(default.result) else trials.fully(default.cell)
    has_lost = GOALS[judge.aim.goal].gain(best, base) <= LEAST_GAIN[trials.found.is_accelerator]
    if not judge.objection(base) and (has_lost or judge.objection(best)):
        notes.append(_WAS_LUCK)
        return base, base
    return None if judge.objection(best) else best, base
