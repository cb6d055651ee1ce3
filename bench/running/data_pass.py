"""Runs a cell's engine and its reference over the data, and saves their outputs if that was asked for."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from bench.calibration.scales import Scales
from bench.check.answers import Keep, NothingLeft, answer_all, reference_answers
from bench.check.reference import References
from bench.check.rounding import selected_outputs
from bench.check.saving import OutputFile
from bench.core.graph import Array
from bench.results.schema import Accuracy, Result
from bench.results.store import new_stem
from bench.running import outcome
from bench.running.attempt import Attempt
from bench.running.plan import Cell
from bench.running.scoring import scored
from bench.running.shipment import Shipment, has_unknown_scales
from bench.tasks.base import Task

SAMPLE_ITEMS = 200
_NO_FILES: list[Callable[[int], Keep | None]] = [lambda batch: None] * 2
_SEEDED = (
    "The weights are seeded, so a score would be chance and was not measured. "
    "Add --weights trained, or a file."
)


def will_score(attempt: Attempt) -> bool:
    task = attempt.cell.task
    return bool(task and not (attempt.cell.workload.is_seeded and task.needs_trained_weights))


def score(attempt: Attempt, references: References, shipment: Shipment) -> None:
    cell, task = attempt.cell, attempt.cell.task
    if cell.held_out:
        with suppress(NothingLeft):  # the items are copies of each other, so the cell stays unchecked
            attempt.result = _scored(attempt, references, shipment, cell.held_out)
    if not task or not will_score(attempt):
        attempt.warn(_SEEDED if task else None)
        return
    key = id(task), cell.workload.title, cell.workload.sha256, cell.device, cell.options
    if cell.shares_scores and attempt.result.status == "ok" and (lender := attempt.host.scored.get(key)):
        sample = _scored(attempt, references, shipment, task.limited(SAMPLE_ITEMS))
        if sample.outcome == attempt.result.outcome and _are_alike(sample.accuracy, lender[0]):
            attempt.result = outcome.warned(_with_scores(attempt.result, lender[0]), *lender[1])
            return
    earlier, verdict = attempt.result.warnings, attempt.result.outcome
    attempt.result = result = _scored(attempt, references, shipment, task)
    if cell.shares_scores and result.status == "ok" and result.outcome == verdict:
        attempt.host.scored.setdefault(key, (result.accuracy, result.warnings[len(earlier) :]))


def why_unproven(cell: Cell, result: Result, weight_bits: int = 8) -> str | None:
    """Says why a pass is not earned. Seeded inputs cannot show what 8 bits do to a trained network."""
    if cell.workload.is_seeded or result.real_scores:
        return None
    calibration = cell.calibration
    if calibration and isinstance(scales := calibration.source, Scales) and scales.fault:
        return f"with these scales {scales.fault} on the calibration items. Score it with --data"
    if calibration and not calibration.is_from_data:
        return "no real item has been through the engine. Give it --data or --calibration"
    if calibration and calibration.has_items:
        if cell.task:
            return "it was not scored on its data"
        return "no item was left to judge it on. Give --calibration more items that differ, or add --data"
    if has_unknown_scales(cell):
        return "its scales may come from no calibration at all. Score it with --data"
    if cell.summary.stored_precision == "int8" and weight_bits < 8:
        return (
            "sums of 8-bit products can saturate on this CPU, which seeded inputs may not show. Score it "
            "with --data, or give the fp32 file with --int8, which avoids that"
        )
    return None


def save_checked(attempt: Attempt, *sides: Mapping[str, Array]) -> None:
    """Saves the engine's and the reference's outputs for the check's inputs, where no data is scored."""
    if attempt.cell.extras.save_outputs and not will_score(attempt):
        with ExitStack() as files:
            names = [f"row {row}" for row in range(attempt.cell.batch)]
            for opened, outputs in zip(_files(attempt, files), sides, strict=True):
                if outputs and (keep := opened(attempt.cell.batch)):
                    keep(names, outputs)


def _scored(attempt: Attempt, references: References, shipment: Shipment, task: Task) -> Result:
    cell, connection = attempt.cell, attempt.connection
    attempt.enter("scoring")
    without, others_without = frozenset[str](), frozenset[str]()
    if shipment.quantized:
        without = shipment.quantized.digests
    elif cell.others_calibration:
        with attempt.host.working():
            others_without = frozenset(cell.others_calibration.source.digests)
    with ExitStack() as files:
        for_engine, for_reference = _files(attempt, files) if cell.task else _NO_FILES
        with attempt.host.feeding(connection.description.boot, attempt.load):
            answers = answer_all(
                connection, task, cell.batch, attempt.advance, without, others_without, for_engine(cell.batch)
            )
        # After a sample, the engine may still have to score the whole set.
        if task in (cell.task, cell.held_out):
            connection.release()
        attempt.enter("scoring the reference")
        with attempt.host.working():
            source, theirs, warning = reference_answers(
                references, cell.workload, task, answers, attempt.advance, for_reference
            )
    return scored(
        outcome.warned(attempt.result, warning), task, answers, source, theirs, is_held_out=not cell.task
    )


def _files(attempt: Attempt, files: ExitStack) -> list[Callable[[int], Keep | None]]:
    """Returns, for the engine and the reference, a function that opens its file for a batch size."""
    cell, result = attempt.cell, attempt.result
    if not (folder := cell.extras.save_outputs):
        return _NO_FILES
    stem = result.accuracy.saved_outputs or new_stem(
        result.created, cell.workload.name, cell.device.name, cell.precision, f"b{cell.batch}"
    )
    attempt.result = replace(result, accuracy=replace(result.accuracy, saved_outputs=stem))

    def opener(path: Path) -> Callable[[int], Keep]:
        def opened(batch: int) -> Keep:
            file = files.enter_context(OutputFile(path, cell.workload.summary(batch)))
            varying = list(selected_outputs(cell.workload.frontend.graph(batch)))
            return lambda names, outputs: file.add(names, outputs, varying)

        return opened

    return [opener(folder / f"{stem}.{side}.npz") for side in ("engine", "reference")]


def _are_alike(sample: Accuracy, whole: Accuracy) -> bool:
    """Returns whether two engines differ from the reference alike, as far as their intervals can tell."""
    ours, theirs = sample.metrics or {}, whole.metrics or {}
    pairs = [
        (metric.change_interval, theirs[name].change_interval)
        for name, metric in ours.items()
        if name in theirs
    ]
    margin = 1e-3  # intervals of engines that match the reference have almost no width
    return bool(pairs) and all(a and b and a[0] <= b[1] + margin and b[0] <= a[1] + margin for a, b in pairs)


def _with_scores(result: Result, lender: Accuracy) -> Result:
    taken = ("task", "metrics", "top1", "top5", "data", "held_out", "pace")
    return replace(
        result, accuracy=replace(result.accuracy, **{name: getattr(lender, name) for name in taken})
    )
