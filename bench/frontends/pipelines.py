"""Defines `Pipeline`, in which a user chains networks and Python functions."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from bench.agent.frames import MAX_STAGES
from bench.core.errors import BenchError
from bench.frontends.torch.naming import is_module

OBJECT = "bench.Pipeline"  # stands in for the definition of a pipeline that was given in Python
_MAX_NAME = 100


class Pipeline:
    """Networks and plain Python functions over arrays, which run one after another.

    A network is whatever `bench.run` takes. Stages may be given in a list too, and may be named by keywords,
    a dict or pairs. `input` is an example of what the first stage gets, if that stage is a function.
    """

    def __init__(self, /, *parts: Any, stages: Any = (), input: Any = None, **named: Any) -> None:
        if len(parts) == 1 and isinstance(parts[0], tuple) and not is_module(parts[0]):
            parts = parts[0]
        self.stages: list[tuple[str | None, Any]] = [
            *_named_stages(list(parts)),
            *_named_stages(list(stages) if isinstance(stages, tuple) else stages),
            *named.items(),
        ]
        self.input = input
        if not 0 < len(self.stages) <= MAX_STAGES:
            raise BenchError(f"This Pipeline has {len(self.stages)} stages. Give it 1 to {MAX_STAGES}.")
        names = [name for name, _ in self.stages if name is not None]
        for name in names:
            if not (isinstance(name, str) and name.isprintable() and 0 < len(name.strip()) <= _MAX_NAME):
                raise BenchError(f"A stage is named {name!r:.200}. Give it 1 to {_MAX_NAME} characters.")
            if names.count(name) > 1 or name == "input":
                raise BenchError(f'The name "{name}" is taken. Give each stage of a Pipeline its own.')


def _named_stages(given: Any) -> Iterator[tuple[str | None, Any]]:
    if isinstance(given, Pipeline):
        yield from given.stages
    elif isinstance(given, Mapping):
        yield from given.items()
    elif isinstance(given, tuple) and len(given) == 2 and isinstance(given[0], str):
        yield given
    elif isinstance(given, list | Iterator):
        for one in given:
            yield from _named_stages(one)
    else:
        yield None, given


class GivesAPipeline(BenchError):
    """A source is a pipeline where a network was expected. The commands that take one catch this."""

    def __init__(self, definition: str, pipeline: Pipeline) -> None:
        named = [os.fspath(stage) for _, stage in pipeline.stages if isinstance(stage, str | os.PathLike)]
        example = f", such as {named[0]}" if named else ""
        super().__init__(
            f"{definition}: it is a pipeline, which only `bench run` and `bench show` take. "
            f"Give one of its networks{example}."
        )
        self.definition, self.pipeline = definition, pipeline
