"""Token classification: F1 over whole entities, as CoNLL and seqeval count them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from bench.agent.steps.spans import OUTSIDE, best_tags, entities_in, find_entities
from bench.core.errors import BenchError
from bench.core.graph import Array
from bench.core.notices import Notice, Warn
from bench.data.columns import TAGS, WORDS, Classes, Row, whole_number
from bench.data.passes import for_each_item
from bench.data.steps import Answer, StepPlan
from bench.data.tables import read_table
from bench.data.texts import Example, Padder, Texts, table_for, text_steps
from bench.frontends.tokenizing import Tokens
from bench.results.schema import DataScores, Metric
from bench.tasks.base import Sheet
from bench.tasks.metrics import Weighted, ratio_of, resampled
from bench.tasks.outputs import scores_output
from bench.tasks.text_task import TextTask
from bench.workloads.workload import Workload

_IGNORED = -100  # Hugging Face's tag for a word that does not count
_NO_TOKEN = -1
_SEPARATORS = r"[\s,;|]+"
_ENOUGH_WORDS = 20  # to tell another numbering of the tags from chance


class Sentences(Texts):
    """Each example's texts are its words, and its label has the number of each word's tag."""

    def texts_of(self, place: int) -> list[tuple[str, ...]]:
        return [(" ".join(self.examples[place].texts),)]

    def rows_of(self, place: int) -> list[Tokens]:
        return self.padder.tokenizer.windows(*self.texts_of(place)[0], length=self.padder.length)

    def item_texts(self, place: int) -> tuple[str, ...]:
        return self.texts_of(place)[0]

    def steps(self) -> StepPlan:
        return text_steps(self.workload).for_windows(1, 0, self.samples())

    def problem_of(self, example: Example) -> str | None:
        if not any(map(str.strip, example.texts)):
            return "it has no words"
        return "it has no tags" if example.label is None else None


class TokenClassification(TextTask):
    def __init__(self, workload: Workload, data: Path) -> None:
        self._output = scores_output(workload, 3, "a score for each token and tag")
        self.cache_key = f"tags {self._output}"
        table = read_table(data, workload.card.classes)
        words, tags = table.column((*WORDS, "text", "sentence")), table.column(TAGS)
        if not (words and tags):
            raise table.lacks("words and their tags", "tokens and ner_tags")
        names = [own[0] for own in workload.card.labels]
        self._names = [] if all(name.startswith("LABEL_") for name in names) else names
        self._are_numbers = all(
            whole_number(tag) is not None for row in table.rows for tag in row.listed(tags, _SEPARATORS)
        )
        classes = Classes(workload.card, workload.summary().outputs[self._output][2])
        examples = [_example(data, row, words, tags, classes) for row in table.rows]
        self.dataset, self._workload = Sentences(data, workload, examples), workload

    @classmethod
    def suits(cls, workload: Workload, data: Path) -> bool:
        scores_tokens = any(len(shape) == 3 for shape in workload.summary().outputs.values())
        if workload.card.task not in (None, "token-classification") or not scores_tokens:
            return False
        table = table_for(workload, data)
        return bool(table and table.column(TAGS) and (workload.card.task or table.column(WORDS)))

    def answers(self, outputs: Mapping[str, Array]) -> Array:
        return _as_rows(best_tags(outputs[self._output]))

    def steps(self) -> StepPlan:
        return _entity_steps(self._workload)

    @classmethod
    def usual_steps(cls, workload: Workload) -> StepPlan:
        return text_steps(workload).for_windows(1, 0) | _entity_steps(workload)

    def rows_of(self, places: Sequence[int], answers: Sequence[Answer]) -> Array:
        padder, rows = self.dataset.padder, []
        for place, answer in zip(places, answers, strict=True):
            tags = np.append(answer["tags"], _NO_TOKEN)
            for tokens in self.dataset.rows_of(place):
                assert tokens.spans is not None
                starts = tokens.spans[:, 0]
                rows.append(np.zeros(padder.length))
                own = tags[np.searchsorted(answer["starts"], starts)]
                rows[-1][padder.place_of(tokens)] = np.where(starts >= 0, own, 0)
        return _as_rows(np.array(rows))

    def decoded(self, place: int, rows: Array) -> Array:
        """Returns each word's tag, which is that of its first token."""
        ends = np.cumsum([len(word) + 1 for word in self.dataset.examples[place].texts]) - 1
        tags = np.full(len(ends) + 1, _NO_TOKEN)
        for tokens, row in reversed(list(zip(self.dataset.rows_of(place), rows, strict=True))):
            assert tokens.spans is not None
            is_own = tokens.spans[:, 0] >= 0
            words, firsts = np.unique(ends.searchsorted(tokens.spans[is_own, 0], "right"), return_index=True)
            own = row[self.dataset.padder.place_of(tokens)][is_own]
            tags[words] = np.nan_to_num(own[firsts], nan=_NO_TOKEN)
        return tags[:-1]

    def metrics(self, sheet: Sheet) -> dict[str, Metric]:
        items = self.by_item(sheet)
        truths, count = list(map(np.array, self.truths_of(items))), len(items.places)
        if self._are_numbers and items.reference is not None:
            self._refuse_another_numbering(np.concatenate(truths), np.concatenate(items.reference))
        ours, theirs = items.each(lambda answers: self._ratios(truths, answers))
        metrics = {name: resampled(ours[name], theirs[name] if theirs else None, count) for name in ours}
        if items.reference is not None:
            same = [own == other for own, other in zip(items.engine, items.reference, strict=True)]
            kept = ratio_of(np.array([own.sum() for own in same]), np.array([own.size for own in same]))
            metrics["same_token"] = resampled(kept, lambda weights: 1, count)
        return metrics

    def warnings(self, scores: DataScores, sheet: Sheet, precision: str) -> Iterator[Notice]:
        if not self._names:
            yield Warn.UNNAMED_TAGS()

    def _ratios(self, truths: Sequence[Array], answers: Array) -> dict[str, Weighted]:
        rows = []
        for truth, answer in zip(truths, answers, strict=True):
            truth, answer = truth[truth != _IGNORED], answer[truth != _IGNORED]
            true, found = (set(entities_in(self._named(side))) for side in (truth, answer))
            rows.append((len(true & found), len(true), len(found), (truth == answer).sum(), len(truth)))
        hits, true_count, found_count, right_words, words = np.array(rows).T
        entities = {
            "f1": ratio_of(2 * hits, true_count + found_count),
            "precision": ratio_of(hits, found_count),
            "recall": ratio_of(hits, true_count),
        }
        return (entities if true_count.any() else {}) | {"accuracy": ratio_of(right_words, words)}

    def _named(self, tags: Iterable[int]) -> list[str]:
        return [self._names[tag] if 0 <= tag < len(self._names) else OUTSIDE for tag in tags]

    def _refuse_another_numbering(self, truth: Array, answers: Array) -> None:
        """CoNLL-2003 on the hub numbers its tags in one order, and the models trained on it in another."""
        counted = (truth != _IGNORED) & (np.array(self._named(truth)) != OUTSIDE if self._names else True)
        pairs = Counter(zip(truth[counted].tolist(), answers[counted].tolist(), strict=True))
        renumbering: dict[int, int] = {}
        for (own, found), _ in pairs.most_common():
            if own not in renumbering and found not in renumbering.values():
                renumbering[own] = found
        as_given = sum(count for (own, found), count in pairs.items() if own == found)
        renumbered = sum(pairs[pair] for pair in renumbering.items() if self._named([pair[1]]) != [OUTSIDE])
        if renumbered >= max(_ENOUGH_WORDS, 0.8 * pairs.total(), 1.25 * as_given):
            own, found = next(pair for pair in renumbering.items() if pair[0] != pair[1])
            raise BenchError(
                f"{self.dataset.name}: its tags are numbered in another order than the net's. Where it has "
                f"{own}, the net answers {found} ({self._names[found]}). Write the tags as names."
            )


def _as_rows(tags: Array) -> Array:
    return np.where(tags < 0, np.nan, tags).astype(np.float32)


def _entity_steps(workload: Workload) -> StepPlan:
    output = scores_output(workload, 3, "a score for each token and tag")
    names = [own[0] for own in workload.card.labels]
    names += map(str, range(len(names), workload.summary().outputs[output][2]))
    return for_each_item([output], find_entities, names=names, is_left=Padder(workload).side.is_left)


def _example(path: Path, row: Row, words_column: str, tags_column: str, classes: Classes) -> Example:
    words, tags = row.listed(words_column), row.listed(tags_column, _SEPARATORS)
    if words and tags and len(words) != len(tags):
        raise BenchError(
            f"{path}:{row.line}: it has {len(words)} words and {len(tags)} tags. Give each word one tag."
        )
    numbers = [_IGNORED if tag == str(_IGNORED) else classes.number(tag, path, row.line) for tag in tags]
    return Example(row.line, tuple(words), numbers or None)
