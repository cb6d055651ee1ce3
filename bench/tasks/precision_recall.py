"""Computes COCO's mean average precision with pycocotools, and again for resampled pictures."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np

from bench.core.graph import Array
from bench.data.coco import Box

_MAX_BOXES = 100  # COCO counts no more of one class in one picture
_ALL_OVERLAPS = slice(None)


class Matching:
    """Pairs found boxes with true ones. pycocotools does that once, and gives the score of the set itself."""

    def __init__(self, truths: Sequence[Sequence[Box]], found: Array, categories: Sequence[int]) -> None:
        """`found` has, for each picture and box, its left, top, width, height, score and category."""
        from pycocotools.coco import COCO
        from pycocotools.cocoeval import COCOeval

        true = [
            (p, box.category_id, box.bbox, box.iscrowd, 1.0) for p, own in enumerate(truths) for box in own
        ]
        ours = [
            (p, int(b[5]), b[:4].tolist(), 0, float(b[4]))
            for p, own in enumerate(found)
            for b in own
            if b[4] > 0
        ]
        sides = COCO(), COCO()
        with redirect_stdout(io.StringIO()):
            for side, boxes in zip(sides, (true, ours), strict=True):
                side.dataset = {
                    "images": [{"id": picture} for picture in range(len(truths))],
                    "categories": [{"id": category} for category in categories],
                    "annotations": [_annotation(number, *box) for number, box in enumerate(boxes, 1)],
                }
                side.createIndex()
            run = COCOeval(*sides, "bbox")
            run.params.areaRng, run.params.areaRngLbl, run.params.maxDets = (
                [[0, np.inf]],
                ["all"],
                [_MAX_BOXES],
            )
            run.evaluate()
            run.accumulate()
        self._precision, self._recalls = run.eval["precision"], run.params.recThrs
        entries = [
            list(filter(None, run.evalImgs[s : s + len(truths)]))
            for s in range(0, len(run.evalImgs), len(truths))
        ]
        self._categories = [_Category(own, len(truths)) for own in entries if own]

    def score(self, weights: Array, overlaps: slice = _ALL_OVERLAPS) -> float:
        """Returns the mAP, over these of the ten thresholds, if each picture counts `weights` times."""
        if (weights == 1).all():
            return (
                float(known.mean())
                if (known := self._precision[overlaps][self._precision[overlaps] > -1]).size
                else np.nan
            )
        return self.weighted(weights, overlaps)

    def weighted(self, weights: Array, overlaps: slice = _ALL_OVERLAPS) -> float:
        present = [one for one in self._categories if one.truths @ weights]
        return (
            float(np.mean([one.precision(weights, overlaps, self._recalls) for one in present]))
            if present
            else np.nan
        )


class _Category:
    def __init__(self, entries: list[dict[str, Any]], pictures: int) -> None:
        order = np.argsort(-np.concatenate([entry["dtScores"] for entry in entries]), kind="stable")
        self._owners = np.concatenate([np.full(len(e["dtScores"]), e["image_id"]) for e in entries])[order]
        matched, ignored = (
            np.concatenate([e[key] for e in entries], axis=1)[:, order] > 0
            for key in ("dtMatches", "dtIgnore")
        )
        self._hits, self._counted = matched & ~ignored, ~ignored
        self.truths = np.zeros(pictures)
        for entry in entries:
            self.truths[entry["image_id"]] = np.count_nonzero(entry["gtIgnore"] == 0)

    def precision(self, weights: Array, overlaps: slice, recalls: Array) -> float:
        hits, counted = (
            np.cumsum(part[overlaps] * weights[self._owners], axis=1) for part in (self._hits, self._counted)
        )
        best = np.maximum.accumulate((hits / counted.clip(1))[:, ::-1], axis=1)[:, ::-1]
        reached = hits / (self.truths @ weights)
        return float(
            np.mean(
                [np.append(b, 0)[np.searchsorted(r, recalls)] for b, r in zip(best, reached, strict=True)]
            )
        )


def _annotation(
    number: int, picture: int, category: int, box: Sequence[float], crowd: int, score: float
) -> dict[str, Any]:
    sizes = {"bbox": list(box), "area": box[2] * box[3]}
    return {
        "id": number,
        "image_id": picture,
        "category_id": category,
        "iscrowd": crowd,
        "score": score,
    } | sizes
