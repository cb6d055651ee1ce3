"""Joins a plan's steps and an engine into a pipeline, and carries its items and answers in messages."""

import json
from functools import partial
from itertools import accumulate, cycle, islice
from typing import Any, Dict, List, Mapping, Optional, Sequence, Tuple

import numpy as np

from ..backends.base import Engine
from ..errors import Failure
from ..steps import plans
from ..steps.items import Unreadable
from ..wire import Arrays, Fields, Message
from .pipeline import Stage, answer

ANSWER, OUTPUT = "answer ", "output "  # a reply's arrays have names such as "answer 0/scores"
_NUMBERS = (np.ndarray, np.number)


def parts_of(request: Message) -> List[bytes]:
    """Divides a message's payload by its field `lengths`."""
    ends = list(accumulate(request.fields["lengths"]))
    return [request.payload[start:end] for start, end in zip([0, *ends], ends)]


class PlannedPipeline:
    """Its stages hand on a pair of the batch and its items' notes, so batches under way share nothing."""

    def __init__(self, plan: Fields, files: Mapping[str, bytes]) -> None:
        before, after = plans.stages_of(plan, files)
        self._before, self._after = list(map(_of_a_plan, before)), list(map(_of_a_plan, after))
        self._kept: List[bytes] = []
        self.generate: Optional[Fields] = plan["generate"]

    def decoder_stages(self, decoder: Engine) -> List[Stage]:
        """Returns what takes the place of an engine's stages. Each token's copies are a part of it."""
        assert self.generate
        loop = partial(
            plans.function_of(self.generate["function"]), decoder=decoder, **self.generate["settings"]
        )
        return [Stage(self.generate["stage"], loop, is_pinned=True)]

    def stages(self, middle: Sequence[Stage]) -> List[Stage]:
        """Returns the stages from a list of items to their answers. `middle` are the engine's."""
        first, *rest, last = [*self._before, *map(_carrying_notes, middle), *self._after]
        return [
            first._replace(run=lambda items: first.run(_with_notes(items))),
            *rest,
            last._replace(run=lambda pair: last.run(pair)[0]),
        ]

    def inputs_for(self, items: Sequence[bytes]) -> Any:
        return answer(self._before, _with_notes(items))[0]

    def screen(self, items: Sequence[bytes], keep: bool) -> List[Optional[str]]:
        """Returns why each item cannot be read, or None. It may `keep` the others, to be timed."""
        problems: List[Optional[str]] = []
        for item in items:
            try:
                self.inputs_for([item])
                problems.append(None)
            except Failure as failure:
                if not isinstance(failure.__cause__, Unreadable):
                    raise
                problems.append(str(failure.__cause__)[:1000] or "it cannot be decoded")
        if keep:
            self._kept += [item for item, problem in zip(items, problems) if not problem]
        return problems

    def kept_batches(self, size: int) -> List[List[bytes]]:
        """Returns the items that were kept in full batches. The last one starts over if it must."""
        items = cycle(self._kept)
        return [list(islice(items, size)) for _ in range(0, len(self._kept), size)]

    def reply_to(
        self, items: Sequence[bytes], middle: Sequence[Stage], with_outputs: bool
    ) -> Tuple[Fields, Arrays]:
        """Returns the answers to one batch, and perhaps the engine's outputs too."""
        try:
            outputs, notes = answer([*self._before, *map(_carrying_notes, middle)], _with_notes(items))
        except Failure as failure:
            if not isinstance(failure.__cause__, Unreadable):
                raise
            return {"answers": None}, {}
        arrays = {}
        if with_outputs:  # an item of several rows takes several inferences
            for number, own in enumerate(outputs if isinstance(outputs, list) else [outputs]):
                arrays.update({f"{OUTPUT}{number}/{name}": values for name, values in own.items()})
        answers: List[Dict[str, Any]] = answer(self._after, (outputs, notes))[0]
        rest = []
        for row, own in enumerate(answers):
            numbers = {name: value for name, value in own.items() if isinstance(value, _NUMBERS)}
            arrays.update({f"{ANSWER}{row}/{name}": value for name, value in numbers.items()})
            rest.append({name: value for name, value in own.items() if name not in numbers})
        # As text, since a message's own JSON may not hold NaN.
        return {"answers": json.dumps(rest, default=lambda value: value.tolist())}, arrays


def _with_notes(items: Sequence[bytes]) -> Tuple[Any, plans.Notes]:
    return items, [{} for _ in items]


def _of_a_plan(stage: plans.Stage) -> Stage:
    return Stage(stage.name, lambda pair: (stage(*pair), pair[1]), stage.library)


def _carrying_notes(stage: Stage) -> Stage:
    return stage._replace(run=lambda pair: (stage.run(pair[0]), pair[1]))
