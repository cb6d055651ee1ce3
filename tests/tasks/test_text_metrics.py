"""Our metrics for texts equal their libraries' on any input."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.agent.steps.spans import entities_in
from bench.tasks.question_answering import scores_of_answer
from bench.tasks.ranking import ndcg, reciprocal_rank

PHRASES = st.lists(st.sampled_from(["The", "a", "cat", "Cat,", "sat", "it's", "-", "é"]), max_size=5).map(
    " ".join
)


@pytest.mark.usefixtures("torch")
@given(
    st.lists(st.sampled_from(["O", *(f"{prefix}-{kind}" for prefix in "BIES" for kind in ("PER", "A-B"))]))
)
def test_entities_are_those_of_seqeval(tags):
    from seqeval.metrics.sequence_labeling import get_entities

    assert set(entities_in(tags)) == set(get_entities(tags))


def test_other_schemes_of_tags():
    assert set(entities_in(["B-X", "L-X", "U-X", "I-X"])) == {("X", 0, 1), ("X", 2, 2), ("X", 3, 3)}
    assert set(entities_in(["SYM", "SYM", "O", "INTJ"])) == {("SYM", 0, 1), ("INTJ", 3, 3)}


@pytest.mark.usefixtures("torch")
@given(PHRASES, st.lists(PHRASES.map("{} dog".format), min_size=1, max_size=3))
def test_an_answer_scores_as_in_torchmetrics(answer, truths):
    from torchmetrics.functional.text import squad

    for found in (answer, f"{answer} dog"):
        theirs = squad({"id": "1", "prediction_text": found}, {"id": "1", "answers": {"text": truths}})
        assert scores_of_answer(found, truths) == pytest.approx(
            [float(theirs["f1"]), float(theirs["exact_match"])], abs=1e-3
        )


@pytest.mark.usefixtures("torch")
@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 3)), min_size=2, max_size=25))
def test_ndcg_is_that_of_scikit_learn_with_ties_too(passages):
    from sklearn.metrics import ndcg_score

    scores, grades = np.float32(passages).T
    assert ndcg(scores, grades) == pytest.approx(ndcg_score([grades], [scores], k=10))


def test_an_engine_that_gives_one_score_gains_nothing_from_the_file_s_order():
    assert reciprocal_rank(np.zeros(4), np.array([1, 0, 0, 0])) == 0.25
    assert reciprocal_rank(np.arange(11.0), np.eye(11)[0]) == reciprocal_rank(np.ones(2), np.zeros(2)) == 0
