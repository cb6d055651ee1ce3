"""Writes accuracy on labelled data into a result, with what it suggests is wrong."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bench.accuracy.reference import Source
from bench.accuracy.rounding import COARSE
from bench.accuracy.scoring import NO_ANSWER, Answers, Task, paired_change, percent
from bench.graph import Array
from bench.matrix.outcome import NARROW_DOWN, failed, warned
from bench.precision import QUANTIZED
from bench.results.schema import DataScores, Result, Score

MIN_AGREEMENT = 90.0
# Honest INT8 changes the top class of a small net for one picture in ten, and more.
MIN_COARSE_AGREEMENT = 70.0
_NEAR_CHANCE_POINTS = 2.0
_FILES_NAMED = 1000
_FILES_IN_A_WARNING = 5


def scored(
    result: Result, task: Task, engine: Answers, source: Source | None, theirs: Array | None
) -> Result:
    """A result that has failed its check stays failed, for that reason."""
    data = _scores(task, engine, source, theirs)
    accuracy = replace(result.accuracy, top1=data.engine.top1, top5=data.engine.top5, data=data)
    if rest := engine.held_out:
        shared = None if theirs is None else theirs[np.isin(engine.places, rest.places)]
        accuracy = replace(accuracy, held_out=_scores(task, rest, source, shared))
    doubts = _warnings(task, data, _labels(task, engine), engine.best[:, 0])
    result = warned(replace(result, accuracy=accuracy), *task.dataset.warnings, *doubts)
    change, paired = data.top1_change, data.top1_change_interval
    if result.quantization and change and paired and paired[1] < 0:
        remedy = "--max-drop 1 finds the layers to keep in higher precision"
        result = warned(result, f"Top-1 is {-change:.1f} points below {source}'s, beyond chance. {remedy}.")
    if result.status == "ok" and (problem := _fault(task, data, engine, theirs, result.precision)):
        return failed(replace(result, accuracy=replace(accuracy, verdict="fail")), problem)
    return result


def _labels(task: Task, engine: Answers) -> Array:
    return np.array([task.dataset.items[place].label for place in engine.places])


def _scores(task: Task, engine: Answers, source: Source | None, theirs: Array | None) -> DataScores:
    labels = _labels(task, engine)
    unreadable = [f"{task.dataset.items[place].name} ({why})" for place, why in engine.skipped.items()]

    def score(best: Array) -> Score:
        return Score(*percent(best[:, 0] == labels), *percent((best == labels[:, None]).any(axis=1)))

    agreement, interval = (None, None) if theirs is None else percent(engine.best[:, 0] == theirs[:, 0])
    hits = engine.best[:, 0] == labels
    change, paired = (None, None) if theirs is None else paired_change(hits, theirs[:, 0] == labels)
    return DataScores(
        name=task.dataset.path.absolute().name,
        items=len(labels),
        unreadable=len(unreadable),
        unreadable_items=unreadable[:_FILES_NAMED],
        tensors_sha256=engine.tensors_sha256,
        engine=score(engine.best),
        reference=None if theirs is None else score(theirs),
        reference_source=source,
        agreement=agreement,
        agreement_interval=interval,
        top1_change=change,
        top1_change_interval=paired,
        items_sha256=task.dataset.sha256_of(engine.places),
    )


def _fault(task: Task, data: DataScores, engine: Answers, theirs: Array | None, precision: str) -> str | None:
    """Real pictures can break an engine that seeded inputs do not."""

    def remedy(place: int) -> str:
        if precision in QUANTIZED:
            return f"Try another --calibrator, or --max-drop 1. {NARROW_DOWN}"
        return f"To find the layer, give the same options to `bench diagnose`, with --item {place}."

    least = MIN_COARSE_AGREEMENT if precision in COARSE else MIN_AGREEMENT
    broken = engine.best[:, 0] == NO_ANSWER
    if broken.any():
        place = int(engine.places[broken][0])
        return (
            f"the scores have NaN or infinity for {broken.sum():,} items, "
            f"first {task.dataset.items[place].name}. " + remedy(place)
        )
    if theirs is not None and data.agreement_interval and data.agreement_interval[1] < least:
        place = int(engine.places[engine.best[:, 0] != theirs[:, 0]][0])
        return (
            f"its top class is {data.reference_source}'s for only {data.agreement:.1f}% of the items. "
            + remedy(place)
        )
    return None


def _warnings(task: Task, data: DataScores, labels: Array, guesses: Array) -> Iterator[str]:
    if data.unreadable:
        named = "; ".join(data.unreadable_items[:_FILES_IN_A_WARNING])
        more = (
            "; and those in accuracy.data.unreadable_items" if data.unreadable > _FILES_IN_A_WARNING else ""
        )
        total = data.unreadable + data.items
        yield f"{data.unreadable:,} of {total:,} items cannot be read, and are left out: {named}{more}."
    chance = 100 / task.classes
    best = max(data.engine, data.reference or data.engine, key=lambda score: score.top1)
    if best.top1_interval[0] > chance + _NEAR_CHANCE_POINTS or best.top1 > (chance + 100) / 2:
        return
    causes = [
        "labels in another order than the net's classes (ImageNet's devkit has its own)",
        "the wrong --scale, --mean or --std (0 to 255 against 0 to 1)",
        "the wrong --channels",
        "weights that are untrained, or another net's",
    ]
    for shift, way in ((1, "high"), (-1, "low")):
        if (share := percent(guesses + shift == labels))[1][0] > chance + _NEAR_CHANCE_POINTS:
            causes.insert(0, f"labels one too {way}, as {share[0]:.0f}% are")
    likely = "; ".join(causes)
    yield f"Top-1 is {data.engine.top1:.1f}%, near chance ({chance:.2g}%). Likely causes: {likely}."


def recipe_warnings(task: Task, input_shape: tuple[int, ...], is_default: bool) -> Iterator[str]:
    recipe = task.dataset.recipe
    if not task.dataset.has_pictures:
        if not is_default:
            yield "The data is tensors, which are fed as they are. No preprocessing was applied."
        return
    if not (recipe.mean or recipe.mean_file) and recipe.scale == 1:
        yield "No mean is subtracted. Most ImageNet nets need --mean 104,117,123; --mean 0 says none."
    if 2 * (side := max(input_shape[-3:])) < min(recipe.size):
        yield f"Pictures of {min(recipe.size)} are cropped to {side}. For whole ones, add --size {side}."
