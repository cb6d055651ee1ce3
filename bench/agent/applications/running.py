"""Runs an application's stages in the agent: slowly and with a record for the check, and then to be timed."""

import random
from contextlib import contextmanager
from functools import partial
from itertools import chain, repeat
from typing import Any, Dict, Iterator, List, Mapping, Tuple

import numpy as np

from .. import frames
from ..backends.base import Engine
from ..errors import Failure
from ..scenarios import pipeline
from ..wire import Arrays, Fields, Message
from .code import Code
from .values import NotPlain, Packer, Unpacker, are_identical, copied
from .wiring import INPUT, History, Network, arguments_for, feed_for, spelt, value_of


class Function:
    """A stage that is one of the user's functions."""

    def __init__(self, stage: Fields, code: Code) -> None:
        self._function, self._code = code.function_of(stage), code
        self._parameters, self._calls = stage["parameters"], 0
        self._writes = False  # whether it has changed one of its arguments

    def call(self, arguments: List[Any], keywords: Fields) -> Any:
        if self._writes:  # a later stage, or the next run, needs them as they were
            arguments, keywords = copied([arguments, keywords])
        return self._call(arguments, keywords)

    def call_carefully(self, arguments: List[Any], keywords: Fields) -> Any:
        """Calls it in the same way on the host and on the device, and checks what it returns."""
        own = copied([arguments, keywords])
        self._calls += 1
        random.seed(self._calls)
        np.random.seed(self._calls)
        try:
            value = copied(self._call(*own))
        except NotPlain as kind:
            raise Failure(f"it returns a {kind}. Return arrays, numbers or texts.") from None
        try:
            self._writes = self._writes or not are_identical(own, [arguments, keywords])
        except NotPlain:
            self._writes = True
        return value

    def _call(self, arguments: List[Any], keywords: Fields) -> Any:
        try:
            value = self._function(*arguments, **keywords)
        except BaseException as error:  # sys.exit() too
            given = [*zip(chain(self._parameters, repeat("")), arguments), *keywords.items()]
            listed = ", ".join(f"{name} {_described(own)}".strip() for name, own in given)
            raise Failure(f"{self._code.cause_of(error)} It was given {listed or 'nothing'}.") from None
        if value is None:
            raise Failure("it returns None. Return its outputs, or an empty array if it found nothing.")
        return value


def _described(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"as {spelt(value.shape)} of {value.dtype}"
    return f"as {len(value)} outputs" if isinstance(value, tuple) else f"as a {type(value).__name__}"


def _infer(engine: Engine, inputs: Arrays) -> Arrays:
    engine.copy_in(inputs)
    engine.enqueue()
    engine.wait()
    return engine.copy_out()


class Application:
    """An application's stages. On the host it has no engines, and only its functions are called."""

    def __init__(self, request: Message, engines: Mapping[str, Engine]) -> None:
        self._stages: List[Fields] = request.fields["stages"]
        self._functions: Dict[int, Function] = {}
        self._networks: Dict[int, Network] = {}
        self._kept: List[Any] = []  # the inputs to time
        self._samples: Dict[int, Tuple[Arrays, int, Arrays]] = {}  # a checked inference of each network
        code = Code(request.fields["objects"], request.arrays)
        for place, stage in enumerate(self._stages):
            if "function" in stage:
                with self._running(place):  # an import may crash too
                    self._functions[place] = Function(stage, code)
            elif "engine" in stage:
                self._networks[place] = Network(stage, partial(_infer, engines[stage["engine"]]))

    def call_function(self, request: Message) -> Tuple[Fields, Arrays]:
        place, packer = request.fields["stage"], Packer()
        arguments, keywords = Unpacker(request.arrays).unpack(request.fields["value"])
        with self._running(place):
            value = self._functions[place].call_carefully(arguments, keywords)
        return {"value": packer.pack(value)}, packer.arrays

    def trace(self, request: Message) -> Tuple[Fields, Arrays]:
        """Runs one input, and replies with what the last `count` stages gave. A network gives a dict."""
        history, packer = {INPUT: Unpacker(request.arrays).unpack(request.fields["value"])}, Packer()
        if request.fields["keep"]:
            self._kept.append(history[INPUT])
        found = []
        for place, stage in enumerate(self._stages):
            run = pipeline.Stage(stage["name"], partial(self._run_carefully, place))
            with self._running(place):
                found.append(pipeline.run_stage(run, history))
            history[stage["name"]] = found[-1] if place in self._functions else value_of(stage, found[-1])
        return {"value": packer.pack(found[-request.fields["count"] :])}, packer.arrays

    def time(self, seconds: float, is_queued: bool) -> Fields:
        figures = pipeline.time_pipeline(self._timed_stages(), self._kept, seconds, is_queued)
        self.require_the_checked_outputs()
        return figures

    def loop(self) -> Engine:
        return _Loop(self._timed_stages(), self._kept, self)

    def require_the_checked_outputs(self) -> None:
        """Checks the engines again. The whole's answers cannot show this, as a function may keep a state."""
        for place, (feed, rows, outputs) in self._samples.items():
            if not pipeline.are_alike(self._networks[place].outputs_for(feed, rows), outputs):
                name = self._stages[place]["name"]
                raise Failure(f'after the timing, the stage "{name}" no longer gives the checked outputs')

    def _run_carefully(self, place: int, history: History) -> Any:
        stage = self._stages[place]
        if place in self._functions:
            return self._functions[place].call_carefully(*arguments_for(stage, history))
        feed, rows = feed_for(stage, history)
        outputs = self._networks[place].outputs_for(feed, rows)
        if rows:
            self._samples.setdefault(place, (feed, rows, outputs))
        return outputs

    def _timed_stages(self) -> List[pipeline.Stage]:
        return [
            pipeline.Stage(stage["name"], partial(self._run, place), stage.get("library"), "engine" in stage)
            for place, stage in enumerate(self._stages)
        ]

    def _run(self, place: int, given: Any) -> Any:
        """The first stage takes the input and the last gives the answer. A history passes between them."""
        stage = self._stages[place]
        history = dict(given) if place else {INPUT: given}
        frames.mark_stage(place, True)
        try:
            if place in self._functions:
                value = self._functions[place].call(*arguments_for(stage, history))
            else:
                value = value_of(stage, self._networks[place].outputs_for(*feed_for(stage, history)))
        finally:
            frames.mark_stage(place, False)
        history[stage["name"]] = value
        return value if place == len(self._stages) - 1 else history

    @contextmanager
    def _running(self, place: int) -> Iterator[None]:
        frames.mark_stage(place, True)
        try:
            yield
        finally:
            frames.mark_stage(place, False)


class _Loop(pipeline.PipelineLoop):
    def __init__(self, stages: List[pipeline.Stage], batches: List[Any], application: Application) -> None:
        super().__init__(stages, batches)
        self._application = application

    def outputs(self) -> Arrays:
        self._application.require_the_checked_outputs()
        return {}
