"""The inputs that a net is calibrated on."""

from collections.abc import Iterator
from functools import cached_property
from typing import Literal

from bench.check.own_sizes import OwnSizes
from bench.core.errors import BenchError
from bench.core.graph import Array
from bench.data.sets import ItemSet, Tensors, digest_of, in_batches, spread
from bench.inputs.seeding import SAMPLE_COUNT
from bench.workloads.workload import Workload

MAX_ITEMS = 500
_SPLIT = 10  # calibrate on one in this many of the --data items
_HELD_OUT, _MAX_HELD_OUT = 5, 200  # hold out one in this many of the --calibration items, up to a limit
Source = Literal["seeded", "calibration", "data", "inputs"]


class CalibrationInputs:
    """The calibration inputs: items spread evenly over a data set, or else the workload's own inputs.

    Items are read again on each pass.
    """

    own_sizes: OwnSizes | None = None  # set if padding would change what is measured

    def __init__(
        self,
        workload: Workload,
        dataset: ItemSet | None = None,
        source: Source = "seeded",
        holds_out: bool = False,
    ) -> None:
        """With `holds_out`, some items are left for judging the engine, since no other data will be."""
        self.dataset, self.source, self._workload = dataset, source, workload
        is_seeded = source == "seeded" and not dataset
        self.batch = workload.nearest_batch(SAMPLE_COUNT) if is_seeded else workload.default_batch()
        total = len(dataset.places) if dataset else self.batch
        if dataset and source == "data" and total < 2:
            raise BenchError(
                f"{dataset.path}: one item cannot be both calibrated on and scored. Add --calibration."
            )
        spare = min(_MAX_HELD_OUT, max(1, total // _HELD_OUT), total - 1) if holds_out and dataset else 0
        self.count = min(MAX_ITEMS, max(1, total // _SPLIT) if source == "data" else total - spare)
        used = dataset.places if dataset else range(total)
        self.places = [used[index] for index in spread(total, self.count)]
        rest = sorted(set(used).difference(self.places)) if spare else []
        self.held_out = [rest[index] for index in spread(len(rest), spare)]

    @property
    def name(self) -> str | None:
        return self.dataset.name if self.dataset else None

    @cached_property
    def digests(self) -> list[str]:
        if not self.dataset:
            return [digest_of(values) for values in self._workload.inputs(self.batch).values()]
        return [digest_of(*item.values()) for _, item in self._tensors(self.dataset, self.count)]

    def feeds(self, most: int = MAX_ITEMS) -> Iterator[tuple[dict[str, Array], int]]:
        """Yields each batch's inputs and its number of items. Any further rows only pad the batch."""
        if not self.dataset:
            yield self._workload.inputs(self.batch), self.batch
            return
        for part in in_batches(self._tensors(self.dataset, most), self.batch):
            yield self.dataset.feed(part), len(part.places)

    def own_feeds(self) -> Iterator[tuple[dict[str, Array], int]]:
        """Does as `feeds` without the padding, for a graph whose sizes are open."""
        assert self.dataset and self.own_sizes
        for part in in_batches(self._tensors(self.dataset, MAX_ITEMS), self.own_sizes.padded.batch):
            yield self.own_sizes.cut(part, self.dataset.feed(part))[1], len(part.places)

    def _tensors(self, dataset: ItemSet, most: int) -> Iterator[tuple[int, Tensors]]:
        chosen = dict.fromkeys(self.places[index] for index in spread(self.count, min(most, self.count)))
        skipped: dict[int, str] = {}
        yield from dataset.read(skipped, chosen)
        dataset.left_out.update(skipped)
        if len(skipped) == len(chosen):
            place = min(skipped)
            raise BenchError(
                f"{dataset.path}: none of the items to calibrate on can be read. The first is "
                f"{dataset.mention(place)}: {dataset.cause_of(place, skipped[place])}. Repair or remove them."
            )
