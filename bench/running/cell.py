"""Measures one cell: builds the engine, checks it, times it, and checks the timed runs' outputs too."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial

from bench.agent.wire import Fields
from bench.check.reference import Reference, References
from bench.check.rounding import Allowance
from bench.core.errors import BenchError
from bench.core.graph import Array
from bench.devices.connection import Connection
from bench.devices.link import AgentError, AgentLost, Unsupported
from bench.devices.pipe import Cancelled
from bench.frontends.base import NoProgram
from bench.frontends.onnx.probe import ProbeError
from bench.results.schema import Result
from bench.running import outcome
from bench.running.attempt import Advance, Announce, Attempt, Pacing
from bench.running.building import build, reopen
from bench.running.data_pass import save_checked, score, why_unproven
from bench.running.host import Host
from bench.running.layers import doubting_precision, with_layers
from bench.running.load import loaded, loads_of
from bench.running.noise import pooled, wants_another_process
from bench.running.plan import Cell
from bench.running.shipment import NothingToQuantize, Shipment, Wanted, allowance_of, within_calibration
from bench.running.stages import Stage
from bench.runtimes.support import ignored_options
from bench.workloads.companions import keep_companions

_SHARE_OF_EACH_PROCESS = 0.25


def run_cell(
    cell: Cell,
    connection: Connection,
    references: References,
    announce: Announce,
    host: Host | None = None,
    advance: Advance = lambda done, total: None,
    following: Cell | None = None,
    pacing: Pacing | None = None,
) -> Result:
    """Measures a cell and returns its result. The host may prepare `following` while the device builds."""
    attempt = Attempt(cell, connection, host or Host(), announce, advance)
    attempt.pacing = pacing or attempt.pacing
    if reason := cell.why_unsupported(connection.description):
        return replace(attempt.result, status="unsupported", reason=reason)
    if following and following.why_unsupported(connection.description):
        following = None
    try:
        _carry_out(attempt, references, following)
    except (NoProgram, NothingToQuantize, Unsupported) as error:
        return replace(attempt.result, status="unsupported", reason=str(error))
    except AgentLost as error:
        return outcome.failed(attempt.result, f"while {attempt.stage}, {error}")
    except ProbeError as error:
        return outcome.failed(attempt.result, f"ONNX Runtime cannot work out its rounding: {error}")
    except (AgentError, BenchError, MemoryError) as error:
        is_refused = cell.calibration and attempt.stage is Stage.BUILDING and isinstance(error, AgentError)
        remedy = (
            " If that names a layer, exclude it from quantisation with --keep-fp16." if is_refused else ""
        )
        return outcome.failed(attempt.result, (str(error) or "the host ran out of memory") + remedy)
    finally:
        with suppress(AgentError, Cancelled):  # a failure to release must not lose the result
            connection.release()
    return attempt.result


@dataclass(frozen=True)
class _Exam:
    inputs: dict[str, Array]
    reference: Reference
    allowance: Allowance
    optional: frozenset[str] = frozenset()  # tensors that are checked only if the engine has them

    def of(self, outputs: dict[str, Array]) -> "_Exam":
        if not (absent := self.optional - outputs.keys()):
            return self
        kept = {name: values for name, values in self.reference.outputs.items() if name not in absent}
        return _Exam(
            self.inputs, replace(self.reference, outputs=kept), replace(self.allowance, selected=None)
        )


def _carry_out(attempt: Attempt, references: References, following: Cell | None) -> None:
    cell, found, host = attempt.cell, attempt.connection.description, attempt.host
    attempt.connection.revive()
    shipment = _prepare(attempt)
    get_exam: Callable[[], _Exam] = partial(_exam, attempt, references, shipment)
    # Work in parallel with the build, unless the build is using the host's own CPU.
    if found.is_accelerator or found.boot != host.boot:
        get_exam = host.meanwhile(get_exam).result
        host.expect(cell.device.name, following, Wanted.by(found))
    elif shipment.weights:  # so that the reference and the engine are not in memory together
        attempt.enter("running the reference")
        (get_exam := cache(get_exam))()
    build(attempt, shipment)
    attempt.warn(*ignored_options(cell.options, found))
    if cell.summary.stored_precision in ("fp16", "bf16") and not found.is_accelerator:
        attempt.warn(f"A CPU with no {cell.precision} kernels computes such a file in fp32, with casts.")
    attempt.enter(Stage.CHECKING)
    exam = get_exam()
    attempt.warn(exam.reference.warning)
    if _check_and_time(attempt, shipment, exam) and _run_streams(attempt, exam) and _run_loads(attempt, exam):
        _profile(attempt, shipment)
        if attempt.pacing.has_a_chance(attempt.result):
            score(attempt, references, shipment)
        if cell.extras.profile and found.caches_engines:
            # Like a build, profiling may leave later engines slower in this process.
            with attempt.computing():
                attempt.connection.renew()
    elif attempt.result.accuracy.error is not None:  # the check failed, but the outputs can still be scored
        score(attempt, references, shipment)
    if attempt.result.status == "ok" and cell.extras.builds > 1:
        _rebuild(attempt, shipment, exam)
    if attempt.pacing.needs_real_items and (why := why_unproven(cell, attempt.result, found.weight_bits)):
        attempt.result = outcome.unchecked(attempt.result, why)


def _prepare(attempt: Attempt) -> Shipment:
    cell, found = attempt.cell, attempt.connection.description
    searches = cell.calibration and cell.calibration.request.has_budget
    attempt.enter(
        "calibrating" + " and choosing layers to keep" * bool(searches) if cell.calibration else "importing"
    )
    shipment = attempt.host.shipment(cell, Wanted.by(found), attempt.advance)
    workload = replace(attempt.result.workload, graph_sha256=shipment.graph_sha256 or shipment.sha256)
    with attempt.host.working():
        engine = replace(attempt.result.engine, companions=keep_companions(cell.workload) or None)
    facts = shipment.quantized.facts if shipment.quantized else shipment.stored
    attempt.result = outcome.warned(
        replace(attempt.result, workload=workload, engine=engine, quantization=facts), shipment.warning
    )
    return shipment


def _exam(attempt: Attempt, references: References, shipment: Shipment) -> _Exam:
    with attempt.host.working():
        cell = within_calibration(attempt.cell, shipment)
        reference = references.get(cell.workload, cell.batch)
        allowance = allowance_of(cell, shipment) if reference.source else Allowance(0)
        optional = reference.outputs.keys() - cell.summary.outputs if shipment.may_lack_extras else set()
        return _Exam(cell.workload.inputs(cell.batch), reference, allowance, frozenset(optional))


def _holds(attempt: Attempt, outputs: dict[str, Array], exam: _Exam) -> bool:
    exam = exam.of(outputs)
    attempt.result = outcome.checked(attempt.result, attempt.cell, outputs, exam.reference, exam.allowance)
    save_checked(attempt, outputs, exam.reference.outputs)
    return attempt.result.status == "ok"


def _check_and_time(attempt: Attempt, shipment: Shipment, exam: _Exam, rebuild: int = 0) -> bool:
    pacing = attempt.pacing
    processes = 1 if attempt.found.is_accelerator else pacing.processes
    runs: list[Fields] = []
    started = time.monotonic()
    while wants_another_process(runs, processes, time.monotonic() - started, pacing.patience_seconds):
        if runs:
            reopen(attempt, shipment, rebuild)
        with attempt.computing():
            if not _holds(attempt, attempt.connection.infer(exam.inputs), exam):
                return False
        # Only the first process gets the full time limit and reads the sensors, which need that long.
        seconds = pacing.seconds * (_SHARE_OF_EACH_PROCESS if runs else 1)
        with attempt.timing(_timing_stage(len(runs) + 1, processes)):
            figures, outputs = attempt.connection.time(seconds, not (rebuild or runs))
        if not _holds(attempt, outputs, exam):
            return False
        runs.append(figures)
        if not (runs[1:] or pacing.has_a_chance(outcome.timed(attempt.result, figures))):
            break
    attempt.result = outcome.timed(attempt.result, pooled(runs), attempt.found.telemetry)
    return True


def _timing_stage(process: int, usual: int) -> str:
    if process > usual:
        return f"timing in process {process}, as the machine was busy"
    return f"timing in process {process} of {usual}" if process > 1 else "timing"


def _run_streams(attempt: Attempt, exam: _Exam) -> bool:
    counts = attempt.cell.extras.streams
    if counts and not attempt.found.has_streams:
        attempt.warn(f"{attempt.found.backend} has no streams, so --streams changed nothing.")
        return True
    for count in counts:
        with attempt.timing(f"timing {count} streams"):
            figures, outputs = attempt.connection.time_streams(count, attempt.pacing.seconds)
        if not all(_holds(attempt, own, exam) for own in outputs):
            attempt.result = replace(attempt.result, reason=f"on {count} streams, {attempt.result.reason}")
            return False
        attempt.result = outcome.streamed(attempt.result, count, figures)
    return True


def _run_loads(attempt: Attempt, exam: _Exam) -> bool:
    for asked in loads_of(attempt.cell.extras):
        name = asked["scenario"]
        with attempt.timing(f"running the {name} scenario"):
            figures, outputs = attempt.connection.time_under_load(**asked)
        if not _holds(attempt, outputs, exam):
            reason = f"in the {name} scenario, {attempt.result.reason}"
            attempt.result = replace(attempt.result, reason=reason)
            return False
        attempt.result = loaded(attempt.result, name, figures)
    return True


def _profile(attempt: Attempt, shipment: Shipment) -> None:
    if attempt.cell.extras.profile and not attempt.found.has_profiler:
        attempt.warn(f"{attempt.found.backend} cannot time layers, so --profile changed nothing.")
    elif attempt.cell.extras.profile:
        with attempt.timing("timing each layer"):
            profile = attempt.connection.profile(attempt.pacing.seconds)
        attempt.result = with_layers(attempt.result, shipment.names, profile.layers, profile.times)
    attempt.result = doubting_precision(attempt.result, attempt.cell.summary)


def _rebuild(attempt: Attempt, shipment: Shipment, exam: _Exam) -> None:
    builds = attempt.cell.extras.builds
    results = [attempt.result]
    while len(results) < builds:
        build(attempt, shipment, len(results))
        attempt.enter(Stage.CHECKING)
        if not _check_and_time(attempt, shipment, exam, len(results)):
            reason = f"in build {len(results) + 1} of {builds}, {attempt.result.reason}"
            attempt.result = replace(attempt.result, reason=reason)
            return
        results.append(attempt.result)
    attempt.result = outcome.rebuilt(results)
