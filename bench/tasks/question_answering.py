"""Question answering: SQuAD's F1 and exact match, for a network that finds the answer in a context."""

import re
import string
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bench.agent.steps.spans import best_span, find_answer
from bench.core.errors import BenchError
from bench.core.graph import Array
from bench.data.columns import ANSWERS, ONE_VALUE, Row
from bench.data.passes import for_each_item
from bench.data.steps import Answer, StepPlan
from bench.data.tables import read_table
from bench.data.texts import Example, Padder, Texts, table_for, text_steps
from bench.frontends.tokenizing import Tokens
from bench.results.schema import Metric
from bench.tasks.base import Sheet
from bench.tasks.metrics import average_percent, share
from bench.tasks.text_task import TextTask
from bench.workloads.workload import Workload

# In tokens. These are the settings with which transformers' examples score SQuAD.
_LENGTH, _OVERLAP, _LONGEST_ANSWER = 384, 128, 30
_LEAST_ROOM = 2


class Questions(Texts):
    """Each example has a question and a context, and its label lists the right answers."""

    def rows_of(self, place: int) -> list[Tokens]:
        texts, padder = self.examples[place].texts, self.padder
        return padder.tokenizer.windows(*texts, length=padder.length, overlap=_OVERLAP)

    def steps(self) -> StepPlan:
        return text_steps(self.workload).for_windows(2, _OVERLAP, self.samples())

    def problem_of(self, example: Example) -> str | None:
        if self.padder.tokenizer.room_beside(example.texts[0], self.padder.length) < _LEAST_ROOM:
            return f"its question leaves no room in {self.padder.length} tokens; give a larger --dim sequence"
        return super().problem_of(example)


class QuestionAnswering(TextTask):
    answer = "answer"

    def __init__(self, workload: Workload, data: Path) -> None:
        self._outputs = _required_outputs(workload)
        self.cache_key = f"spans {self._outputs}"
        table = read_table(data, {})
        answers = table.column(ANSWERS)
        if not answers or not {"question", "context"} <= set(table.names):
            raise table.lacks("questions and answers", "question, context and answers")
        examples = []
        for row in table.rows:
            texts = row.text("question").lstrip(), row.text("context")
            examples.append(Example(row.line, texts, _answers_in(data, row, answers)))
        self._may_abstain = any(example.label == [] for example in examples)
        self.dataset = Questions(data, workload, examples)

    @classmethod
    def suits(cls, workload: Workload, data: Path) -> bool:
        table = table_for(workload, data) if _outputs_of(workload) else None
        return bool(table and table.column(ANSWERS))

    @classmethod
    def sizes_for(cls, workload: Workload, data: Path) -> dict[str, int]:
        return cls(workload, data).dataset.sizes(_LENGTH)

    def answers(self, outputs: Mapping[str, Array]) -> Array:
        sides = [outputs[name].reshape(-1, self.dataset.padder.length) for name in self._outputs]
        return np.stack(sides, 1).astype(np.float32)

    def decoded(self, place: int, rows: Array) -> str:
        """Returns the best span in any window of the context, or "" if no answer scores higher."""
        windows = list(map(vars, self.dataset.rows_of(place)))
        start, end, best, nothing = best_span(windows, rows, **_span_settings(self.dataset.padder))
        return (
            "" if self._may_abstain and nothing > best else self.dataset.examples[place].texts[1][start:end]
        )

    def steps(self) -> StepPlan:
        settings = _span_settings(self.dataset.padder)
        return for_each_item(self._outputs, find_answer, **settings, may_abstain=self._may_abstain)

    @classmethod
    def usual_steps(cls, workload: Workload) -> StepPlan:
        settings = _span_settings(Padder(workload))
        after = for_each_item(_required_outputs(workload), find_answer, **settings, may_abstain=False)
        return text_steps(workload).for_windows(2, _OVERLAP) | after

    def rows_of(self, places: Sequence[int], answers: Sequence[Answer]) -> Array:
        """Returns scores that are 1 where an answer starts or ends, so that `decoded` gives its text."""
        padder, rows = self.dataset.padder, []
        for place, answer in zip(places, answers, strict=True):
            span = np.array([[answer["start"]], [answer["end"]]])
            for tokens in self.dataset.rows_of(place):
                assert tokens.spans is not None
                is_empty = self._may_abstain and not answer["end"]
                marks = (-1 if is_empty else span) == tokens.spans.T
                rows.append(np.zeros((2, padder.length), np.float32))
                rows[-1][:, padder.place_of(tokens)] = marks if answer["score"] < np.inf else np.nan
        return np.array(rows)

    def are_alike(self, ours: str, theirs: str) -> bool:
        return _words_of(ours) == _words_of(theirs)

    def metrics(self, sheet: Sheet) -> dict[str, Metric]:
        items = self.by_item(sheet)
        truths = self.truths_of(items)
        scores = items.mapped(lambda own: np.array(list(map(scores_of_answer, own, truths))))
        return {
            "f1": average_percent(*scores.each(lambda own: own[:, 0])),
            "exact_match": share(*scores.each(lambda own: own[:, 1] > 0)),
        }


def _span_settings(padder: Padder) -> dict[str, Any]:
    mark = padder.tokenizer.library.cls_token_id
    return {"longest": _LONGEST_ANSWER, "mark": mark, "is_left": padder.side.is_left}


def scores_of_answer(answer: str, truths: Sequence[str]) -> tuple[float, float]:
    """Returns the F1 of an answer's words and whether it is exact, in percent, against the nearest truth."""
    found, f1s = _words_of(answer), []
    options = [words for words in map(_words_of, truths) if words] or [[]]
    for true in options:
        shared = (Counter(found) & Counter(true)).total()
        f1s.append(200 * shared / (len(found) + len(true)) if found or true else 100)
    return max(f1s), 100 * (found in options)


def _words_of(text: str) -> list[str]:
    """SQuAD ignores letter case, punctuation and English articles."""
    plain = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", plain).split()


def _answers_in(path: Path, row: Row, column: str) -> list[str] | None:
    """An empty list says that the context has no answer, and an empty cell that the label is missing."""
    if (listed := row.inner(column, "text")) is not None:
        return listed
    if row.text(column).startswith(("{", "[{")):
        raise BenchError(f'{path}:{row.line}: write its answers as in {{"text": ["Paris"]}}.')
    if not row.text(column).strip():
        return None
    is_a_list = column == "answers" or isinstance(row.cells.get(column), list)
    return row.listed(column, ONE_VALUE) if is_a_list else [row.text(column)]


def _required_outputs(workload: Workload) -> list[str]:
    if not (outputs := _outputs_of(workload)):
        raise BenchError(
            f"{workload.name}: it has no scores for the start and the end of an answer. Name the two "
            "with --output, in that order, or give another --task."
        )
    return outputs


def _outputs_of(workload: Workload) -> list[str]:
    summary = workload.summary()
    rows = [spec.shape for spec in summary.inputs.values()]
    names = [name for name, shape in summary.outputs.items() if shape[:2] in rows and shape[2:] in ((), (1,))]
    named = [name for word in ("start", "end") for name in names if word in name.lower()]
    return next((pair for pair in (named, names) if len(pair) == 2), [])
