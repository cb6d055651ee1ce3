"""Turns a request into cells, refusing bad input before anything is built."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from bench.calibration.request import Calibration, plan_calibration
from bench.calibration.samples import Samples
from bench.check.validity import with_valid_inputs
from bench.core.drawing import described
from bench.core.errors import BenchError, counted
from bench.core.files import file_sha256
from bench.core.homes import recorded_command
from bench.core.net import Summary
from bench.core.options import FULL_WIDTH, QUANTIZED, STORED_ONLY, BuildOptions
from bench.data.recipe import recipe_facts
from bench.devices.backends import backend_of
from bench.devices.config import Device
from bench.devices.connection import Description
from bench.frontends.base import ImportOptions, require_fit
from bench.precision.ports import halved_sides, takes_int8
from bench.running.request import Extras, Request
from bench.runtimes.settings import obeyed
from bench.runtimes.support import as_stored, why_unsupported
from bench.tasks.base import Task
from bench.tasks.table import plan_task, sized_for
from bench.workloads.workload import Workload

MAX_ITEMS_FOR_EACH_BATCH = 1000
_WHAT_A_DEVICE_IS = ("name", "backend", "gpu", "dla", "cuda", "tensorrt_api", "tensorrt_module")
_AMOUNTS = ("max_latency_ms", "rate", "deadline_ms", "duration")  # 30 and 30.0 must hash alike
_STORED = (
    "{0}: the file is already in {1}, so it is run once, as it is, whatever precisions were asked for. "
    "To compare precisions, export it in fp32."
)
_NO_LOADGEN = (
    "--scenario needs MLPerf's LoadGen there. Run `pip install mlcommons-loadgen` for the device's Python, "
    "or use --rate, which needs nothing"
)


@dataclass(frozen=True)
class Cell:
    """One combination of workload, precision, batch size, build options and device, ready to be measured."""

    workload: Workload
    device: Device
    options: BuildOptions
    batch: int
    summary: Summary  # of the workload at this batch size
    task: Task | None = None
    calibration: Calibration | None = None
    extras: Extras = field(default_factory=Extras)
    swept: tuple[int, ...] = ()  # the batch sizes that a batch sweep is limited to, if any
    others_calibration: Calibration | None = None  # the calibration used by the run's 8-bit cells
    warnings: tuple[str, ...] = ()
    max_drop: float | None = None

    @property
    def precision(self) -> str:
        return self.options.precision

    @property
    def built_as(self) -> str:
        """The precision that the runtime is asked for."""
        return STORED_ONLY.get(self.precision, self.precision)

    @property
    def drop_limit(self) -> float | None:
        """The most that the engine may lose of its score on --data, in percent."""
        own = self.calibration.request.max_drop if self.calibration else None
        return self.max_drop if own is None else own

    @property
    def held_out(self) -> Task | None:
        return self.calibration.held_out if self.calibration else None

    @property
    def names_left_out(self) -> list[str]:
        """Names the items that could not be read, for the terminal."""
        sets = [task.dataset for task in (self.task, self.held_out) if task]
        sets += filter(None, [self.calibration.dataset] if self.calibration else ())
        return [
            f"{own.path}, {own.mention(place)}: {own.items[place].name} ({why})"
            for own in sets
            for place, why in list(own.left_out.items())
        ]

    def why_unsupported(self, found: Description) -> str | None:
        if (engine := self.workload.engine) and engine.file_type not in found.adopts:
            return f"{found.backend} does not run .{engine.file_type} files. Choose another --device"
        if self.extras.scenarios and not found.loadgen:
            return _NO_LOADGEN
        if (sides := halved_sides(self.options.chosen)) and self.precision in FULL_WIDTH:
            return f"with {sides[0]}=fp16 the engine would not be {self.precision}. Use --fp16"
        if takes_int8(self.options.chosen) and self.precision != "int8":
            return "input_type=int8 is for an INT8 engine. Use --int8"
        if not self.summary.stored_precision:
            return why_unsupported(self.precision, self.device, found)
        return why_unsupported(as_stored(self.precision, found), self.device, found)

    def fitted_to(self, found: Description) -> "Cell":
        """Returns the cell without the settings that its device ignores, so that no result claims them."""
        options, warnings = obeyed(self.options, found, is_built=bool(self.workload.engine))
        return replace(self, options=options, warnings=(*self.warnings, *warnings)) if warnings else self

    def at_batch(self, batch: int) -> "Cell":
        return replace(self, batch=batch, summary=self.workload.summary(batch))

    @property
    def shares_scores(self) -> bool:
        """Whether the set is so large that the cells of smaller batch sizes take the largest one's scores."""
        is_large = self.task and len(self.task.dataset.places) > MAX_ITEMS_FOR_EACH_BATCH
        return bool(
            is_large and self.swept[1:] and not (self.extras.max_latency_ms or self.extras.save_outputs)
        )

    @property
    def preprocessing(self) -> dict[str, Any] | None:
        recipe, source = self.workload.recipe, self.calibration and self.calibration.source
        if self.task:
            recipe = self.task.dataset.applied_recipe
        elif isinstance(source, Samples) and source.dataset:
            recipe = source.dataset.applied_recipe or recipe
        return recipe_facts(recipe, self.workload.mean_image) if recipe else None

    @property
    def title(self) -> str:
        return cell_title(
            self.workload.title, self.precision, self.batch, self.device.name, self.options.threads
        )

    @property
    def command(self) -> str:
        chosen = () if self.summary.stored_precision else (f"--{self.precision}",)
        flags = ("--device", self.device.name, *chosen, "--batch", str(self.batch))
        more = self.options.flags
        more += () if self.device.dla is None else ("--dla", str(self.device.dla))
        more += ("--data", str(self.task.dataset.path), *self.task.flags) if self.task else ()
        more += ("--limit", str(self.task.dataset.limit)) if self.task and self.task.dataset.limit else ()
        more += [*(self.calibration.request.flags if self.calibration else ()), *self.extras.flags]
        if self.task and self.max_drop is not None and not self.calibration:
            more += "--max-drop", f"{self.max_drop:g}"
        return recorded_command(("bench", "run", *self.workload.arguments, *flags, *more))

    @cached_property
    def sha256(self) -> str:
        """A hash of everything that was requested for this cell, which identifies its results.

        The route to the device is left out, because a board may come back at a new address.
        """
        device = [getattr(self.device, key) for key in _WHAT_A_DEVICE_IS]
        options = self.options
        parts = (self.workload.name, self._net, device, options.precision, self.batch, options.effort)
        scoring = self.task and (self.task.dataset.sha256, self.preprocessing, *self.task.flags)
        calibration = self.calibration and (self.calibration.identity_in(self.precision), self.preprocessing)
        amounts: dict[str, Any] = {name: (v := getattr(self.extras, name)) and float(v) for name in _AMOUNTS}
        extras = replace(self.extras, streams=tuple(sorted(self.extras.streams)), **amounts)
        optional = (
            scoring,
            sorted(options.keep_fp32),
            calibration,
            extras.flags,
            self._values,
            options.further,
            self.workload.outside and self.workload.outside.sha256,
            (tokenizer := self.workload.card.tokenizer_file) and file_sha256(tokenizer),
            {key: value for key, value in self._later_parts.items() if value},
        )
        return hashlib.sha256(json.dumps([*parts, *filter(None, optional)]).encode()).hexdigest()

    @property
    def _later_parts(self) -> dict[str, object]:
        engine, device = self.workload.engine, self.device
        settings = {"threads": self.options.threads, "provider": device.provider, "chip": device.chip}
        return settings | {"engine": engine and engine.sha256, "seeded": self.workload.is_seeded_on_request}

    @property
    def _values(self) -> object:
        filled = {name: spec for name, spec in self.summary.inputs.items() if spec.fill}
        ours = {name: words for name, words in described(filled).items() if name not in self.workload.given}
        return filled and (self.workload.inputs_sha256, ours)

    @property
    def _net(self) -> object:
        """Identifies the network by the effect of its import options, however they were written."""
        if self.workload.options == ImportOptions():
            return self.workload.sha256
        shapes = [spec.shape for spec in self.summary.inputs.values()]
        return self.workload.net_sha256, shapes, sorted(self.summary.outputs)


def cell_title(workload: str, precision: str, batch: int, device: str, threads: int | None = None) -> str:
    title = f"{workload} {precision} batch {batch} on {device}"
    return f"{title} with {counted(threads, 'thread')}" if threads else title


def plan_cells(workload: Workload, devices: Sequence[Device], request: Request) -> list[Cell]:
    """Returns a workload's cells. For a batch sweep, returns only those at the smallest batch size.

    The sweep's later batch sizes depend on the results.
    """
    request = _for_an_engine(workload, request)
    precisions, batches, options = request.precisions, request.batches, request.build
    task = None
    if request.data is not None:
        workload = sized_for(workload, request.data, request.task)
        task = plan_task(workload, request.data, request.task)
        task = task.limited(request.limit) if request.limit else task
    if task and not workload.recipe and task.dataset.applied_recipe:
        # Use the data set's preprocessing, so that the check's inputs have the same range as the images.
        manifest = replace(workload.manifest, preprocessing=task.dataset.applied_recipe)
        workload = replace(workload, manifest=manifest)
    if options.keep_fp32:
        workload.nodes_of(options.keep_fp32, workload.default_batch())
    if workload.is_seeded and not workload.frontend.may_pass_2_gib:
        require_fit(workload.definition, workload.summary().parameters)
    must_run_here = all(d.is_here and backend_of(d.backend).runs_only_what_the_host_can for d in devices)
    workload = with_valid_inputs(workload, must_run_here, max(batches, default=1))
    warnings: tuple[str, ...] = ()
    if stored := workload.summary().stored_precision:
        precisions, options = (stored,), replace(options, keep_fp32=())
        warnings = () if workload.engine else (_STORED.format(workload.definition, stored),)
    if workload.engine and workload.engine.warning:
        warnings += (workload.engine.warning,)
    summaries = {batch: workload.summary(batch) for batch in batches or [workload.default_batch()]}
    if request.extras.max_latency_ms:
        summaries = {min(summaries): summaries[min(summaries)]}
    is_quantized = not (stored or workload.engine) and any(precision in QUANTIZED for precision in precisions)
    calibration = plan_calibration(workload, request.quantization, task) if is_quantized else None
    return [
        Cell(
            workload,
            device,
            replace(options.at(precision), threads=threads or options.threads),
            batch,
            summary,
            task,
            calibration if precision in QUANTIZED else None,
            request.extras,
            batches,
            calibration,
            warnings,
            request.quantization.max_drop if task else None,
        )
        for batch, summary in summaries.items()
        for device in devices
        for precision in precisions
        for threads in request.threads or [0]
    ]


def _for_an_engine(workload: Workload, request: Request) -> Request:
    """Returns the request with the precision and batch size of an engine file, which nothing can change."""
    if not (engine := workload.engine):
        return request
    building = replace(request.build, settings=()).flags + request.quantization_flags
    if flags := [*building, *["--builds"] * (request.extras.builds > 1)]:
        raise BenchError(f"{engine.path}: it is already built, so {flags[0]} cannot apply. Leave that out.")
    if request.precisions[1:]:
        raise BenchError(
            f"{engine.path}: an engine has one precision. Give only the one that it was built in."
        )
    known = engine.precision if request.names_no_precision else None
    return replace(
        request,
        precisions=(known,) if known else request.precisions,
        batches=request.batches or (engine.batch or workload.summary().batch,),
    )
