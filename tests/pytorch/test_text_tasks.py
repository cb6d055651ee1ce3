"""The tasks on texts give the scores of seqeval, torchmetrics, scikit-learn and sentence-transformers."""

import csv
import json
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import bench
from bench.frontends.base import Card
from bench.tasks.table import choose_task, plan_task
from tests.support.helpers import write
from tests.support.modules import WORDS, run_one, saved_bert
from tests.support.texts import jsonl

pytestmark = pytest.mark.usefixtures("torch")
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
PLAIN = WORDS[:-2]


def words(seed, count):
    return random.Random(seed).choices(PLAIN, k=count)


def text(seed, count):
    return " ".join(words(seed, count))


def loaded(folder, kind):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(folder), getattr(transformers, kind).from_pretrained(
        folder
    )


def as_csv(rows, name="data.csv"):
    with open(name, "w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    return name


def assert_scores(result, task, **expected):
    assert (result.outcome, result.accuracy.task) == ("pass", task), result.reason
    assert list(result.metrics)[: len(expected)] == list(expected) and 1 < next(iter(expected.values())) < 99
    for name, value in expected.items():
        assert (result.metrics[name].value, result.metrics[name].reference) == pytest.approx(
            [value] * 2, abs=1e-3
        )


def assert_read_alike(net, first, *others):
    workload = bench.load_workload(net)
    tasks = [plan_task(workload, data) for data in (first, *others)]
    assert len({(task.name, task.dataset.sha256) for task in tasks}) == 1


@pytest.fixture
def tagged(torch):
    """Returns sentences with a tagger's own tags. A word such as `a,film` has several tokens."""
    kind = "BertForTokenClassification"
    tokenizer, model = loaded(saved_bert(kind=kind, id2label=dict(enumerate(TAGS))), kind)
    rows = []
    for seed in range(40):
        sentence = [
            word + ",film" * (seed % 3 == place) for place, word in enumerate(words(seed, 3 + seed % 7))
        ]
        tokens = tokenizer(sentence, is_split_into_words=True, return_tensors="pt")
        best = model(**tokens).logits[0].argmax(1).tolist()
        rows.append(
            {"tokens": sentence, "ner_tags": [best[tokens.word_ids().index(n)] for n in range(len(sentence))]}
        )
    return rows


def test_entities_are_counted_as_seqeval_does(tagged):
    from seqeval import metrics

    found = [[TAGS[tag] for tag in row["ner_tags"]] for row in tagged]
    true = [
        [tag if (n + place) % 5 else "B-LOC" for place, tag in enumerate(own)] for n, own in enumerate(found)
    ]
    rows = [
        {"id": n, "tokens": row["tokens"], "pos_tags": [44] * len(own), "ner_tags": own}
        for n, (row, own) in enumerate(zip(tagged, true, strict=True))
    ]
    names = ("f1", "precision", "recall", "accuracy")
    expected = {name: 100 * getattr(metrics, f"{name}_score")(true, found) for name in names}
    assert_scores(run_one("bert", data=jsonl(rows), batches=7), "token-classification", **expected)
    numbered = [
        row
        | {"ner_tags": np.array(list(map(TAGS.index, row["ner_tags"]))), "tokens": np.array(row["tokens"])}
        for row in rows
    ]
    spaced = [{"Words": " ".join(row["tokens"]), "Tags": " ".join(row["ner_tags"]).lower()} for row in rows]
    lines = (zip(row["tokens"], row["ner_tags"], strict=True) for row in rows)
    conll = "\r\n".join("".join(f"{word} NN {tag}\r\n" for word, tag in own) for own in lines)
    write("-DOCSTART- -X- O\r\n\r\n# id = 1\r\n" + conll, "test.txt")
    assert_read_alike(
        "bert", "data.jsonl", "test.txt", as_csv(rows), as_csv(numbered, "b.csv"), as_csv(spaced, "c.csv")
    )
    windowed = run_one("bert", data="data.jsonl", dims="sequence=6", precisions="int8")
    assert windowed.accuracy.data.items <= 36 and "f1" in windowed.metrics
    with pytest.raises(bench.BenchError, match=r"data.jsonl:1: it has 3 words and 1 tags"):
        run_one("bert", data=jsonl([rows[0] | {"ner_tags": ["O"]}]))


def test_tags_that_are_numbered_in_another_order_give_no_score(tagged):
    assert run_one("bert", data=jsonl(tagged)).metrics["f1"].value == 100
    result = run_one(
        "bert",
        data=jsonl(row | {"ner_tags": [(0, 3, 4, 1, 2)[tag] for tag in row["ner_tags"]]} for row in tagged),
    )
    assert not result.metrics and "numbered in another order" in result.reason


@pytest.mark.parametrize(("length", "may_abstain"), [(32, False), (16, True)])
def test_answers_are_scored_as_torchmetrics_does(torch, length, may_abstain):
    from torchmetrics.functional.text import squad

    tokenizer, model = loaded(
        saved_bert(kind="BertForQuestionAnswering", id2label={0: "a", 1: "b"}), "BertForQuestionAnswering"
    )
    rows, found = [], []
    for seed in range(30):
        question, context = text(seed, 3), text(100 + seed, 6 + seed % 18).title()
        cutting = {"max_length": length, "stride": (length - 6) // 2, "truncation": "only_second"}
        windows = tokenizer(
            question, context, return_overflowing_tokens=True, return_offsets_mapping=True, **cutting
        )
        spans, nothing = [], []
        for row, offsets in enumerate(windows["offset_mapping"]):
            scores = model(
                **{name: torch.tensor([windows[name][row]]) for name in ("input_ids", "token_type_ids")}
            )
            starts, ends = scores.start_logits[0].tolist(), scores.end_logits[0].tolist()
            own = [place for place, part in enumerate(windows.sequence_ids(row)) if part == 1]
            spans += (
                (starts[a] + ends[b], context[offsets[a][0] : offsets[b][1]])
                for a in own
                for b in own
                if a <= b
            )
            nothing.append(starts[0] + ends[0])
        found.append("" if may_abstain and min(nothing) > max(spans)[0] else max(spans)[1])
        true = [] if may_abstain and seed % 4 == 0 else [text(seed, 2), max(spans)[1] + " plot" * (seed % 2)]
        rows.append(
            {
                "question": question,
                "context": context,
                "answers": {"text": true, "answer_start": [0] * len(true)},
            }
        )
    truths = [
        [one for one in row["answers"]["text"] if set(one.lower().split()) - {"a", "the"}] or [""]
        for row in rows
    ]
    expected = squad(
        [{"id": str(n), "prediction_text": answer} for n, answer in enumerate(found)],
        [{"id": str(n), "answers": {"text": own}} for n, own in enumerate(truths)],
    )
    result = run_one("bert", data=jsonl(rows), batches=7, dims={"sequence": length})
    assert_scores(
        result, "question-answering", f1=float(expected["f1"]), exact_match=float(expected["exact_match"])
    )
    assert result.accuracy.data.items == 30
    parts = [
        {
            "context": row["context"],
            "qas": [
                {"question": row["question"], "answers": [{"text": one} for one in row["answers"]["text"]]}
            ],
        }
        for row in rows
    ]
    nested = write(json.dumps({"data": [{"paragraphs": parts}]}, indent=1), "squad.json")
    arrays = [
        row | {"answers": {key: np.array(own, object) for key, own in row["answers"].items()}} for row in rows
    ]
    assert_read_alike("bert", "data.jsonl", nested, as_csv(rows), as_csv(arrays, "b.csv"))


def test_ranking_equals_the_library_s_evaluator_and_scikit_learn():
    from sentence_transformers import CrossEncoder
    from sentence_transformers.cross_encoder.evaluation import CrossEncoderRerankingEvaluator
    from sklearn.metrics import ndcg_score

    (library := CrossEncoder(str(saved_bert(id2label={0: "LABEL_0"})), device="cpu")).save(
        "saved", create_model_card=False
    )
    passages = [[text(100 * seed + n, 6) for n in range(4 + seed)] for seed in range(12)]
    rows = [
        {"query": text(seed, 4), "positive": own[:2], "negative": own[2:]}
        for seed, own in enumerate(passages)
    ]
    theirs = CrossEncoderRerankingEvaluator(rows)(library)
    for net in ("bert", "saved"):
        result = run_one(net, data=jsonl(rows), batches=5, dims="sequence=16")
        assert_scores(result, "ranking", ndcg10=100 * theirs["ndcg@10"], mrr10=100 * theirs["mrr@10"])
    flags = [[int(n < 2) for n in range(len(own))] for own in passages]
    both = list(zip([row["query"] for row in rows], passages, flags, strict=True))
    flat = [
        {"query": query, "passage": one, "label": flag}
        for query, own, marks in both
        for one, flag in zip(own, marks, strict=True)
    ]
    listed = [{"query": query, "docs": own, "labels": marks} for query, own, marks in both]
    marco = [
        {"query": query, "passages": {"is_selected": marks, "passage_text": own}}
        for query, own, marks in both
    ]
    assert_read_alike("bert", "data.jsonl", as_csv(flat), as_csv(listed, "b.csv"), jsonl(marco, "c.jsonl"))

    graded = [row | {"label": n * n % 4 + n % 2 / 2} for n, row in enumerate(flat)]
    groups = [[row for row in graded if row["query"] == query] for query, _, _ in both]
    expected = [
        ndcg_score(
            [[r["label"] for r in own]], [library.predict([(r["query"], r["passage"]) for r in own])], k=10
        )
        for own in groups
    ]
    random.Random(0).shuffle(graded)
    exact, quantized = bench.run(
        "bert", data=as_csv(graded), batches=5, dims="sequence=16", devices="cpu", precisions=["fp32", "int8"]
    )
    assert_scores(exact, "ranking", ndcg10=100 * np.mean(expected))
    assert [
        data.items for data in (exact.accuracy.data, exact.accuracy.held_out, quantized.accuracy.data)
    ] == [12, 11, 11]
    assert exact.accuracy.held_out.items_sha256 == quantized.accuracy.data.items_sha256
    one_each = as_csv([own[0] | {"label": 1} for own in groups])
    assert plan_task(bench.load_workload("bert"), one_each).name == "text-classification"


def test_several_labels_are_scored_as_the_pipeline_and_scikit_learn_do():
    import transformers
    from sklearn.metrics import accuracy_score, f1_score

    folder, names = saved_bert(problem_type="multi_label_classification"), ["Sour", "Plain", "Sweet"]
    texts = [text(seed, 2 + seed % 9) for seed in range(40)]
    answers = transformers.pipeline("text-classification", str(folder), top_k=None)(texts)
    found = np.array(
        [[{one["label"]: one["score"] for one in own}[name] > 0.5 for name in names] for own in answers]
    )
    true = (found ^ (np.random.default_rng(0).random(found.shape) < 0.2)).astype(int)
    both = list(zip(texts, true.tolist(), strict=True))
    numbered = jsonl({"text": one, "labels": np.flatnonzero(flags).tolist()} for one, flags in both)
    assert_scores(
        run_one("bert", data=numbered, batches=7, dims="sequence=16"),
        "multi-label",
        f1=100 * f1_score(true, found, average="micro"),
        macro_f1=100 * f1_score(true, found, average="macro"),
        exact_match=100 * accuracy_score(true, found),
    )
    assert_read_alike(
        "bert",
        numbered,
        jsonl(({"text": one, "labels": list(map(float, flags))} for one, flags in both), "b.jsonl"),
        as_csv([{"text": one, "labels": "; ".join(np.compress(flags, names))} for one, flags in both]),
        as_csv(
            [{"id": 7, "comment_text": one} | dict(zip(names, flags, strict=True)) for one, flags in both],
            "b.csv",
        ),
    )


def test_pictures_and_arrays_may_have_several_labels(torch):
    from PIL import Image

    module = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Sigmoid())
    flags = np.array([[1, 0, 1], [0, 1, 0], [1, 1, 0], [0, 0, 0]])
    options = {"input_shapes": "1x3x8x8", "task": "multi-label"}
    for number, own in enumerate(flags):
        write("", f"set/{number}.png")
        Image.new("RGB", (9, 9), tuple(255 * own)).save(f"set/{number}.png")
    as_csv(
        [
            {"file_name": f"{n}.png", "labels": np.flatnonzero(own | (n == 3)).tolist()}
            for n, own in enumerate(flags)
        ],
        "set/metadata.csv",
    )
    result = run_one(module, data="set", preprocess="inception", **options)
    assert (result.metrics["exact_match"].value, result.metrics["f1"].value) == (
        75,
        pytest.approx(1000 / 13, abs=1e-3),
    )
    np.savez(
        "a.npz", input=np.float32(np.broadcast_to(flags[..., None, None] - 0.5, (4, 3, 8, 8))), labels=flags
    )
    assert run_one(module, data="a.npz", **options).metrics["f1"].value == 100
    stated = replace(bench.load_workload(module, input_shapes="1x3x8x8"), card=Card("multi-label"))
    forms = ["set", "set/metadata.csv", "a.npz", write("0.png 1", "set/val.txt")]
    assert [choose_task(stated, Path(data))[0] for data in forms] == ["multi-label"] * 3 + ["classification"]


@pytest.mark.parametrize(
    ("kind", "row", "task"),
    [
        ("BertModel", {"text": "a film", "label": 1}, None),
        ("BertForMaskedLM", {"text": "a film", "label": 1}, None),
        ("BertForQuestionAnswering", {"question": "a film", "context": "the plot", "label": 1}, None),
        ("BertForTokenClassification", {"tokens": ["a"], "ner_tags": [0]}, "agreement"),
    ],
)
def test_labels_that_a_task_would_not_read_are_refused(kind, row, task):
    workload = bench.load_workload(saved_bert(kind=kind, id2label={0: "a", 1: "b"}), dims="sequence=8")
    with pytest.raises(bench.BenchError, match=f'labels in "{list(row)[-1]}", which the task'):
        plan_task(workload, jsonl([row]), task)
    assert plan_task(workload, jsonl([dict(list(row.items())[:-1])])).name in ("embedding", "agreement")
    with pytest.raises(bench.BenchError, match='labels in "label"'):
        plan_task(workload, write("text,label\na film,1", "a.txt"), "agreement")
    np.savez("a.npz", labels=np.zeros((1, 8)), **workload.inputs(1))
    with pytest.raises(bench.BenchError, match='labels in "labels"'):
        plan_task(workload, "a.npz")


@pytest.mark.parametrize("name", ["tagger", "answerer", "ranker"])
def test_a_published_model_scores_as_its_library_does(hub, torch, name, monkeypatch):
    from benchmarks import text_tasks

    # Twelve facts still have every name, every kind of question and every length of context.
    monkeypatch.setattr(text_tasks, "_FACTS", text_tasks._FACTS[::5])
    monkeypatch.setattr(text_tasks, "_PEOPLE", text_tasks._PEOPLE[:2])  # whom the ranker's queries ask about
    with torch.no_grad():
        result, theirs = text_tasks.COMPARISONS[name]()
    assert {key: result.metrics[key].value for key in theirs} == pytest.approx(theirs, abs=1e-3)
    assert min(theirs.values()) < 100  # or a scorer that counts no mistake would pass
