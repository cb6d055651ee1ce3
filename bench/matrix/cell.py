"""Carries out one cell: build, check, time, and check what the timed runs left."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace

from bench.accuracy.answers import reference_answers
from bench.accuracy.reference import References
from bench.accuracy.scoring import Task, classify
from bench.agent.wire import Fields
from bench.devices.connection import Connection, engine_recipe
from bench.devices.link import AgentError, AgentLost
from bench.devices.pipe import Cancelled
from bench.errors import BenchError
from bench.frontends.base import NotInCaffe
from bench.matrix import outcome
from bench.matrix.host import Host, Shipment
from bench.matrix.machines import Activity
from bench.matrix.plan import Cell, why_unsupported
from bench.matrix.scores import recipe_warnings, scored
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
) -> Result:
    attempt = _Attempt(cell, connection, references, announce, host or Host(), advance)
    if reason := why_unsupported(cell.precision, cell.device, connection.description):
        return replace(attempt.result, status="unsupported", reason=reason)
    try:
        attempt.carry_out()
    except NotInCaffe as error:
        return replace(attempt.result, status="unsupported", reason=str(error))
    except AgentLost as error:
        return outcome.failed(attempt.result, f"while {attempt.stage}, {error}")
    except (AgentError, BenchError, MemoryError) as error:
        return outcome.failed(attempt.result, str(error) or "the host ran out of memory")
    finally:
        with suppress(AgentError, Cancelled):  # the result is in hand, whatever becomes of the agent
            connection.release()
    return attempt.result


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

    def carry_out(self) -> None:
        cell, connection = self._cell, self._connection
        connection.revive()
        self._build()
        self._enter("checking")
        with self._host.working():
            reference = self._references.get(cell.workload, cell.batch)
            inputs = cell.workload.inputs(cell.batch)
        self.result = outcome.warned(self.result, reference.warning)
        with self._computing():
            self.result = outcome.checked(self.result, cell, connection.infer(inputs), reference)
        if self.result.status != "ok":
            return
        self._enter("timing")
        with self._on_its_machine(Activity.GPU_TIMING if self._is_gpu else Activity.CPU_TIMING):
            figures, outputs = connection.time(TIME_CAP_SECONDS)
        self.result = outcome.checked(self.result, cell, outputs, reference)
        if self.result.status == "ok":
            self.result = outcome.timed(self.result, figures)
            if cell.task:
                self._score(cell.task)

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

    def _build(self) -> None:
        cell, connection = self._cell, self._connection
        self._enter("importing")
        shipment = self._host.shipment(cell, connection.description.opset)
        workload = replace(self.result.workload, graph_sha256=shipment.sha256)
        self.result = outcome.warned(replace(self.result, workload=workload), shipment.warning)
        # A build times its kernels, so it needs the GPU to itself as much as the timing does.
        if not connection.claim(wait=False):
            self._enter("waiting for another run on this GPU")
            connection.claim(wait=True)
        label = f"{cell.workload.name} {cell.precision} batch {cell.batch}"
        recipe = engine_recipe(shipment.sha256, cell.precision, cell.effort, shipment.fp32_tensors, label)
        self._enter("loading")
        with self._computing():
            facts = connection.load(**recipe)
        self.result = outcome.built(
            self.result, *((facts, 0) if facts else self._build_anew(shipment, recipe))
        )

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

    def _computing(self) -> AbstractContextManager[None]:
        return self._on_its_machine(self._load)

    def _on_its_machine(self, activity: Activity) -> AbstractContextManager[None]:
        return self._host.machines.doing(self._connection.description.boot, activity)
