"""Gives answers their labels, and prints each kind of answer."""

from typing import Any, Dict, List

import numpy as np

from .settings import LEAST_SCORE

Answer = Dict[str, Any]


def with_labels(answer: Answer, labels: List[str]) -> Answer:
    return dict(
        answer, labels=[labels[own] if 0 <= own < len(labels) else str(own) for own in answer["classes"]]
    )


def with_shares(answer: Answer) -> Answer:
    """Adds the classes that a mask has, the largest first, with each one's share of the pixels."""
    classes, counts = np.unique(answer["mask"], return_counts=True)
    order = np.argsort(-counts, kind="mergesort")
    return dict(answer, classes=classes[order], shares=counts[order] / counts.sum())


def print_classes(item: Any, answer: Answer) -> None:
    print(item)
    for score, label in zip(answer["scores"], answer["labels"]):
        print(f"  {score:6.1%}  {label}")


def print_boxes(item: Any, answer: Answer) -> None:
    print(item)
    for score, label, box in zip(answer["scores"], answer["labels"], answer["boxes"]):
        if not score < LEAST_SCORE:
            place = "left {:.0f}, top {:.0f}, right {:.0f}, bottom {:.0f}".format(*box)
            print(f"  {score:6.1%}  {label}: {place}")


def print_shares(item: Any, answer: Answer) -> None:
    print(item)
    for share, label in zip(answer["shares"], answer["labels"]):
        print(f"  {share:6.1%} of the pixels  {label}")


def print_entities(item: Any, answer: Answer) -> None:
    print(item)
    for entity in answer["entities"]:
        print("  {score:6.1%}  {label}: {text}".format(**entity))


def print_ranking(item: Any, answer: Answer) -> None:
    print(item[0])
    for place in answer["order"]:
        print(f"  {answer['scores'][place]:7.3f}  {item[1 + place]}")


def print_text(item: Any, answer: Answer) -> None:
    print(item if isinstance(item, str) else item[0])
    print("  " + answer["text"])


def print_outputs(item: Any, answer: Answer) -> None:
    """Prints the first values of each array. --json gives them all."""
    print(item)
    for name, values in answer.items():
        first = " ".join(f"{value:.5g}" for value in np.ravel(values)[:8].tolist())
        print(f"  {name} {list(np.shape(values))}: {first}{' ...' if np.size(values) > 8 else ''}")
