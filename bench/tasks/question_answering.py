"""Question answering: SQuAD's F1 and exact match, for a network that finds the answer in a context."""

import re
import string
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from bench.core.errors import BenchError
from bench.core.graph import Array
from bench.data.columns import ANSWERS, ONE_VALUE, Row
from bench.data.tables import read_table
from bench.data.texts import Example, Texts, table_for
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
        question, context = self.examples[place].texts
        overlap = min(_OVERLAP, self._room_beside(question) // 2)
        return self.padder.tokenizer.windows(question, context, length=self.padder.length, overlap=overlap)

    def problem_of(self, example: Example) -> str | None:
        if self._room_beside(example.texts[0]) < _LEAST_ROOM:
            return f"its question leaves no room in {self.padder.length} tokens; give a larger --dim sequence"
        return super().problem_of(example)

    def _room_beside(self, question: str) -> int:
        tokenizer = self.padder.tokenizer
        library = tokenizer.library
        marks = library.num_special_tokens_to_add(True) - library.num_special_tokens_to_add(False)
        return int(min(self.padder.length, tokenizer.longest) - len(tokenizer.tokens(question).ids) - marks)


class QuestionAnswering(TextTask):
    answer = "answer"

    def __init__(self, workload: Workload, data: Path) -> None:
        if not (outputs := _outputs_of(workload)):
            raise BenchError(
                f"{workload.name}: it has no scores for the start and the end of an answer. Name the two "
                "with --output, in that order, or give another --task."
            )
        self._outputs, self.cache_key = outputs, f"spans {outputs}"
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
        padder, context = self.dataset.padder, self.dataset.examples[place].texts[1]
        best, text, nothing = -np.inf, "", np.inf
        for tokens, row in zip(self.dataset.rows_of(place), rows, strict=True):
            assert tokens.spans is not None
            starts, ends = row[:, padder.place_of(tokens)]
            mark = (tokens.ids == padder.tokenizer.library.cls_token_id).argmax()
            nothing = min(nothing, starts[mark] + ends[mark])
            own = np.flatnonzero(tokens.spans[:, 0] >= 0)
            lengths = own - own[:, None] + 1
            is_allowed = (lengths > 0) & (lengths <= _LONGEST_ANSWER)
            sums = np.where(is_allowed, starts[own, None] + ends[own], -np.inf)
            if sums.max(initial=-np.inf) > best:
                first, last = own[list(divmod(int(sums.argmax()), len(own)))]
                best, text = sums.max(), context[tokens.spans[first, 0] : tokens.spans[last, 1]]
        return "" if self._may_abstain and nothing > best else text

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


def _outputs_of(workload: Workload) -> list[str]:
    summary = workload.summary()
    rows = [spec.shape for spec in summary.inputs.values()]
    names = [name for name, shape in summary.outputs.items() if shape[:2] in rows and shape[2:] in ((), (1,))]
    named = [name for word in ("start", "end") for name in names if word in name.lower()]
    return next((pair for pair in (named, names) if len(pair) == 2), [])
