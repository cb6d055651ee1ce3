"""Validates the user's quantisation options and turns them into a quantisation scheme for one workload."""

import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial

from bench.calibration.mixed import Budget, Choice, search
from bench.calibration.samples import Samples
from bench.calibration.scales import SUFFIX, Scales, Smoothing, cache_file, calibrated, read_scales
from bench.core.errors import BenchError
from bench.core.files import write_atomically
from bench.core.net import DEFAULT_OPSET
from bench.core.options import OPTIONAL_STEPS, QuantizationOptions
from bench.core.progress import Progress
from bench.core.validation import validate
from bench.data.sets import ItemSet
from bench.frontends.onnx.probe import ProbeError
from bench.precision import at_precision
from bench.precision.quantize import Scheme, Target
from bench.results.schema import DEFAULT_METHODS
from bench.tasks.base import Task
from bench.tasks.table import choose_task, task_over
from bench.workloads.workload import Workload

_SEEDED = (
    "The weights are seeded, so it was calibrated on the seeded inputs{}. This shows speed, not accuracy."
)
_ONLY_INPUTS = (
    "Quantisation was calibrated on the given inputs alone, which says nothing of its answers on others. "
    "Add --calibration DIR or --data DIR."
)
_NO_DATA = (
    "Trained weights were calibrated on seeded inputs, which can ruin their answers. "
    "Add --calibration DIR or --data DIR."
)


@dataclass(frozen=True, eq=False)
class Calibration:
    """A quantisation request that has been validated for one workload. Creating it computes no ranges."""

    workload: Workload
    request: QuantizationOptions
    source: Samples | Scales
    budget: Budget
    warning: str | None
    held_out: Task | None = None  # scores the items that were kept back, if there is no --data

    @property
    def identity(self) -> list[object]:
        """Returns the values, other than the workload, that determine the outcome of calibration."""
        source, asked = self.source, self.request
        content = source.sha256 if isinstance(source, Scales) else source.dataset and source.dataset.sha256
        error, drop = (None if limit is None else float(limit) for limit in (asked.max_error, asked.max_drop))
        kept = tuple(sorted(set(asked.keep_fp16)))
        plain = replace(asked, calibration=None, keep_fp16=kept, max_error=error, max_drop=drop)
        return [content, source.source, plain.flags]

    @property
    def has_items(self) -> bool:
        """Whether the calibration's inputs are at hand, which a search for layers to keep needs."""
        return isinstance(self.source, Samples)

    @property
    def dataset(self) -> ItemSet | None:
        return self.source.dataset if isinstance(self.source, Samples) else None

    @property
    def is_from_data(self) -> bool:
        return self.source.source in ("calibration", "data")

    def identity_in(self, precision: str) -> list[object]:
        """Returns `identity`, treating the precision's default method the same as no method given."""
        if self.request.method == DEFAULT_METHODS[precision]:
            return replace(self, request=replace(self.request, method=None)).identity
        return self.identity

    def scales(self, precision: str, progress: Progress) -> Scales:
        scales = self._scales(precision, progress)
        # fp8 has the same relative precision at every magnitude, so these steps do not suit it.
        left_out = self.request.without if precision == "int8" else OPTIONAL_STEPS
        scales = replace(scales, smoothing=None) if "smoothing" in left_out else scales
        return replace(scales, means=None) if "correction" in left_out else scales

    def _scales(self, precision: str, progress: Progress) -> Scales:
        if isinstance(self.source, Scales):
            return self.source
        try:
            return calibrated(
                self.workload, self.source, self.request.method or DEFAULT_METHODS[precision], progress
            )
        except ProbeError as error:
            raise BenchError(
                f"{self.workload.name}: ONNX Runtime cannot run it for calibration: {error}. "
                "Stop the net before that layer with --output."
            ) from None

    def scheme(
        self,
        precision: str,
        target: Target,
        scales: Scales,
        keep_fp32: Collection[str],
        progress: Progress,
        weight_bits: int = 8,
        can_be_dynamic: bool = False,
        is_in_uint8: bool = False,
    ) -> tuple[Scheme, Choice]:
        """Returns the quantisation scheme, and the nodes left unquantised to meet any accuracy budget.

        `keep_fp32` holds layer names, not node names.
        """
        workload, samples = self.workload, self.source
        batch = samples.batch if isinstance(samples, Samples) else workload.default_batch()
        skipped = workload.nodes_of(self.request.keep_fp16, batch, DEFAULT_OPSET, "--keep-fp16")
        smoothing = scales.smoothing or Smoothing({}, {})
        is_dynamic = can_be_dynamic and precision == "int8" and "dynamic" not in self.request.without
        is_in_uint8 = is_in_uint8 and precision == "int8"
        scheme = Scheme(
            precision,
            target,
            scales.ranges | smoothing.ranges,
            frozenset(skipped),
            weight_bits,
            smoothing.factors,
            is_dynamic,
            means=scales.means | smoothing.means if scales.means else {},
            is_in_uint8=is_in_uint8,
            is_centred=precision == "int8" and self.is_from_data and "centring" not in self.request.without,
        )
        if not self.request.has_budget or isinstance(samples, Scales):
            return scheme, Choice([])
        asked = (
            precision,
            scheme.simulated().target,
            sorted(skipped),
            sorted(keep_fp32),
            (self.budget.max_error, self.budget.max_drop, self.budget.task and self.budget.task.name),
            weight_bits,
            is_dynamic,
            is_in_uint8,
            scheme.is_centred,
        )
        path = cache_file(
            ".choice", workload.sha256, scales.sha256, self.identity, workload.inputs_sha256, *asked
        )
        try:
            choice = validate(Choice, json.loads(path.read_bytes()), "", "")
        except (OSError, ValueError, BenchError):
            graph = workload.frontend.graph(batch, logits=True)
            graph = at_precision(graph, precision, workload.nodes_of(keep_fp32, batch))
            choice = search(graph, scheme, samples, self.budget, partial(progress, 0, 0), progress)
            with suppress(BenchError):  # failing to write the cache only slows a later run
                write_atomically(path, [json.dumps(asdict(choice)).encode()])
        return replace(scheme, skipped=scheme.skipped.union(choice.kept)), choice


def plan_calibration(
    workload: Workload, request: QuantizationOptions, task: Task | None = None, holds_out: bool = True
) -> Calibration:
    workload.nodes_of(request.keep_fp16, workload.default_batch(), DEFAULT_OPSET, "--keep-fp16")
    source = _source(workload, request, task, holds_out and not task)
    warning = None
    if source.source in ("seeded", "inputs"):
        if request.max_drop is not None:
            raise BenchError(
                f"{workload.name}: --max-drop needs trained weights, and --calibration or --data. "
                "With seeded inputs, use --max-error."
            )
        unused = " and not on --calibration" if request.calibration and isinstance(source, Samples) else ""
        warning = _SEEDED.format(unused) if workload.is_seeded else _NO_DATA
        if source.source == "inputs":
            warning = _ONLY_INPUTS
    planned = Calibration(workload, request, source, Budget(request.max_error, request.max_drop), warning)
    if not (
        isinstance(source, Samples) and source.dataset and (source.held_out or request.max_drop is not None)
    ):
        return planned
    scorer = task if task and source.source == "data" else task_over(workload, source.dataset, task)
    if request.max_drop is not None:
        planned = replace(planned, budget=replace(planned.budget, task=scorer.only(source.places)))
    return replace(planned, held_out=scorer.only(source.held_out) if source.held_out else None)


def _source(
    workload: Workload, request: QuantizationOptions, task: Task | None, holds_out: bool
) -> Samples | Scales:
    path = request.calibration
    if path and path.suffix.lower() == SUFFIX:
        if request.has_budget or request.method:
            raise BenchError(
                f"{path}: --calibrator, --max-error and --max-drop need the items themselves. "
                "Give their folder to --calibration."
            )
        return read_scales(path, workload)
    dataset = task and task.dataset
    if path:
        is_by_name = path.suffix.lower() == ".npz" and len(workload.summary().inputs) > 1
        kind = task if task and not is_by_name else choose_task(workload, path)[1]
        dataset = kind.read_items(workload, path, "--calibration")
    if workload.is_seeded or not dataset:
        return Samples(workload, None, "inputs" if workload.given else "seeded")
    return Samples(workload, dataset, "calibration" if path else "data", holds_out)
