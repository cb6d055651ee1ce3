"""Carries out one cell: build, check, time, and check what the timed runs left."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import partial

from bench.accuracy.answers import reference_answers
from bench.accuracy.reference import Reference, References
from bench.accuracy.rounding import Allowance
from bench.accuracy.scoring import Task, classify
from bench.agent.wire import Fields
from bench.devices.connection import Connection, engine_recipe
from bench.devices.link import AgentError, AgentLost
from bench.devices.pipe import Cancelled
from bench.devices.replies import Layer
from bench.errors import BenchError
from bench.frontends.base import NotInCaffe
from bench.frontends.onnx.probe import ProbeError
from bench.graph import Array
from bench.matrix import outcome
from bench.matrix.host import Host
from bench.matrix.layers import doubting_precision, with_layers
from bench.matrix.machines import Activity
from bench.matrix.plan import Cell, why_unsupported
from bench.matrix.scores import recipe_warnings, scored
from bench.matrix.shipment import NothingToQuantize, Shipment, allowance_of, target_of
from bench.results.schema import Result

TIME_CAP_SECONDS = 2.0
_SEEDED = (
    "The weights are seeded, so top-1 would be chance and was not measured. Add --weights trained, or a file."
)
Announce = Callable[[str], None]
Advance = Callable[[int, int], None]  # within the stage that was last announced


def run_cell(
    cell: Cell,
    connection: Connection,
    references: References,
    announce: Announce,
    host: Host | None = None,
    advance: Advance = lambda done, total: None,
    following: Cell | None = None,
) -> Result:
    """The host gets the `following` cell ready while the device builds this one."""
    attempt = _Attempt(cell, connection, references, announce, host or Host(), advance)
    if reason := why_unsupported(cell.precision, cell.device, connection.description):
        return replace(attempt.result, status="unsupported", reason=reason)
    if following and why_unsupported(following.precision, following.device, connection.description):
        following = None
    try:
        attempt.carry_out(following)
    except (NotInCaffe, NothingToQuantize) as error:
        return replace(attempt.result, status="unsupported", reason=str(error))
    except AgentLost as error:
        return outcome.failed(attempt.result, f"while {attempt.stage}, {error}")
    except ProbeError as error:
        return outcome.failed(attempt.result, f"ONNX Runtime cannot work out its rounding: {error}")
    except (AgentError, BenchError, MemoryError) as error:
        is_refused = cell.calibration and attempt.stage == "building" and isinstance(error, AgentError)
        remedy = " If that names a layer, leave it out of 8 bits with --keep-fp16." if is_refused else ""
        return outcome.failed(attempt.result, (str(error) or "the host ran out of memory") + remedy)
    finally:
        with suppress(AgentError, Cancelled):  # the result is in hand, whatever becomes of the agent
            connection.release()
    return attempt.result


@dataclass(frozen=True)
class _Exam:
    inputs: dict[str, Array]
    reference: Reference
    allowance: Allowance


class _Attempt:
    """Keeps the result so far, so that a failure loses nothing that was learned before it."""

    def __init__(
        self,
        cell: Cell,
        connection: Connection,
        references: References,
        announce: Announce,
        host: Host,
        advance: Advance,
    ) -> None:
        self._cell, self._connection, self._references = cell, connection, references
        self._announce, self._host, self._advance = announce, host, advance
        self._is_gpu = connection.description.kind == "gpu"
        self._load = Activity.LIGHT if self._is_gpu else Activity.HEAVY
        self.result = outcome.blank_result(cell, connection.description)
        self.stage = "starting"

    def carry_out(self, following: Cell | None) -> None:
        cell, found, host = self._cell, self._connection.description, self._host
        self._connection.revive()
        shipment = self._prepare()
        get_exam: Callable[[], _Exam] = partial(self._exam, shipment)
        # A CPU that is also the host has nothing to spare while it builds.
        if self._is_gpu or found.boot != host.boot:
            get_exam = host.meanwhile(get_exam).result
            host.expect(cell.device.name, following, found.opset, target_of(found))
        self._build(shipment)
        self._enter("checking")
        exam = get_exam()
        self.result = outcome.warned(self.result, exam.reference.warning)
        if self._check_and_time(exam) and self._run_streams(exam):
            self._profile(shipment)
            if cell.task:
                without = shipment.quantized.digests if shipment.quantized else frozenset()
                self._score(replace(cell.task, without=without))
        if self.result.status == "ok" and cell.extras.builds > 1:
            self._rebuild(shipment, exam)

    def _prepare(self) -> Shipment:
        cell, found = self._cell, self._connection.description
        self._enter("calibrating" if cell.calibration else "importing")
        shipment = self._host.shipment(cell, found.opset, target_of(found), self._advance)
        workload = replace(self.result.workload, graph_sha256=shipment.sha256)
        facts = shipment.quantized.facts if shipment.quantized else None
        self.result = outcome.warned(
            replace(self.result, workload=workload, quantization=facts), shipment.warning
        )
        return shipment

    def _exam(self, shipment: Shipment) -> _Exam:
        cell = self._cell
        with self._host.working():
            reference = self._references.get(cell.workload, cell.batch)
            return _Exam(cell.workload.inputs(cell.batch), reference, allowance_of(cell, shipment))

    def _holds(self, outputs: dict[str, Array], exam: _Exam) -> bool:
        self.result = outcome.checked(self.result, self._cell, outputs, exam.reference, exam.allowance)
        return self.result.status == "ok"

    def _check_and_time(self, exam: _Exam, sensors: bool = True) -> bool:
        with self._computing():
            if not self._holds(self._connection.infer(exam.inputs), exam):
                return False
        with self._timing("timing"):
            figures, outputs = self._connection.time(TIME_CAP_SECONDS, sensors)
        if self._holds(outputs, exam):
            self.result = outcome.timed(self.result, figures)
        return self.result.status == "ok"

    def _run_streams(self, exam: _Exam) -> bool:
        counts = self._cell.extras.streams
        if counts and not self._is_gpu:
            self.result = outcome.warned(self.result, "Streams are a GPU's, so --streams changed nothing.")
            return True
        for count in counts:
            with self._timing(f"timing {count} streams"):
                figures, outputs = self._connection.time_streams(count, TIME_CAP_SECONDS)
            if not all(self._holds(own, exam) for own in outputs):
                self.result = replace(self.result, reason=f"on {count} streams, {self.result.reason}")
                return False
            self.result = outcome.streamed(self.result, count, figures)
        return True

    def _profile(self, shipment: Shipment) -> None:
        if self._cell.extras.profile:
            with self._timing("timing each layer"):
                profile = self._connection.profile(TIME_CAP_SECONDS)
            self.result = with_layers(self.result, shipment.names, profile.layers, profile.times)
        self.result = doubting_precision(self.result, self._cell.summary)

    def _rebuild(self, shipment: Shipment, exam: _Exam) -> None:
        builds = self._cell.extras.builds
        results = [self.result]
        while len(results) < builds:
            self._build(shipment, len(results))
            self._enter("checking")
            if not self._check_and_time(exam, sensors=False):
                reason = f"in build {len(results) + 1} of {builds}, {self.result.reason}"
                self.result = replace(self.result, reason=reason)
                return
            results.append(self.result)
        self.result = outcome.rebuilt(results)

    def _score(self, task: Task) -> None:
        workload, connection = self._cell.workload, self._connection
        if workload.is_seeded:
            self.result = outcome.warned(self.result, _SEEDED)
            return
        self._enter("scoring")
        with self._host.feeding(connection.description.boot, self._load):
            answers = classify(connection, task, self._cell.batch, self._advance)
        connection.release()
        self._enter("scoring the reference")
        with self._host.working():
            source, best, warning = reference_answers(
                self._references, workload, task, answers, self._advance
            )
        shape = self._cell.summary.inputs[task.dataset.input_name].shape
        doubts = recipe_warnings(task, shape, is_default=not workload.manifest.preprocessing)
        self.result = scored(outcome.warned(self.result, warning, *doubts), task, answers, source, best)

    def _build(self, shipment: Shipment, rebuild: int = 0) -> None:
        cell = self._cell
        label = f"{cell.workload.name} {cell.precision} batch {cell.batch}"
        recipe = engine_recipe(shipment.sha256, cell.precision, cell.effort, shipment.fp32_tensors, label)
        recipe["rebuild"] = rebuild
        facts, sent = self._load_cached(recipe), 0
        if not facts:
            facts, sent = self._build_anew(shipment, recipe)
            # Once TensorRT has built in a process, engines can run slower there: by 5% for a small one.
            if self._is_gpu and not facts.get("warning"):
                with self._computing():
                    self._connection.renew()
                if not self._load_cached(recipe):
                    facts, _ = self._build_anew(shipment, recipe)
        layers = [Layer(**layer) for layer in facts.get("layers", ())]
        self.result = with_layers(outcome.built(self.result, facts, sent), shipment.names, layers)

    def _load_cached(self, recipe: Fields) -> Fields | None:
        connection = self._connection
        # A build times its kernels, so it needs the GPU to itself as much as the timing does.
        if not connection.claim(wait=False):
            self._enter("waiting for another run on this GPU")
            connection.claim(wait=True)
        self._enter("loading")
        with self._computing():
            return connection.load(**recipe)

    def _build_anew(self, shipment: Shipment, recipe: Fields) -> tuple[Fields, int]:
        connection = self._connection
        self._enter("sending the graph")
        with self._host.sending():
            upload = connection.store(
                shipment.chunks,
                shipment.sha256,
                recipe["label"],
                self._advance,
            )
        self.result = outcome.warned(self.result, upload.problem)
        self._enter("building")
        with self._computing():
            if not upload.problem:
                return connection.build_from((), stored=shipment.sha256, **recipe), upload.sent_bytes
            # The disk will not have it, but the memory may.
            sent = upload.sent_bytes + sum(map(len, shipment.chunks))
            if shipment.program:
                return connection.build_caffe(shipment.program), sent
            return connection.build_from(shipment.chunks, **recipe), sent

    def _enter(self, stage: str) -> None:
        self.stage = stage
        self._announce(stage)

    def _timing(self, stage: str) -> AbstractContextManager[None]:
        self._enter(stage)
        return self._on_its_machine(Activity.GPU_TIMING if self._is_gpu else Activity.CPU_TIMING)

    def _computing(self) -> AbstractContextManager[None]:
        return self._on_its_machine(self._load)

    def _on_its_machine(self, activity: Activity) -> AbstractContextManager[None]:
        return self._host.machines.doing(self._connection.description.boot, activity)
