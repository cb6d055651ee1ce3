"""Steps that turn the scores of an item's rows of tokens into entities, an answer's text or a ranking."""

from typing import Any, Dict, Iterable, List, Optional, Sequence, Tuple

import numpy as np

from .items import Array
from .tokens import TokenRow, token_places

OUTSIDE = "O"
ENTITY_STARTS, ENTITY_ENDS = ("B", "S", "U"), ("E", "S", "L", "U")
Entity = Tuple[str, int, int]  # its type, its first word and its last


def entities_in(tags: Sequence[str]) -> List[Entity]:
    """Reads tags such as B-PER in any of the IOB schemes. A run of a tag without a prefix is one entity."""
    entities: List[Entity] = []
    open_type = None
    for index, tag in enumerate(tags):
        prefix, kind = ("I", tag)
        if tag[:1] in (*ENTITY_STARTS, *ENTITY_ENDS, "I") and tag[1:2] in ("", "-", "_"):
            prefix, kind = tag[0], tag[2:]
        if tag != OUTSIDE and kind == open_type and prefix not in ENTITY_STARTS:
            entities[-1] = kind, entities[-1][1], index
        elif tag != OUTSIDE:
            entities.append((kind, index, index))
        open_type = None if tag == OUTSIDE or prefix in ENTITY_ENDS else kind
    return entities


def best_tags(scores: Array) -> Array:
    """Returns the best along the last axis, or -1 where the scores have NaN or infinity."""
    return np.where(scores.max(axis=-1) < np.inf, scores.argmax(axis=-1), -1)


def find_entities(
    rows: List[List[Array]], note: Dict[str, Any], names: Sequence[str], is_left: bool
) -> Dict[str, Any]:
    """Returns the entities with their characters' span, and each token's tag and first character.

    A word's tag is that of its first token. An entity's score is the mean probability of its words' tags.
    """
    scores, spans, words = [], [], []
    for window, (row,) in zip(note["windows"], rows):
        own = np.flatnonzero(window["spans"][:, 0] >= 0)
        scores.append(row[token_places(len(window["ids"]), len(row), is_left)][own])
        spans.append(window["spans"][own])
        words += [window["words"][index] for index in own]
    logits, (starts, ends) = np.concatenate(scores).astype(np.float32), np.concatenate(spans).T
    tags, text = best_tags(logits), note["text"]
    firsts = [index for index, word in enumerate(words) if not index or word != words[index - 1]]
    lasts = [index - 1 for index in firsts[1:]] + [len(words) - 1]
    entities = []
    for label, first, last in entities_in([names[tag] if tag >= 0 else OUTSIDE for tag in tags[firsts]]):
        part = logits[firsts[first : last + 1]]
        score = float(np.mean(1 / np.exp(part - part.max(axis=1, keepdims=True)).sum(axis=1)))
        end = int(ends[lasts[last]])
        found = text[starts[firsts[first]] : end].lstrip()  # some tokens start with the space before them
        entities.append(
            {"label": label, "text": found, "start": end - len(found), "end": end, "score": score}
        )
    return {"entities": entities, "tags": tags, "starts": starts}


def best_span(
    windows: Sequence[TokenRow], rows: Iterable[Any], longest: int, mark: Optional[int], is_left: bool
) -> Tuple[int, int, float, float]:
    """Returns the characters and the score of the best span in any window, and the score of no answer.

    Each row has the scores of the starts and of the ends. The token `mark` stands for no answer.
    """
    span, best, nothing = (0, 0), -np.inf, np.inf
    for window, row in zip(windows, rows):
        place = token_places(len(window["ids"]), row[0].size, is_left)
        starts, ends = (side.ravel()[place].astype(np.float32) for side in row)
        marked = int(np.argmax(np.asarray(window["ids"]) == mark)) if mark is not None else 0
        nothing = min(nothing, starts[marked] + ends[marked])
        own = np.flatnonzero(window["spans"][:, 0] >= 0)
        if not len(own):
            continue
        lasts = np.minimum(own[:, None] + np.arange(longest), own[-1])
        sums = starts[own, None] + ends[lasts]
        first, more = divmod(int(sums.argmax()), longest)
        if sums[first, more] > best:
            best = sums[first, more]
            span = window["spans"][own[first], 0], window["spans"][lasts[first, more], 1]
    return int(span[0]), int(span[1]), float(best), float(nothing)


def find_answer(
    rows: List[List[Array]],
    note: Dict[str, Any],
    longest: int,
    mark: Optional[int],
    is_left: bool,
    may_abstain: bool,
) -> Dict[str, Any]:
    """Returns the answer's text and span, with the sum of its two logits. No answer is an empty text."""
    start, end, score, nothing = best_span(note["windows"], rows, longest, mark, is_left)
    if may_abstain and nothing > score:
        start, end, score = 0, 0, nothing
    if not all(side.max() < np.inf for row in rows for side in row):
        start, end, score = 0, 0, np.nan
    return {"text": note["text"][start:end], "start": start, "end": end, "score": score}


def relevance(scores: Array) -> Array:
    """Returns one number for each row. Of two scores, the second is that of a relevant passage."""
    scores = scores.astype(np.float32).reshape(len(scores), -1)
    return scores[:, 0] if scores.shape[1] == 1 else scores[:, 1] - scores[:, 0]


def rank_passages(rows: List[List[Array]]) -> Dict[str, Array]:
    """Returns the passages' numbers from the best to the worst, and their scores as they were given."""
    scores = relevance(np.array([row[0] for row in rows]))
    return {"order": np.argsort(-scores, kind="mergesort"), "scores": scores}
