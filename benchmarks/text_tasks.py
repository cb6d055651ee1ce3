"""The scores of a published tagger, question answerer and ranker, beside those of their own libraries.

    python -m benchmarks.text_tasks [tagger|answerer|ranker]...

The texts are made here. Their labels follow from the templates, which a model wrote, so they are
model-labelled.
"""

import contextlib
import itertools
import json
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from sentence_transformers import CrossEncoder
from sentence_transformers.cross_encoder.evaluation import CrossEncoderRerankingEvaluator
from seqeval import metrics
from torchmetrics.functional.text import squad

import bench
from bench.results.schema import Result

# Some names could be of another kind, so that the scores are not simply 100.
_PEOPLE = ("Marie Curie", "Isambard Kingdom Brunel", "Florence Nightingale", "Chinua Achebe", "Hokusai")
_GROUPS = ("Siemens", "Red Cross", "Oxford University Press", "Ajax")
_PLACES = ("Ouagadougou", "New South Wales", "Victoria")
_FACTS = list(itertools.product(_PEOPLE, _GROUPS, _PLACES))
Comparison = tuple[Result, dict[str, float]]


def scored(name: str, rows: Iterable[dict[str, Any]]) -> Result:
    Path("data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (result,) = bench.run(f"hf:{name}", weights="trained", data="data.jsonl", devices="cpu", out="results")
    assert result.outcome == "pass", result.reason
    return result


def tagger() -> Comparison:
    tag = transformers.pipeline("token-classification", name := "dslim/bert-base-NER", ignore_labels=[])
    rows, found = [], []
    for person, group, place in _FACTS:
        parts = [(person, "PER"), ("wrote to", ""), (group, "ORG"), ("from", ""), (place, "LOC"), (".", "")]
        words = [word for text, _ in parts for word in text.split()]
        tags = [
            f"{'I' if index else 'B'}-{kind}" if kind else "O"
            for text, kind in parts
            for index in range(len(text.split()))
        ]
        rows.append({"tokens": words, "ner_tags": tags})
        found.append(
            [token["entity"] for token in tag(" ".join(words)) if not token["word"].startswith("##")]
        )
    true = [row["ner_tags"] for row in rows]
    theirs = {
        key: 100 * getattr(metrics, f"{key}_score")(true, found) for key in ("f1", "precision", "recall")
    }
    return scored(name, rows), theirs


def answerer() -> Comparison:
    """transformers has no pipeline for this task, so the answer is the model's best span in the context."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name := "distilbert-base-cased-distilled-squad")
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(name)
    rows, found = [], []
    for number, (person, group, place) in enumerate(_FACTS):
        context = (
            f"After a winter in {place}, {person} wrote to the head of {group} about the price of paper. "
        )
        context += "The reply took many weeks to come, and said very little. " * (number % 12)
        questions = [
            ("Who got the letter?", group),
            ("Where was the winter spent?", place),
            ("Who wrote?", person),
        ]
        question, answer = questions[number // 3 % 3]
        rows.append(
            {"id": str(number), "question": question, "context": context, "answers": {"text": [answer]}}
        )
        tokens = tokenizer(question, context, return_tensors="pt")
        outputs, first = model(**tokens), tokens.sequence_ids().index(1)
        sums = outputs.start_logits[0, first:-1, None] + outputs.end_logits[0, first:-1]
        start, end = divmod(
            int(sums.where(torch.ones_like(sums).triu().tril(29) > 0, -torch.inf).argmax()), len(sums)
        )
        text = context[tokens.token_to_chars(first + start).start : tokens.token_to_chars(first + end).end]
        found.append({"id": str(number), "prediction_text": text})
    return scored(name, rows), {key: float(value) for key, value in squad(found, rows).items()}


def ranker() -> Comparison:
    rows = [
        {
            "query": f"which country was {person.split()[-1]} in when writing to {group}",
            "positive": [f"The letter that {person} sent to {group} bore a stamp of {_PLACES[0]}."],
            "negative": [
                *(
                    f"The letter that {other} sent to {group} bore a stamp of {_PLACES[1]}."
                    for other in _PEOPLE
                    if other != person
                ),
                *(
                    f"{person} was in the country when writing to {other}."
                    for other in _GROUPS
                    if other != group
                ),
                *(f"{group} has an office in {place}." for place in _PLACES),
            ],
        }
        for person, group in itertools.product(_PEOPLE, _GROUPS)
    ]
    theirs = CrossEncoderRerankingEvaluator(rows)(
        CrossEncoder(name := "cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu")
    )
    return scored(name, rows), {"ndcg10": 100 * theirs["ndcg@10"], "mrr10": 100 * theirs["mrr@10"]}


COMPARISONS: dict[str, Callable[[], Comparison]] = {f.__name__: f for f in (tagger, answerer, ranker)}


def main() -> None:
    print("| Network | Items | Metric | `bench` | Its library |\n|---|---:|---|---:|---:|")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch), torch.no_grad():
        for name in sys.argv[1:] or COMPARISONS:
            result, theirs = COMPARISONS[name]()
            items = result.accuracy.data and result.accuracy.data.items
            for metric, value in theirs.items():
                ours = result.metrics[metric].value
                print(
                    f"| `{result.workload.name}` | {items} | `{metric}` | {ours:.2f} | {value:.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
