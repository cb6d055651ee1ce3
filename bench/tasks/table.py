"""Holds the table of tasks, and chooses the task for a network and its data."""

from contextlib import suppress
from pathlib import Path

from bench.core.errors import BenchError
from bench.core.files import StrPath
from bench.core.plugins import Table
from bench.data.prose import is_a_table
from bench.data.sets import ItemSet
from bench.tasks.agreement import Agreement, Unlabelled
from bench.tasks.base import Task
from bench.tasks.classification import Classification
from bench.tasks.detection import Detection
from bench.tasks.embedding import Embedding
from bench.tasks.language import GenerationTask, Prompts, RunningText
from bench.tasks.multi_label import MultiLabel
from bench.tasks.question_answering import QuestionAnswering
from bench.tasks.ranking import Ranking
from bench.tasks.segmentation import Segmentation
from bench.tasks.speech import SpeechRecognition, Transcription
from bench.tasks.text_classification import TextClassification
from bench.tasks.token_classification import TokenClassification
from bench.workloads.workload import Workload

# They are tried in this order.
TASKS = Table(
    "task",
    Task,
    {
        "speech-recognition": SpeechRecognition,
        "token-classification": TokenClassification,
        "question-answering": QuestionAnswering,
        "ranking": Ranking,
        "multi-label": MultiLabel,
        "agreement": Agreement,
        "detection": Detection,
        "segmentation": Segmentation,
        "embedding": Embedding,
        "text-classification": TextClassification,
        "classification": Classification,
    },
)


def choose_task(workload: Workload, data: Path, name: str | None = None) -> tuple[str, type[Task]]:
    if name:
        return name.lower(), TASKS.find(name)
    return next((name, kind) for name, kind in TASKS.items() if kind.suits(workload, data))


def sized_for(workload: Workload, data: Path, name: str | None = None) -> Workload:
    """Returns the workload at the sizes that suit its data, unless the user has chosen sizes or values."""
    is_chosen = workload.options.dims or workload.options.input_shapes or workload.given
    if is_chosen or not workload.frontend.size_names:
        return workload
    return workload.with_dims(choose_task(workload, data, name)[1].sizes_for(workload, data))


def calibration_task(workload: Workload, items: ItemSet, like: Task | None) -> Task:
    """Returns a task that scores calibration items: by their labels, or else by agreement."""
    with suppress(BenchError):
        task = plan_task(workload, items.path, like.name if like else None)
        if len(task.dataset.items) == len(items.items) and (like or not isinstance(task, Agreement)):
            return task
    return Unlabelled(workload, items)


def plan_task(workload: Workload, data: StrPath, name: str | None = None) -> Task:
    name, kind = choose_task(workload, Path(data), name)
    task = kind(workload, Path(data))
    task.name = name
    return task


def plan_generation_task(workload: Workload, data: Path | None, limit: int | None) -> GenerationTask | None:
    """Returns what scores a model that generates. Without --data, a trained one is scored on our own text."""
    if data and workload.card.speech:
        return Transcription(workload, data, limit)
    if workload.generator.encoder_input:
        if data:
            raise BenchError(f"{workload.name}: it reads neither text nor speech, so --data cannot score it.")
        return None
    if data:
        return Prompts(workload, data, limit) if is_a_table(data) else RunningText(workload, data, limit)
    return None if workload.is_seeded else RunningText(workload, None, None)
