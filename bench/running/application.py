"""Measures the whole of an application: its engines are opened together, checked as one, and timed."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from bench.agent.applications.wiring import value_of
from bench.agent.wire import Fields
from bench.check.answers import Answers
from bench.check.application_reference import NoReference, ReferencePipeline, with_reference
from bench.check.applications import ApplicationCheck
from bench.core.errors import BenchError
from bench.core.graph import Array
from bench.core.notices import Warn
from bench.data.sets import Batch, ItemSet, spread
from bench.devices.applications import OpenApplication
from bench.devices.link import AgentError, AgentLost, not_understood
from bench.devices.pipe import Cancelled
from bench.precision.targets import Target
from bench.results.schema import TOP1, Accuracy, Result
from bench.running.application_plan import ApplicationCell
from bench.running.building import Build, build_engines
from bench.running.measuring import run_scenarios
from bench.running.observer import Stage
from bench.running.outcome import blank_result, failed, unchecked, warned
from bench.running.pipeline import MAX_TIMED_ITEMS, with_pipeline
from bench.running.scoring import scored
from bench.running.testbed import Testbed
from bench.tasks.applications import SameAnswers, as_outputs, seeded_items
from bench.tasks.classification import TOP
from bench.workloads.applications import application_of

_TRACED_ITEMS = 200  # each stage is checked on these first items, and the whole on all
_MAX_TIMED_BYTES = 2**27  # the timed inputs stay in the device's memory


@dataclass
class _Pass:
    """What one pass over the items has found."""

    check: ApplicationCheck | None = None
    source: str | None = None
    places: list[int] = field(default_factory=list)
    skipped: dict[int, str] = field(default_factory=dict)
    digest: Any = field(default_factory=hashlib.sha256)
    timed_items: int = 0
    # The task's rows on the device and on the host, for as long as every answer has fitted the task.
    rows: tuple[list[Array], list[Array]] | None = None
    ranked: int = TOP  # the fewest classes that an answer ranks


def run_application(cell: ApplicationCell, bed: Testbed, results: Mapping[str | None, Result]) -> Result:
    """`results` has those of its networks, by the hashes of their cells."""
    result = blank_result(cell, bed.device)
    parts = {name: results[part.sha256] for name, part in cell.parts.items()}
    if reason := cell.why_unsupported(bed.device):
        return replace(result, status="unsupported", reason=reason)
    for name, part in sorted(parts.items(), key=lambda pair: pair[1].status != "failed"):
        if part.status != "ok":
            reason = f'the network of the stage "{name}" is not usable: {part.reason}'
            return replace(
                result, status=part.status, reason=reason, accuracy=Accuracy(part.accuracy.verdict)
            )
    result = _with_parts(result, parts)
    try:
        task = cell.task or cell.held_out
        items = task.dataset if task else seeded_items(cell.workload, cell.batch)
        device, build = _open(cell, bed)
        bed.enter(Stage.CHECKING)
        result, found = _through_the_items(result, cell, bed, device, items)
        result = _judged(result, cell, found)
        for name, part in parts.items():
            if part.outcome != "pass":
                result = unchecked(result, f'the network of the stage "{name}" is {part.outcome}')
        if result.status != "ok":
            return result
        with bed.timing("timing the pipeline"):
            result = with_pipeline(result, device.time(bed.pacing.seconds), found.timed_items)
        with device.explained():
            return run_scenarios(result, build, cell.extras)
    except AgentLost as error:
        return failed(result, f"while {bed.stage}, {error}")
    except (AgentError, BenchError, MemoryError) as error:
        return failed(result, str(error) or "the host ran out of memory")
    finally:
        with suppress(AgentError, Cancelled):
            bed.connection.release()


def _with_parts(result: Result, parts: Mapping[str, Result]) -> Result:
    graphs = [result.workload.net_sha256, *(part.workload.graph_sha256 for part in parts.values())]
    sizes = {part.cell_sha256: part.engine.bytes or 0 for part in parts.values()}
    return replace(
        result,
        workload=replace(result.workload, graph_sha256=hashlib.sha256(repr(graphs).encode()).hexdigest()),
        engine=replace(result.engine, bytes=sum(sizes.values())),
        threads=next(iter(parts.values())).threads,
    )


def _open(cell: ApplicationCell, bed: Testbed) -> tuple[OpenApplication, Build]:
    """Opens each network's engine under the hash of its cell, so that two stages may share one."""
    engines = {part.sha256: part for part in cell.parts.values()}
    bed.connection.revive()
    for _ in range(2):
        is_whole = True
        for name, part in engines.items():
            bed.enter("importing")
            converted = bed.host.convert(part, Target.of(bed.device), bed.advance)
            build = build_engines(part, replace(converted, engines={name: converted.main}), bed)
            # After a build the agent goes on in a fresh process, which lacks the engines before this one.
            is_whole = is_whole and (build.facts[name]["cached"] or not bed.device.caches_engines)
        if is_whole:
            break
    with bed.computing():
        for name, part in engines.items():  # an engine settles after its first inference
            bed.connection.infer(part.workload.inputs(part.batch), name)
        stages, library = cell.stages, f"{bed.device.backend} {bed.device.version}"
        for stage in (stage for stage in stages if stage["name"] in cell.parts):
            stage |= {"engine": cell.parts[stage["name"]].sha256, "library": library}
        code = application_of(cell.workload).code
        return OpenApplication(bed.connection, stages, code, "on the device"), build


def _through_the_items(
    result: Result, cell: ApplicationCell, bed: Testbed, device: OpenApplication, items: ItemSet
) -> tuple[Result, _Pass]:
    networks = {name: (part.workload, part.batch) for name, part in cell.parts.items()}
    code, run = application_of(cell.workload).code, partial(_run_items, cell, bed, device, items)
    with bed.host.comparing(bed.device.boot, bed.activity):
        try:
            return result, with_reference(
                networks, cell.stages, code, bed.host.references, cell.device.timeout, run
            )
        except NoReference as error:
            return warned(result, error.warning), run(None)


def _run_items(
    cell: ApplicationCell,
    bed: Testbed,
    device: OpenApplication,
    items: ItemSet,
    reference: ReferencePipeline | None,
) -> _Pass:
    application, stages, found = application_of(cell.workload), cell.stages, _Pass()
    if reference:
        networks = {name: (part.workload, part.batch, part.precision) for name, part in cell.parts.items()}
        found.check = ApplicationCheck(reference, networks)
        found.source = ", ".join(dict.fromkeys(reference.sources.values()))
    if cell.is_scored and not isinstance(cell.task, SameAnswers):
        found.rows = [], []
    timed = _timed_batches(cell, len(items.places))
    for index, batch in enumerate(items.batches(cell.batch, found.skipped, without=cell.calibrated_on)):
        value = application.value_of(items.feed(batch))
        # The host goes first, so that an error on the device is one that only the device has.
        theirs = reference.trace(value) if reference else []
        count = len(stages) if len(found.places) < _TRACED_ITEMS else 1
        ours = device.trace(value, count, keep=index in timed)
        _require_outputs(stages[-count:], ours)
        if found.check:
            found.check.add(len(batch.places), value, ours, theirs)
        _add_rows(found, cell, stages[-1], batch, [ours[-1], *theirs[-1:]])
        for tensor in batch.tensors.values():
            found.digest.update(tensor[: len(batch.places)].tobytes())
        found.places += batch.places
        found.timed_items += len(batch.places) if index in timed else 0
        bed.advance(min(len(found.places), len(items.places)), len(items.places))
    if not found.places and len(found.skipped) < len(items.places):
        raise BenchError(f"{items.path}: all its items were calibrated on. Give --calibration other items.")
    if not found.places:
        raise BenchError(f"{items.path}: its items can no longer be read. Check that it is still there.")
    return found


def _timed_batches(cell: ApplicationCell, items: int) -> set[int]:
    size = sum(np.prod(spec.shape) * np.dtype(spec.dtype).itemsize for spec in cell.summary.inputs.values())
    total = -(-items // cell.batch)
    count = max(1, min(total, MAX_TIMED_ITEMS // cell.batch, int(_MAX_TIMED_BYTES // size)))
    return {0, *spread(total, count)[1:]}  # there is always a first, whatever cannot be read


def _require_outputs(stages: list[Fields], trace: list[Any]) -> None:
    for stage, found in zip(stages, trace, strict=True):
        for name in stage.get("outputs", ()):
            if not (isinstance(found, dict) and isinstance(found.get(name), np.ndarray)):
                raise not_understood(f'it lacks the output "{name}"')


def _add_rows(found: _Pass, cell: ApplicationCell, last: Fields, batch: Batch, answers: list[Any]) -> None:
    if found.rows is None or not cell.task:
        return
    shapes = replace(application_of(cell.workload), shows_scores=True).summary(cell.batch).outputs
    for rows, answer in zip(found.rows, answers, strict=False):
        try:
            outputs, ranked = as_outputs(value_of(last, answer) if "outputs" in last else answer, shapes)
            rows.append(cell.task.answers_to(batch, outputs)[: len(batch.places)])
        except (KeyError, ValueError):
            found.rows = None
            return
        found.ranked = min(found.ranked, ranked or TOP)


def _judged(result: Result, cell: ApplicationCell, found: _Pass) -> Result:
    doubts = []
    if check := found.check:
        errors, findings = check.errors(), list(check.findings(are_real=bool(cell.task or cell.held_out)))
        error = max(errors.values(), default=None)
        result = replace(result, accuracy=Accuracy("pass", found.source, error, check.tolerance, errors))
        if sure := next((finding for finding in findings if finding.is_sure), None):
            result = replace(result, accuracy=replace(result.accuracy, verdict="fail"))
            result = failed(result, f"the check against {found.source} failed: {sure.reason}.")
        elif not findings and check.first_to_differ:
            stage, count, total = check.first_to_differ, check.changed_answers, len(found.places)
            result = warned(result, Warn.FLIPPED_BY_ROUNDING(stage=stage, count=count, total=total))
        doubts = [finding.reason for finding in findings]
    result = _scored(result, cell, found)
    return unchecked(result, doubts[0]) if doubts else result


def _scored(result: Result, cell: ApplicationCell, found: _Pass) -> Result:
    if not (task := cell.task or cell.held_out):
        return result
    answers = partial(
        Answers, np.array(found.places), skipped=found.skipped, tensors_sha256=found.digest.hexdigest()
    )
    if found.rows:
        ours, theirs = np.concatenate(found.rows[0]), np.concatenate(found.rows[1]) if found.check else None
        result = scored(result, task, answers(ours), found.source, theirs)
        return _without_top5(result) if found.ranked < TOP else result
    if not isinstance(task, SameAnswers):
        cause = f"its last stage does not give each item what the task {task.name} reads."
        result = warned(result, Warn.LABELS_UNUSED(cause=cause) if cell.is_scored else Warn.NOT_SCORED())
    if not found.check:
        return result
    likenesses = np.array(found.check.likenesses)
    return scored(
        result,
        SameAnswers(task.dataset),
        answers(likenesses),
        found.source,
        np.ones(len(likenesses)),
        is_held_out=not cell.task,
    )


def _without_top5(result: Result) -> Result:
    """A classifier whose last stage keeps fewer than five classes has only a top-1."""
    data = result.accuracy.data
    if not (data and data.engine):
        return result
    metrics = {TOP1: data.by_name[TOP1]}
    data = replace(
        data, engine=None, reference=None, metrics=metrics, top1_change=None, top1_change_interval=None
    )
    return replace(result, accuracy=replace(result.accuracy, data=data, metrics=metrics, top5=None))
