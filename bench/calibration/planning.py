"""Validates the user's quantisation options and turns them into a quantisation scheme for one workload."""

import json
from collections.abc import Collection
from contextlib import suppress
from copy import copy
from dataclasses import asdict, dataclass, replace

from bench.calibration.mixed import Choice, search
from bench.calibration.samples import CalibrationInputs
from bench.calibration.scales import SUFFIX, Scales, Smoothing, cache_file, calibrated, read_scales
from bench.check.own_sizes import OwnSizes
from bench.core.errors import BenchError
from bench.core.files import write_atomically
from bench.core.notices import Notice, Warn
from bench.core.options import OPTIONAL_STEPS, QuantizationOptions
from bench.core.progress import Progress
from bench.core.validation import validate
from bench.data.sets import ItemSet
from bench.frontends.onnx.probe import ProbeError
from bench.precision import at_precision
from bench.precision.quantize import Scheme
from bench.precision.targets import Target
from bench.results.schema import DEFAULT_METHODS
from bench.tasks.base import Task
from bench.tasks.table import calibration_task, choose_task
from bench.workloads.workload import Workload


@dataclass(frozen=True, eq=False)
class Calibration:
    """Quantisation options that have been validated for one workload. Creating it computes no ranges."""

    workload: Workload
    options: QuantizationOptions
    source: CalibrationInputs | Scales
    warning: Notice | None
    held_out: Task | None = None  # scores the items that were kept back, if there is no --data
    scorer: Task | None = None  # scores the calibration items, for --max-drop
    has_data: bool = False  # whether the engine will be scored on --data

    @property
    def has_items(self) -> bool:
        """Whether the calibration's inputs are at hand, which a search for layers to keep needs."""
        return isinstance(self.source, CalibrationInputs)

    @property
    def dataset(self) -> ItemSet | None:
        return self.source.dataset if isinstance(self.source, CalibrationInputs) else None

    @property
    def is_from_data(self) -> bool:
        return self.source.source in ("calibration", "data")

    def at(self, own_sizes: OwnSizes) -> "Calibration":
        """Returns a calibration that measures each item at its own size, as an engine for a range runs it."""
        samples = copy(self.source)
        assert isinstance(samples, CalibrationInputs)
        samples.own_sizes = own_sizes
        return replace(self, source=samples)

    def identity_in(self, precision: str) -> list[object]:
        """Returns the values, other than the workload, that determine the outcome of calibration."""
        source, options = self.source, self.options
        content = self.dataset.sha256 if self.dataset else None
        plain = replace(
            options,
            calibration=None,
            method=None if options.method == DEFAULT_METHODS[precision] else options.method,
            keep_fp16=tuple(sorted(set(options.keep_fp16))),
            max_error=None if options.max_error is None else float(options.max_error),
            max_drop=None if options.max_drop is None else float(options.max_drop),
        )
        return [source.sha256 if isinstance(source, Scales) else content, source.source, plain.flags]

    def scales(self, precision: str, progress: Progress) -> Scales:
        scales = self.source
        if isinstance(scales, CalibrationInputs):
            try:
                method = self.options.method or DEFAULT_METHODS[precision]
                scales = calibrated(self.workload, scales, method, progress)
            except ProbeError as error:
                raise BenchError(
                    f"{self.workload.name}: ONNX Runtime cannot run it for calibration: {error}. "
                    "Stop the net before that layer with --output."
                ) from None
        # fp8 has the same relative precision at every magnitude, so these steps do not suit it.
        left_out = self.options.without if precision == "int8" else OPTIONAL_STEPS
        scales = replace(scales, smoothing=None) if "smoothing" in left_out else scales
        return replace(scales, means=None) if "correction" in left_out else scales

    def scheme(
        self,
        precision: str,
        target: Target,
        scales: Scales,
        keep_fp32: Collection[str],
        progress: Progress,
        fuses_gelus: bool = False,
        spared: Collection[str] = (),
    ) -> tuple[Scheme, Choice]:
        """Returns the quantisation scheme, and the nodes left unquantised to meet any accuracy budget.

        `keep_fp32` holds layer names, not node names.
        """
        workload, samples, options = self.workload, self.source, self.options
        batch = samples.batch if isinstance(samples, CalibrationInputs) else workload.default_batch()
        smoothing, is_int8 = scales.smoothing or Smoothing({}, {}), precision == "int8"
        scheme = Scheme(
            precision=precision,
            target=target.quantized_as,
            ranges=scales.ranges | smoothing.ranges,
            skipped=frozenset(workload.nodes_of(options.keep_fp16, batch, flag="--keep-fp16")),
            weight_bits=target.weight_bits,
            factors=smoothing.factors,
            is_dynamic=is_int8 and target.quantizes_dynamically and "dynamic" not in options.without,
            means=scales.means | smoothing.means if scales.means else {},
            is_in_uint8=is_int8 and target.computes_in_uint8,
            is_centred=is_int8 and self.is_from_data and "centring" not in options.without,
            is_smoothed=is_int8 and "smoothing" not in options.without,
            # A file's scales were tried with smoothed GELUs, and without data nothing tries them again.
            fuses_gelus=fuses_gelus and (self.has_items or self.has_data),
            spared=tuple(sorted(spared)),
        )
        if not options.has_budget or isinstance(samples, Scales):
            return scheme, Choice([])
        # The hash of the scales stands for the scheme's ranges, factors and means.
        rest = replace(scheme.simulated(), ranges={}, factors={}, means={}, skipped=frozenset())
        identity = self.identity_in(precision)
        inputs = workload.sha256, workload.inputs_sha256, scales.sha256, identity, sorted(keep_fp32)
        path = cache_file(".choice", *inputs, repr(rest), self.scorer.name if self.scorer else None)
        try:
            choice = validate(Choice, json.loads(path.read_bytes()), "", "")
        except (OSError, ValueError, BenchError):
            graph = workload.frontend.graph(batch, logits=True)
            graph = at_precision(graph, precision, workload.nodes_of(keep_fp32, batch))
            choice = search(graph, scheme, samples, options, self.scorer, progress)
            with suppress(BenchError):  # failing to write the cache only slows a later run
                write_atomically(path, [json.dumps(asdict(choice)).encode()])
        return replace(scheme, skipped=scheme.skipped.union(choice.kept)), choice


def plan_calibration(
    workload: Workload, options: QuantizationOptions, task: Task | None = None, holds_out: bool = True
) -> Calibration:
    if not workload.has_graph:
        raise BenchError(
            f"{workload.name}: calibration needs an ONNX graph, and this source has none. "
            "Quantise it with its runtime's own tools, or give the model that it was made from."
        )
    workload.nodes_of(options.keep_fp16, workload.default_batch(), flag="--keep-fp16")
    source = _source(workload, options, task, holds_out and not task)
    has_a_limit, warning = options.max_drop is not None, None
    if source.source in ("seeded", "inputs") and has_a_limit:
        raise BenchError(
            f"{workload.name}: --max-drop needs trained weights, and --calibration or --data. "
            "With seeded inputs, use --max-error."
        )
    if source.source == "inputs":
        warning = Warn.CALIBRATED_ON_GIVEN_INPUTS()
    elif source.source == "seeded" and workload.is_seeded:
        has_unused_items = options.calibration and isinstance(source, CalibrationInputs)
        unused = " and not on --calibration" if has_unused_items else ""
        warning = Warn.CALIBRATED_WITH_SEEDED_WEIGHTS(unused=unused)
    elif source.source == "seeded":
        warning = Warn.CALIBRATED_ON_NOISE()
    held_out = scorer = None
    if isinstance(source, CalibrationInputs) and source.dataset and (source.held_out or has_a_limit):
        whole = task if task and source.source == "data" else calibration_task(workload, source.dataset, task)
        held_out = whole.only(source.held_out) if source.held_out else None
        scorer = whole.only(source.places) if has_a_limit else None
    return Calibration(
        workload, options, source, warning, held_out=held_out, scorer=scorer, has_data=bool(task)
    )


def _source(
    workload: Workload, options: QuantizationOptions, task: Task | None, holds_out: bool
) -> CalibrationInputs | Scales:
    path = options.calibration
    if path and path.suffix.lower() == SUFFIX:
        if options.has_budget or options.method:
            raise BenchError(
                f"{path}: --calibrator, --max-error and --max-drop need the items themselves. "
                "Give their folder to --calibration."
            )
        return read_scales(path, workload)
    dataset = task.dataset if task else None
    if path:
        is_by_name = path.suffix.lower() == ".npz" and len(workload.summary().inputs) > 1
        kind = task if task and not is_by_name else choose_task(workload, path)[1]
        dataset = kind.read_items(workload, path, "--calibration")
    if workload.is_seeded or not dataset:
        return CalibrationInputs(workload, None, "inputs" if workload.given else "seeded")
    return CalibrationInputs(workload, dataset, "calibration" if path else "data", holds_out)
