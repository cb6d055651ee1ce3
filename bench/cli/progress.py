"""Shows the progress of `bench run`, and prints its results at the end."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from itertools import groupby
from pathlib import Path
from typing import Self

from rich.progress import (
    BarColumn,
    Progress,
    ProgressColumn,
    SpinnerColumn,
    Task,
    TaskID,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
)
from rich.text import Text

from bench.cli.details import chosen_threads, print_details
from bench.cli.scores import print_scores
from bench.cli.terminal import console, plain, print_table, say, warn
from bench.results import figures
from bench.results.cells import cells_of, variant_of
from bench.results.evidence import Records, evidence_for
from bench.results.no_gain import without_gain
from bench.results.objections import SEEDED_NOTE
from bench.results.schema import Result
from bench.results.store import load_results
from bench.running.observer import Observer
from bench.running.plan import cell_title
from bench.running.stages import Stage

_MOST_NAMED = 100
_STYLES = {"pass": "green", "fail": "bold red", "failed": "bold red", "unsupported": "dim"}


class _TimeLeft(ProgressColumn):
    """Goes by the pace since the stage began. A build reports too seldom for the last seconds to tell."""

    def render(self, task: Task) -> Text:
        if not (task.fields.get("is_stage") and task.total and task.completed and task.elapsed):
            return Text()
        seconds = task.elapsed * (task.total - task.completed) / task.completed
        return Text(f"about {timedelta(seconds=round(seconds))} left", "progress.remaining")


class RunDisplay(Observer):
    def __init__(self, shows_builds: bool = False) -> None:
        self._shows_builds = shows_builds
        self._console = console(stderr=True)
        self._progress = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(20),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            _TimeLeft(),
            console=self._console,
            transient=True,
            refresh_per_second=2,  # drawing takes CPU time from what is being measured
            disable=not self._console.is_terminal,
        )
        self._task = self._progress.add_task("starting", total=None)
        self._rows: dict[str, TaskID] = {}
        self._done = self._planned = 0
        self._named: set[str] = set()

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._progress.stop()

    def resumed(self, cells: int) -> None:
        self._console.print(f"Resuming: {cells} finished earlier.")

    def planned(self, cells: int) -> None:
        self._planned = cells
        self._count()

    def device_stage(self, device: str, title: str, stage: str) -> None:
        """Shows the device's current stage in its own row, with the time that the stage has taken."""
        line = plain(f"{title}: {stage}")
        if device not in self._rows:
            self._rows[device] = self._progress.add_task("", total=None)
        next(task for task in self._progress.tasks if task.id == self._rows[device]).total = None
        self._progress.reset(self._rows[device], description=line.plain, is_stage=True)
        if stage is Stage.WAITING and not self._console.is_terminal:
            self._console.print(line, soft_wrap=True)

    def device_progress(self, device: str, done: int, total: int) -> None:
        self._progress.update(self._rows[device], completed=done, total=total)

    def device_done(self, device: str, problem: str | None) -> None:
        if device in self._rows:
            self._progress.remove_task(self._rows.pop(device))
        if problem and self._rows:  # with no rows left, the run ends and reports the problem itself
            self._console.print(plain(problem, _STYLES["failed"]), soft_wrap=True)

    def _count(self) -> None:
        description = f"{self._done}/{self._planned} cells" if self._planned else f"{self._done} cells"
        total = self._planned or None
        self._progress.update(self._task, description=description, completed=self._done, total=total)

    def left_out(self, items: Sequence[str]) -> None:
        for item in items[:_MOST_NAMED]:
            if item not in self._named:
                self._named.add(item)
                self._console.print(plain(f"left out: {item}", "yellow"), soft_wrap=True)

    def finished(self, result: Result) -> None:
        self._done += 1
        self._count()
        words = variant_of(replace(result, threads=None)) if self._shows_builds else []
        build = f" ({', '.join(words)})" if words else ""
        line = plain(f"{_title(result)}{build}: ") + _outcome(result)
        if result.status == "ok":
            latency, kind = figures.latency(result.timing), result.device.kind or "device"
            line += f", {latency} ms on the {kind.upper()}"
        self._console.print(line, soft_wrap=True)


def _title(result: Result) -> str:
    threads = chosen_threads(result)
    return cell_title(result.workload.title, result.precision, result.batch, result.device.name, threads)


def _outcome(result: Result) -> Text:
    return plain(result.outcome, _STYLES.get(result.outcome, "yellow"))


def print_results(results: Sequence[Result], folder: Path, stderr: bool) -> None:
    by_device = sorted(results, key=lambda result: result.device.name)
    for _, group in groupby(by_device, key=lambda result: result.device.name):
        rows = list(group)
        device, backend = rows[0].device, rows[0].backend
        say(f"\n{device.name}: {device.hardware}, {backend.name} {backend.version}", "bold", stderr)
        headers: tuple[str, ...] = (
            "Workload",
            "Precision",
            ">Batch",
            ">Latency ms",
            ">Items/s",
            ">mJ/item",
            "Verdict",
            ">Error?",
            "Reference?",
        )
        table = list(map(_row, rows))
        if any(map(chosen_threads, rows)):
            headers = (*headers[:3], ">Threads", *headers[3:])
            table = [
                [*row[:3], str(result.threads), *row[3:]] for row, result in zip(table, rows, strict=True)
            ]
        if any(result.workload.is_seeded for result in rows):
            headers = (*headers, "Weights")
            table = [[*row, result.workload.weights or ""] for row, result in zip(table, rows, strict=True)]
        print_table(headers, table, stderr)
        for sentence in without_gain(cells_of(rows)):
            say(sentence, "yellow", stderr)
        print_scores(rows, stderr)
        print_details(rows, stderr)
    say("", stderr=stderr)

    notes = defaultdict(list)
    for result in results:
        for note in filter(None, (result.reason, *result.warnings)):
            notes[result.status if note == result.reason else "warning", note].append(_title(result))
    for (kind, note), titles in notes.items():
        text = f"{titles[0]}{f' and {len(titles) - 1} more' if len(titles) > 1 else ''}: {note}"
        if kind == "warning":
            warn(text)
        else:
            say(f"{kind}: {text}", _STYLES[kind], stderr)
    _print_objections(results, folder, stderr)
    if any(result.status == "failed" and result.outcome != "fail" for result in results):
        say("To run only the cells that failed, add --resume.", stderr=stderr)
    say(f"Results are in {folder}. For a report: bench report {shlex.quote(str(folder))}", stderr=stderr)


def _print_objections(results: Sequence[Result], folder: Path, stderr: bool) -> None:
    """Says now what `pick` and `engine` will say of the engines that passed."""
    records = Records(load_results(folder, on_skip=lambda message: None))
    for result in (result for result in results if result.outcome == "pass"):
        for objection in evidence_for(result, records).objections(result.drop_limit):
            warn(f"{_title(result)} will not be picked or handed over. {objection}")
    if any(result.workload.is_seeded for result in results):
        say(f"{SEEDED_NOTE} --weights gives trained ones.", stderr=stderr)


def _row(result: Result) -> list[str | Text]:
    return [
        result.workload.title,
        result.precision,
        str(result.batch),
        figures.latency(result.timing),
        figures.significant(result.timing.throughput),
        figures.significant(result.energy_per_item_mj),
        _outcome(result),
        figures.error(result.accuracy.error),
        result.accuracy.reference or figures.MISSING,
    ]
