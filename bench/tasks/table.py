"""Holds the table of tasks, and chooses the task for a network and its data."""

from pathlib import Path

from bench.core.files import StrPath
from bench.core.plugins import Table
from bench.tasks.base import Task
from bench.tasks.classification import Classification
from bench.workloads.workload import Workload

TASKS = Table("task", Task, {"classification": Classification})


def choose_task(workload: Workload, data: Path, name: str | None = None) -> tuple[str, type[Task]]:
    if name:
        return name.lower(), TASKS.find(name)
    return next((name, kind) for name, kind in TASKS.items() if kind.suits(workload, data))


def plan_task(workload: Workload, data: StrPath, name: str | None = None) -> Task:
    name, kind = choose_task(workload, Path(data), name)
    task = kind(workload, Path(data))
    task.name = name
    return task
