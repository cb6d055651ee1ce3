"""The inputs that a net is calibrated on."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from bench.core.errors import BenchError
from bench.core.graph import Array
from bench.core.seeding import SAMPLE_COUNT
from bench.data.sets import ItemSet, Tensors, digest_of, in_batches, spread
from bench.workloads.workload import Workload

MAX_ITEMS = 500
_SPLIT = 10  # calibrate on one in this many of the --data items
Source = Literal["seeded", "calibration", "data", "inputs"]


@dataclass(frozen=True)
class Feed:
    inputs: dict[str, Array]
    labels: list[int]  # one for each real item; any further rows only pad the batch


class Samples:
    """The calibration inputs: items spread evenly over a data set, or else the workload's own inputs.

    Items are read again on each pass.
    """

    def __init__(self, workload: Workload, dataset: ItemSet | None = None, source: Source = "seeded") -> None:
        self.dataset, self.source, self._workload = dataset, source, workload
        self.batch = (
            workload.default_batch()
            if source != "seeded" or dataset
            else workload.nearest_batch(SAMPLE_COUNT)
        )
        total = len(dataset.places) if dataset else self.batch
        if dataset and source == "data" and total < 2:
            raise BenchError(
                f"{dataset.path}: one item cannot be both calibrated on and scored. Add --calibration."
            )
        self.count = min(MAX_ITEMS, max(1, total // _SPLIT) if source == "data" else total)

    @property
    def name(self) -> str | None:
        return self.dataset.path.absolute().name if self.dataset else None

    @cached_property
    def digests(self) -> list[str]:
        if not self.dataset:
            return [digest_of(values) for values in self._workload.inputs(self.batch).values()]
        return [digest_of(*item.values()) for _, item in self._tensors(self.dataset, self.count)]

    def feeds(self, most: int = MAX_ITEMS) -> Iterator[Feed]:
        if not self.dataset:
            yield Feed(self._workload.inputs(self.batch), [0] * self.batch)
            return
        for part in in_batches(self._tensors(self.dataset, most), self.batch):
            labels = [self.dataset.items[place].label for place in part.places]
            yield Feed(self.dataset.feed(part), labels)

    def _tensors(self, dataset: ItemSet, most: int) -> Iterator[tuple[int, Tensors]]:
        used = dataset.places
        places = [used[index] for index in spread(len(used), self.count)]
        chosen = dict.fromkeys(places[index] for index in spread(self.count, min(most, self.count)))
        skipped: dict[int, str] = {}
        yield from dataset.read(skipped, chosen)
        if len(skipped) == len(chosen):
            place = min(skipped)
            raise BenchError(
                f"{dataset.path}: none of the items to calibrate on can be read. The first is "
                f"{dataset.items[place].name}: {skipped[place]}. Repair or remove them."
            )
