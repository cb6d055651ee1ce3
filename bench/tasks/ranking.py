"""Ranking: NDCG@10 and MRR@10, for a cross-encoder that scores a query together with a passage."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from bench.agent.steps.spans import rank_passages, relevance
from bench.core.errors import BenchError
from bench.core.graph import Array
from bench.data.columns import GRADES, ONE_VALUE, PASSAGES, QUERIES, DataTable, Row
from bench.data.passes import for_each_item
from bench.data.steps import Answer, StepPlan
from bench.data.tables import read_table
from bench.data.texts import Example, Texts, table_for, text_steps
from bench.results.schema import Metric
from bench.tasks.base import Sheet
from bench.tasks.metrics import average_percent
from bench.tasks.outputs import scores_output
from bench.tasks.text_task import TextTask
from bench.workloads.workload import Workload

DEPTH = 10
_TIED = 1e-4  # scores this close may change places by rounding alone
_QUERY_IDS = ("query_id", "qid", "question_id")
_COLUMNS = "query, passage and label, with several rows for each query, or query, positive and negative"
Graded = tuple[str, float | None]  # a passage and its relevance


class Queries(Texts):
    """Each example's texts are a query and its passages, and its label has each passage's relevance."""

    def texts_of(self, place: int) -> list[tuple[str, ...]]:
        query, *passages = self.examples[place].texts
        return [(query, passage) for passage in passages]

    def steps(self) -> StepPlan:
        return text_steps(self.workload).for_passages(self.samples())

    def problem_of(self, example: Example) -> str | None:
        if not example.label:
            return "it has no passages"
        return "one of its passages has no label" if None in example.label else super().problem_of(example)


class Ranking(TextTask):
    answer = "best passage"

    def __init__(self, workload: Workload, data: Path) -> None:
        self._output = scores_output(workload, 2, "one score for a query and a passage")
        self.cache_key = f"relevance {self._output}"
        if (count := _score_count(workload)) > 2:
            raise BenchError(
                f"{workload.name}: it gives {count} values for a text, and ranking needs a cross-encoder, "
                "which gives one for a query and a passage. Choose another --task."
            )
        table = read_table(data, {})
        examples = _queries_in(table)
        if all(len(example.label) < 2 for example in examples):
            raise table.lacks("queries with several passages", _COLUMNS)
        self.dataset = Queries(data, workload, examples)

    @classmethod
    def suits(cls, workload: Workload, data: Path) -> bool:
        if workload.card.task not in (None, "ranking", "text-classification"):
            return False
        table = table_for(workload, data)
        if not (table and table.column(QUERIES)):
            return False
        with suppress(BenchError):
            # QNLI has these columns, and asks whether one sentence answers its question.
            if _score_count(workload) == 1 and not {"question", "sentence"} <= set(table.names):
                return _has_grades(table) and not _has_one_passage_each(table)
        return False

    def answers(self, outputs: Mapping[str, Array]) -> Array:
        return np.asarray(relevance(outputs[self._output]))

    def steps(self) -> StepPlan:
        return for_each_item([self._output], rank_passages)

    @classmethod
    def usual_steps(cls, workload: Workload) -> StepPlan:
        output = scores_output(workload, 2, "one score for a query and a passage")
        return text_steps(workload).for_passages() | for_each_item([output], rank_passages)

    def rows_of(self, places: Sequence[int], answers: Sequence[Answer]) -> Array:
        return np.concatenate([answer["scores"] for answer in answers], dtype=np.float32)

    def decoded(self, place: int, rows: Array) -> Array:
        return np.nan_to_num(rows, nan=-np.inf)

    def are_alike(self, ours: Array, theirs: Array) -> bool:
        return bool(theirs[ours.argmax()] >= theirs.max() - _TIED)

    def metrics(self, sheet: Sheet) -> dict[str, Metric]:
        items = self.by_item(sheet)
        grades = list(map(np.array, self.truths_of(items)))

        def mean_of(measure: Callable[[Array, Array], float]) -> Metric:
            percents = items.each(lambda scores: 100 * np.array(list(map(measure, scores, grades))))
            return average_percent(*percents)

        return {"ndcg10": mean_of(ndcg), "mrr10": mean_of(reciprocal_rank)}


def ndcg(scores: Array, grades: Array) -> float:
    """A grade is its own gain, and passages with one score share their places, as in scikit-learn."""
    _, groups, counts = np.unique(-scores, return_inverse=True, return_counts=True)
    gains = np.repeat(np.bincount(groups, grades) / counts, counts)[:DEPTH]
    discounts = 1 / np.log2(2 + np.arange(len(gains)))
    ideal = np.sort(grades)[::-1][:DEPTH] @ discounts
    return float(gains @ discounts / ideal) if ideal else 0.0


def reciprocal_rank(scores: Array, grades: Array) -> float:
    """A relevant passage loses a tie, so that the order of the file earns nothing."""
    is_relevant = grades > 0
    rank = 1 + (scores[~is_relevant] >= scores[is_relevant].max(initial=-np.inf)).sum()
    return float(1 / rank) if is_relevant.any() and rank <= DEPTH else 0.0


def _score_count(workload: Workload) -> int:
    return math.prod(workload.summary().outputs[scores_output(workload, 2, "one score")][1:])


def _has_grades(table: DataTable) -> bool:
    return bool(table.column((*GRADES, "positive", "passages")))


def _has_one_passage_each(table: DataTable) -> bool:
    """Returns whether the table is only of labelled pairs, which are classified."""
    query, passage = table.column(QUERIES), table.column(PASSAGES)
    is_flat = passage and passage[-1] != "s" and not table.rows[0].is_a_list(passage)
    return bool(query and is_flat and len({row.text(query) for row in table.rows}) == len(table.rows))


def _queries_in(table: DataTable) -> list[Example]:
    pair = table.pair() or (None, None)
    query, passage = table.column(QUERIES) or pair[0], table.column(PASSAGES) or pair[1]
    if not (query and _has_grades(table) and (passage or "positive" in table.names)):
        raise table.lacks("queries, passages and labels", _COLUMNS)
    key = table.column(_QUERY_IDS) or query
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in table.rows:
        groups.setdefault((row.text(key).strip(), row.text(query).strip()), []).append(row)
    examples = []
    for rows in groups.values():
        graded = [one for row in rows for one in _passages_in(table, row, passage)]
        if "positive" in table.names:  # triplets repeat a query's positive passage
            graded = list(dict.fromkeys(graded))
        texts = (rows[0].text(query), *(text for text, _ in graded))
        examples.append(Example(rows[0].line, texts, [grade for _, grade in graded]))
    return examples


def _passages_in(table: DataTable, row: Row, column: str | None) -> Sequence[Graded]:
    if "positive" in table.names:
        positives = row.listed("positive", ONE_VALUE)
        names = [name for name in table.names if name == column or re.fullmatch(r"negatives?(_\d+)?", name)]
        others = [text for name in names for text in row.listed(name, ONE_VALUE) if text not in positives]
        return [*((text, 1.0) for text in positives), *((text, 0.0) for text in others)]
    assert column
    texts, grades = row.inner(column, "passage_text"), row.inner(column, "is_selected")  # as in MS MARCO
    if texts is None or grades is None:
        if not (label := table.column(GRADES)):
            raise table.lacks("labels", _COLUMNS)
        is_listed = row.is_a_list(label)
        texts = row.listed(column, ONE_VALUE) if is_listed else [row.text(column)]
        grades = row.listed(label) if is_listed else [row.text(label)]
    if len(texts) != len(grades):
        raise BenchError(
            f"{table.path}:{row.line}: it has {len(texts)} passages and {len(grades)} labels. "
            "Give each one label."
        )
    return [(text, _grade(table.path, row.line, grade)) for text, grade in zip(texts, grades, strict=True)]


def _grade(path: Path, line: int, text: str) -> float | None:
    if not text.strip():
        return None
    with suppress(ValueError):
        grade = float({"false": "0", "true": "1"}.get(text.strip().lower(), text))
        if 0 <= grade < math.inf:
            return grade
    raise BenchError(
        f'{path}:{line}: "{text[:80]}" is not a relevance. Give a number, 0 or more, as in 2 or 0.5.'
    )
