"""Shows the progress of `bench run`."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Self

from rich import progress
from rich.text import Text

from bench.cli.results import full_title
from bench.cli.terminal import STYLES, console, outcome_of, plain
from bench.results.cells import use_of, variant_of
from bench.results.figures import whole_speed_of
from bench.results.schema import Result
from bench.running.observer import Observer, Stage

_MOST_NAMED = 100


class _TimeLeft(progress.ProgressColumn):
    """Goes by the pace since the stage began. A build reports too seldom for the last seconds to tell."""

    def render(self, task: progress.Task) -> Text:
        if not (task.fields.get("is_stage") and task.total and task.completed and task.elapsed):
            return Text()
        seconds = task.elapsed * (task.total - task.completed) / task.completed
        return Text(f"about {timedelta(seconds=round(seconds))} left", "progress.remaining")


class RunDisplay(Observer):
    def __init__(self, shows_builds: bool = False) -> None:
        self._shows_builds = shows_builds
        self._console = console(stderr=True)
        self._progress = progress.Progress(
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(20),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            _TimeLeft(),
            console=self._console,
            transient=True,
            refresh_per_second=2,  # drawing takes CPU time from what is being measured
            disable=not self._console.is_terminal,
        )
        self._task = self._progress.add_task("starting", total=None)
        self._rows: dict[str, progress.TaskID] = {}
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
            self._console.print(plain(problem, STYLES["failed"]), soft_wrap=True)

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
        words = [word for word in words if word not in use_of(result)]  # its title has those
        build = f" ({', '.join(words)})" if words else ""
        line = plain(f"{full_title(result)}{build}: ") + outcome_of(result.outcome)
        if result.status == "ok":
            line += (
                f", {whole_speed_of(result).text(result)} on the {(result.device.kind or 'device').upper()}"
            )
        self._console.print(line, soft_wrap=True)
