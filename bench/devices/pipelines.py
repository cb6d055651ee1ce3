"""Makes the requests of a pipeline that a plan describes, and validates the replies."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count, takewhile
from typing import Any

from bench.agent.scenarios.planned import ANSWER, OUTPUT
from bench.agent.wire import Fields
from bench.core.graph import Array
from bench.devices import replies
from bench.devices.connection import Connection
from bench.devices.link import not_understood

_PIECE_BYTES, _PIECE_ITEMS = 2**22, 256


class DevicePipeline:
    """A plan's steps around the main engine. It lasts until the agent is renewed or released."""

    def __init__(self, connection: Connection, plan: Fields, files: Mapping[str, bytes]) -> None:
        self._connection = connection
        connection.request("open_pipeline", plan=plan, names=list(files), **_parts(list(files.values())))

    def screen(self, items: Iterable[bytes], keep: bool = False) -> Iterator[str | None]:
        """Yields why the device cannot read each item, or None. It may `keep` the others, to be timed."""
        for piece in _pieces(items):
            problems = self._connection.ask(
                replies.Screened, "screen_items", keep=keep, **_parts(piece)
            ).problems
            if len(problems) != len(piece):
                raise not_understood("it does not speak of each item")
            yield from problems

    def time(self, batch: int, seconds: float) -> replies.PipelineTimes:
        return self._connection.ask(replies.PipelineTimes, "time_pipeline", batch=batch, seconds=seconds)

    def answer(
        self, items: Sequence[bytes], with_outputs: bool
    ) -> tuple[list[Mapping[str, Any]], list[dict[str, Array]]] | None:
        """Returns one batch's answers and the outputs of each inference, or None if an item is unreadable."""
        reply = self._connection.request("answer_items", with_outputs=with_outputs, **_parts(items))
        text = replies.understood(replies.Answered, reply.fields).answers
        if text is None:
            return None
        try:
            rest = json.loads(text)
        except (ValueError, RecursionError):
            raise not_understood("its answers are not JSON") from None
        if not isinstance(rest, list) or [type(own) for own in rest] != [dict] * len(items):
            raise not_understood("it does not have one answer for each item")
        groups = defaultdict[str, dict[str, Array]](dict)
        for key, values in reply.arrays.items():
            group, _, name = key.partition("/")
            groups[group][name] = values[()]
        outputs = takewhile(bool, (groups[f"{OUTPUT}{number}"] for number in count()))
        return [own | groups[f"{ANSWER}{row}"] for row, own in enumerate(rest)], list(outputs)

    def answer_readable(
        self, items: dict[int, bytes], batch: int, skipped: dict[int, str], with_outputs: bool = False
    ) -> tuple[list[Mapping[str, Any]], list[dict[str, Array]]] | None:
        """Answers the items that the device can read, if there are any. The others go into `skipped`."""

        def ask(some: list[bytes]) -> tuple[list[Mapping[str, Any]], list[dict[str, Array]]] | None:
            return self.answer(some + some[-1:] * (batch - len(some)), with_outputs)

        if reply := ask(list(items.values())):
            return reply
        problems = zip(items, self.screen(items.values()), strict=True)
        skipped.update({place: f"on the device, {why}" for place, why in problems if why})
        readable = [item for place, item in items.items() if place not in skipped]
        if readable and not (reply := ask(readable)):
            raise not_understood("it cannot read items that it has just read")
        return reply


def _parts(parts: Sequence[bytes]) -> Fields:
    return {"payload": parts, "lengths": list(map(len, parts))}


def _pieces(items: Iterable[bytes]) -> Iterator[list[bytes]]:
    """Groups items into messages that a small board has room for."""
    piece, size = list[bytes](), 0
    for item in items:
        if piece and (size + len(item) > _PIECE_BYTES or len(piece) == _PIECE_ITEMS):
            yield piece
            piece, size = [], 0
        piece.append(item)
        size += len(item)
    if piece:
        yield piece
