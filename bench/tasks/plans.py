"""Plans the steps around a network's engine, for --pipeline and for the program that is handed over."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from bench.core.errors import BenchError
from bench.data.steps import StepPlan, labels_file
from bench.data.texts import takes_texts
from bench.tasks.base import Task
from bench.tasks.generation_steps import generation_steps
from bench.tasks.heads import seems_a_detector
from bench.tasks.labels import labels_of
from bench.tasks.table import TASKS
from bench.workloads.workload import Workload


def plan_steps(workload: Workload, task: Task | None = None) -> StepPlan:
    """Returns the steps for the task's items, or else those that the network's own configuration gives.

    It raises BenchError if the steps cannot reproduce a setting.
    """
    if workload.generates:
        return generation_steps(workload)
    if task:
        return _named(task.dataset.steps() | task.steps(), task.name, workload, task.class_names())
    *likely, last = [workload.card.task] if workload.card.task else _likely_tasks(workload)
    for name in likely:
        with suppress(BenchError):
            return _named(TASKS.find(name).usual_steps(workload), name, workload)
    return _named(TASKS.find(last).usual_steps(workload), last, workload)


def _named(plan: StepPlan, task: str, workload: Workload, in_the_data: Mapping[int, str] = {}) -> StepPlan:
    labels = [[name] for name in labels_of(workload, in_the_data)]
    return replace(plan, task=task, files=labels_file(labels) | dict(plan.files))


def _likely_tasks(workload: Workload) -> Iterator[str]:
    """Yields the tasks that the outputs speak for. The last one gives the outputs as they are."""
    summary = workload.summary()
    names = " ".join(summary.outputs).lower()
    if workload.card.speech:
        yield "speech-recognition"
    if "start_logits" in names:
        yield "question-answering"
    if any(word in names for word in ("embed", "hidden", "pooler")):
        yield "embedding"
    if seems_a_detector(workload):
        yield from ("detection", "agreement")  # its logits are neither a mask nor a picture's classes
        return
    if workload.sides and any(word in names for word in ("mask", "seg", "logit")):
        yield "segmentation"
    yield "text-classification" if takes_texts(summary) else "classification"
    yield "agreement"
