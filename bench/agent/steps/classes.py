"""Steps that turn an item's scores into its classes."""

from typing import Dict

import numpy as np

from .items import Array


def top_classes(
    outputs: Dict[str, Array], output: str, count: int, are_logits: bool = False
) -> Dict[str, Array]:
    """Returns the best classes and their probabilities. Scores with NaN or infinity give the class -1."""
    scores = outputs[output].ravel().astype(np.float32)
    count = min(count, len(scores))
    highest = scores.max()
    if not highest < np.inf:
        return {"classes": np.full(count, -1, np.int64), "scores": np.full(count, np.nan, np.float32)}
    # Only the few best are sorted. The lower class wins a tie, as with argmax.
    best = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    best = best[np.argsort(-scores[best], kind="mergesort")[:count]]
    if highest > -np.inf and (are_logits or highest > 1 or scores.min() < 0):
        scores = np.exp(scores - highest)
        scores /= scores.sum()
    return {"classes": best, "scores": scores[best]}


def both_classes(outputs: Dict[str, Array], output: str, threshold: float) -> Dict[str, Array]:
    """Reads one score as that of the second of two classes. It is a logit if the threshold is 0."""
    score = float(outputs[output].ravel()[0])
    if not score < np.inf:
        return {"classes": np.array([-1, -1]), "scores": np.full(2, np.nan)}
    second = score if threshold else (1 + np.tanh(score / 2)) / 2
    classes = np.array([1, 0] if score > threshold else [0, 1])
    return {"classes": classes, "scores": np.array([1 - second, second])[classes]}


def found_classes(outputs: Dict[str, Array], classes: str, scores: str) -> Dict[str, Array]:
    """Returns the best classes and their probabilities from an engine that finds them itself."""
    is_sound = np.isfinite(outputs[scores]).all()
    return {
        "classes": np.where(is_sound, outputs[classes], -1).astype(np.int64),
        "scores": outputs[scores].copy(),
    }


def present_classes(outputs: Dict[str, Array], output: str, threshold: float) -> Dict[str, Array]:
    """Returns each class whose score passes the threshold, best first. They are logits if that is 0."""
    every = outputs[output].ravel().astype(np.float32)
    classes = np.flatnonzero(every > threshold)
    classes = classes[np.argsort(-every[classes], kind="mergesort")]
    scores = every[classes] if threshold else 1 / (1 + np.exp(-every[classes]))
    return {"classes": classes, "scores": scores, "all_scores": every}
