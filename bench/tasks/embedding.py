"""Embedding: how well an engine keeps the reference's vectors, and their nearest neighbours."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from bench.agent.steps.items import embedding_of
from bench.agent.steps.tokens import pool_tokens
from bench.core.errors import BenchError
from bench.core.extras import require_extra
from bench.core.graph import Array
from bench.core.notices import Notice
from bench.core.options import COARSE
from bench.data.arrays import NamedArrays, arrays_in
from bench.data.dataset import Dataset, usual_input_steps
from bench.data.sets import Batch, ItemSet, spread
from bench.data.steps import Answer, StepPlan, for_each_answer
from bench.data.tables import SUFFIXES
from bench.data.texts import Texts, takes_texts
from bench.frontends.hub import read_config
from bench.results.schema import DataScores, Metric
from bench.tasks.base import Fault, Sheet, Task
from bench.tasks.classification import preprocessing_warnings
from bench.tasks.metrics import average, average_percent, bounded
from bench.tasks.text_task import refuse_labels
from bench.workloads.workload import Workload

if TYPE_CHECKING:
    from bench.frontends.torch.sources.sentences import TokenPooling

NEIGHBOURS = 10
_MIN_COSINE, _MIN_COARSE_COSINE = 0.99, 0.8
_MAX_QUERIES = 2000
_QUERIES_AT_ONCE = 100
_MAX_WIDTH = 2**16
_TIE = 1e-6  # neighbours that are this close in cosine count as equally near


class Embedding(Task):
    needs_trained_weights = False

    def __init__(self, workload: Workload, data: Path) -> None:
        self._workload, self.dataset = workload, self.read_items(workload, data, "--data")
        refuse_labels(self.dataset, "embedding")
        if isinstance(self.dataset, Texts):
            self.dataset.padder.require_every_input()
        self._output = self.cache_key = _vector_output(workload)
        self._pool = _pooling_of(workload, self._output)
        self.cache_key += f" {self._pool}" if self._pool else ""

    @classmethod
    def suits(cls, workload: Workload, data: Path) -> bool:
        if workload.card.task:
            return workload.card.task == "embedding"
        summary = workload.summary()
        is_named_so = any(word in name.lower() for name in summary.outputs for word in ("embed", "hidden"))
        return is_named_so and data.suffix.lower() in SUFFIXES and takes_texts(summary)

    @classmethod
    def read_items(cls, workload: Workload, path: Path, flag: str) -> ItemSet:
        summary = workload.summary()
        if arrays_in(path) and (len(summary.inputs) > 1 or takes_texts(summary)):
            return NamedArrays(path, workload)
        if takes_texts(summary):
            return Texts(path, workload)
        return Dataset(path, workload, None, flag, needs_labels=False)

    def answers_to(self, batch: Batch, outputs: Mapping[str, Array]) -> Array:
        values = outputs[self._output].astype(np.float32)
        masks = batch.attention_mask(values.shape[:2])  # it counts if each token has a vector
        if self._pool:
            return self._pool(values, masks)
        rows = zip(values, masks, strict=True)
        return self.rows_of((), [embedding_of({"": own}, {"mask": mask}, "") for own, mask in rows])

    def steps(self) -> StepPlan:
        return _vector_steps(self._workload)

    @classmethod
    def usual_steps(cls, workload: Workload) -> StepPlan:
        return usual_input_steps(workload) | _vector_steps(workload)

    def rows_of(self, places: Sequence[int], answers: Sequence[Answer]) -> Array:
        return np.array([answer["embedding"] for answer in answers], np.float32)

    def metrics(self, sheet: Sheet) -> dict[str, Metric]:
        if sheet.reference is None:
            return {}
        ours, theirs = _unit(sheet.engine), _unit(sheet.reference)
        cosines = _cosines(ours, theirs)
        metrics = {"cosine": bounded(average(cosines, np.ones(len(ours)), is_higher_better=True), -1, 1)}
        if len(ours) > 2:
            kept = 100 * _kept_neighbours(ours, theirs)
            metrics["neighbours"] = average_percent(kept, np.full(len(kept), 100))
        return metrics

    def warnings(self, scores: DataScores, sheet: Sheet, precision: str) -> Iterator[Notice]:
        if isinstance(self.dataset, Dataset):
            yield from preprocessing_warnings(self.dataset)

    def fault(self, scores: DataScores, sheet: Sheet, precision: str) -> Fault | None:
        fault = super().fault(scores, sheet, precision)
        if fault or sheet.reference is None:
            return fault
        cosine = scores.by_name.get("cosine")
        if not cosine or cosine.interval[1] >= (_MIN_COARSE_COSINE if precision in COARSE else _MIN_COSINE):
            return None
        worst = _cosines(_unit(sheet.engine), _unit(sheet.reference)).argmin()
        reason = f"its mean cosine to {scores.reference_source} is only {cosine.value:.3f}"
        return Fault(int(sheet.places[worst]), reason)


def _vector_output(workload: Workload) -> str:
    outputs = workload.summary().outputs
    # A text encoder's pooler is trained for another purpose, so its tokens are averaged instead.
    preferred = ("embed", "hidden", "pool") if takes_texts(workload.summary()) else ("embed", "pool")
    by_rank = sorted(outputs, key=lambda name: len(outputs[name]))
    named = (name for word in preferred for name in by_rank if word in name.lower())
    output = next(named, next(iter(outputs)))
    shape = outputs[output]
    if len(shape) < 2 or max(shape) > _MAX_WIDTH:
        raise BenchError(f'{workload.name}: "{output}" is not an embedding. Name one with --output.')
    return output


def _pooling_of(workload: Workload, output: str) -> "TokenPooling | None":
    file = workload.card.tokenizer_file
    return _own_pooling(file.parent) if file and len(workload.summary().outputs[output]) == 3 else None


def _vector_steps(workload: Workload) -> StepPlan:
    output = _vector_output(workload)
    if pooling := _pooling_of(workload, output):
        return for_each_answer([output], pool_tokens, output=output, modes=pooling.modes)
    return for_each_answer([output], embedding_of, output=output)


def _own_pooling(folder: Path) -> "TokenPooling | None":
    """Returns a sentence-transformer's pooling, for an ONNX file that ends before it. None is the mean."""
    for path in folder.glob("[0-9]_Pooling/config.json"):
        settings = read_config(path)
        modes = [key for key, is_on in settings.items() if key.startswith("pooling_mode_") and is_on]
        if settings.get("pooling_mode", modes) not in ("mean", ["mean"], ["pooling_mode_mean_tokens"]):
            require_extra("torch", str(path), "sentence_transformers")
            from bench.frontends.torch.sources.sentences import TokenPooling

            return TokenPooling(path.parent)
    return None


def _unit(vectors: Array) -> Array:
    wide = vectors.astype(np.float64)
    return np.asarray(wide / np.linalg.norm(wide, axis=1, keepdims=True).clip(1e-30))


def _cosines(ours: Array, theirs: Array) -> Array:
    return np.where(ours.any(axis=1) | theirs.any(axis=1), (ours * theirs).sum(axis=1).clip(-1, 1), 1)


def _kept_neighbours(ours: Array, theirs: Array) -> Array:
    """Returns, for each query, the share of the engine's nearest items that are the reference's too."""
    count = max(1, min(NEIGHBOURS, (len(ours) - 1) // 2))
    queries, shares = np.array(spread(len(ours), min(len(ours), _MAX_QUERIES))), []
    for start in range(0, len(queries), _QUERIES_AT_ONCE):
        some = queries[start : start + _QUERIES_AT_ONCE]
        by_engine, by_reference = (side[some] @ side.T for side in (ours, theirs))
        by_engine[range(len(some)), some] = by_reference[range(len(some)), some] = -np.inf
        nearest = np.argpartition(-by_engine, count - 1, axis=1)[:, :count]
        edge = -np.partition(-by_reference, count - 1, axis=1)[:, count - 1 : count]
        shares.append((np.take_along_axis(by_reference, nearest, 1) >= edge - _TIE).mean(axis=1))
    return np.concatenate(shares)
