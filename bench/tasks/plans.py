"""Plans the steps around a network's engine, for --pipeline and for the program that is handed over."""

from dataclasses import replace

from bench.data.steps import StepPlan, labels_file
from bench.tasks.base import Task
from bench.tasks.generation_steps import generation_steps
from bench.tasks.table import TASKS
from bench.workloads.workload import Workload


def plan_steps(workload: Workload, task: Task | None = None) -> StepPlan:
    """Returns the steps for the task's items, or else those that the network's own configuration gives.

    It raises BenchError if the steps cannot reproduce a setting.
    """
    if workload.generates:
        return generation_steps(workload)
    if task:
        name, plan = task.name, task.dataset.steps() | task.steps()
    else:
        name = workload.card.task or _likely_task(workload)
        plan = TASKS.find(name).usual_steps(workload)
    return replace(plan, task=name, files=labels_file(workload.card.labels) | dict(plan.files))


def _likely_task(workload: Workload) -> str:
    return "classification"
