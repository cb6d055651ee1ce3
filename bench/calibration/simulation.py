"""Measures on the host what quantising costs, by running a quantised graph beside the unquantised graph."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from bench.check.answers import Answers, answer_all
from bench.check.scores import scores_of
from bench.core.graph import Array, Graph
from bench.frontends.onnx.probe import Probe
from bench.results.schema import DataScores
from bench.tasks.base import Fault, Sheet, Task

REFERENCE = "fp32"


@dataclass(frozen=True)
class _Ticking:
    probe: Probe
    tick: Callable[[], None]

    def infer(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        self.tick()
        return self.probe.run(inputs)


class Simulation:
    """Scores a graph on a task's items, except those in `without`. `tick` is called before each inference."""

    def __init__(
        self, exact: Graph, task: Task, batch: int, tick: Callable[[], None], without: Collection[str] = ()
    ) -> None:
        self._task, self._batch, self._tick, self._without = task, batch, tick, without
        self.reference = self.answers(Probe(exact)).rows

    def answers(self, probe: Probe) -> Answers:
        runner = _Ticking(probe, self._tick)
        return answer_all(runner, self._task, self._batch, lambda done, total: None, self._without)

    def scores(self, rounded: Probe, precision: str) -> tuple[DataScores, Fault | None]:
        answers = self.answers(rounded)
        sheet = Sheet(answers.places, answers.rows, self.reference)
        scores = scores_of(self._task, answers, sheet, REFERENCE)
        return scores, self._task.worst_fault(scores, sheet, precision)
