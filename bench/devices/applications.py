"""Makes the requests of an application, validates the replies, and names the stage in which an agent died."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from bench.agent import wire
from bench.agent.applications.values import Packer, Unpacker
from bench.agent.wire import Fields
from bench.core.errors import BenchError
from bench.devices import replies
from bench.devices.connection import Connection
from bench.devices.link import AgentError, AgentLost, not_understood
from bench.frontends.functions import CodePacker


class StageFailed(BenchError):
    """The message says where, and names the stage."""


class OpenApplication:
    """An application in an agent. `number` counts those that were opened there before it."""

    def __init__(
        self, connection: Connection, stages: Sequence[Fields], code: CodePacker, where: str, number: int = 0
    ) -> None:
        self._connection, self._where, self._number = connection, where, number
        self._names = [stage["name"] for stage in stages]
        with self.explained():
            connection.request("open_application", stages=stages, objects=code.objects, arrays=code.arrays)

    def call(self, place: int, arguments: list[Any], keywords: Fields) -> Any:
        with self.explained(f'the stage "{self._names[place]}" failed: '):
            return self._exchange("call_function", [arguments, keywords], stage=place)

    def trace(self, value: Any, count: int, keep: bool) -> list[Any]:
        """Returns what the last `count` stages give for an input, which the agent may `keep` to be timed."""
        with self.explained():
            found = self._exchange("trace_application", value, count=count, keep=keep)
            if not isinstance(found, list) or len(found) != count:
                raise not_understood("it does not have each stage's outputs")
        return found

    def time(self, seconds: float) -> replies.PipelineTimes:
        with self.explained():
            return self._connection.ask(
                replies.PipelineTimes, "time_application", application=self._number, seconds=seconds
            )

    def _exchange(self, request: str, value: Any, **fields: Any) -> Any:
        packer = Packer()
        fields |= {"value": packer.pack(value), "arrays": packer.arrays, "application": self._number}
        return _unpacked(self._connection.request(request, **fields))

    @contextmanager
    def explained(self, start: str = "") -> Iterator[None]:
        """Turns the agent's errors into those that say where they happened."""
        try:
            yield
        except AgentLost as error:
            names = [f'"{name}"' for place, name in enumerate(self._names) if place in error.stages]
            if names:  # there are several if the stages overlapped
                start = f"the stage {' or '.join(names)} did not finish: "
            raise StageFailed(f"{self._where}, {start}{error}") from None
        except AgentError as error:
            raise StageFailed(f"{self._where}, {start}{error}") from None


def _unpacked(reply: wire.Message) -> Any:
    try:
        return Unpacker(reply.arrays).unpack(reply.fields["value"])
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        raise not_understood("it holds something other than plain values") from None
