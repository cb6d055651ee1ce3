"""A cell as it is planned: its title, its command and its hash, and whether a device can run it."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

from bench.calibration.planning import Calibration
from bench.calibration.samples import CalibrationInputs
from bench.converters.base import Variant
from bench.core.errors import BenchError, counted
from bench.core.files import file_sha256
from bench.core.homes import recorded_command
from bench.core.notices import Notice
from bench.core.options import FULL_WIDTH
from bench.core.sizes import BATCH, Range, with_sizes
from bench.data.recipe import recipe_facts
from bench.data.steps import StepPlan
from bench.devices.config import Device
from bench.devices.connection import Description
from bench.frontends.base import ImportOptions
from bench.inputs.generating import described
from bench.precision import at_precision
from bench.precision.rewrites import effective_rewrites
from bench.precision.targets import ONNX, halved_sides, takes_int8
from bench.running.sizing import (
    RangeSizes,
    Size,
)
from bench.runtimes.support import as_stored, obeyed, why_no_decoder, why_unsupported
from bench.study.model import Extras
from bench.tasks.base import Task
from bench.tasks.language import GenerationTask
from bench.tasks.plans import plan_steps
from bench.workloads.workload import Workload

MAX_ITEMS_FOR_EACH_BATCH = 1000
_BITS = {"fp32": 32, "tf32": 32, "fp16": 16, "bf16": 16, "int8": 8, "fp8": 8, "int4": 4}
_WHAT_A_DEVICE_IS = ("name", "backend", "gpu", "dla", "cuda", "tensorrt_api", "tensorrt_module")
_NO_LOADGEN = (
    "--scenario needs MLPerf's LoadGen there. Run `pip install mlcommons-loadgen` for the device's Python, "
    "or use --rate, which needs nothing"
)


@dataclass(frozen=True, kw_only=True)
class Cell(Variant):
    """A variant of a network, with the device that it is measured on and what is measured."""

    device: Device
    task: Task | None = None
    generation_task: GenerationTask | None = None  # in place of `task`, if the model generates
    extras: Extras = field(default_factory=Extras)
    batches: tuple[int, ...] = ()  # all the batch sizes that the study gives
    others_calibration: Calibration | None = None  # the calibration used by the run's 8-bit cells
    warnings: tuple[Notice, ...] = ()
    max_drop: float | None = None
    steps: StepPlan | None = field(default=None, compare=False)  # those around the engine, with --pipeline
    range_sizes: RangeSizes | None = None  # set if it has ranges
    for_data: Workload | None = None  # with ranges, the workload at the sizes that its items are padded to

    def at(self, size: Size) -> "Cell":
        return replace(self, workload=size.workload, batch=size.batch, summary=size.summary)

    def at_each_size(self) -> list["Cell"]:
        """Returns the cell at each size that is timed, and so gets a result. The least comes first."""
        return list(map(self.at, self.range_sizes.timed)) if self.range_sizes else [self]

    @property
    def between(self) -> "Cell | None":
        """The cell at the size within its ranges that is checked but not timed."""
        size = self.range_sizes and self.range_sizes.between
        return replace(self.at(size), extras=Extras()) if size else None

    @property
    def place_in_ranges(self) -> dict[str, int]:
        sizes = {**self.workload.options.dims, BATCH: self.batch}
        return {name: sizes[name] for name in self.ranges}

    @property
    def is_at_its_best(self) -> bool:
        return all(size == self.ranges[name].best for name, size in self.place_in_ranges.items())

    @property
    def is_scored(self) -> bool:
        return bool(self.task and not (self.workload.is_seeded and self.task.needs_trained_weights))

    @property
    def drop_limit(self) -> float | None:
        """The most that the engine may lose of its score on --data, in percent."""
        own = self.calibration.options.max_drop if self.calibration else None
        return self.max_drop if own is None else own

    @property
    def held_out(self) -> Task | None:
        return self.calibration.held_out if self.calibration else None

    @property
    def names_left_out(self) -> list[str]:
        """Names the items that could not be read, for the terminal."""
        sets = [
            task.dataset for task in (self.task, self.held_out, self.generation_task) if task and task.dataset
        ]
        if self.calibration and self.calibration.dataset:
            sets.append(self.calibration.dataset)
        return [
            f"{own.path}, {own.mention(place)}: {own.items[place].name} ({why})"
            for own in sets
            for place, why in list(own.left_out.items())
        ]

    def why_unsupported(self, found: Description) -> str | None:
        if (engine := self.workload.engine) and engine.file_type not in found.adopts:
            return f"{found.backend} does not run .{engine.file_type} files. Choose another --device"
        if self.extras.scenario and not found.loadgen:
            return _NO_LOADGEN
        if self.workload.generates:
            return why_no_decoder(self.precision, self._decoder_bytes, self.device, found)
        if self.ranges and not found.takes_ranges:
            return f"{found.backend} builds an engine for one size. Give a list of sizes in place of a range"
        if (sides := halved_sides(self.options.chosen)) and self.precision in FULL_WIDTH:
            return f"with {sides[0]}=fp16 the engine would not be {self.precision}. Use --fp16"
        if takes_int8(self.options.chosen) and self.precision != "int8":
            return "input_type=int8 is for an INT8 engine. Use --int8"
        if self.options.in_engine and (reason := self._why_not_in_engine(found)):
            return reason
        if not (self.summary.stored_precision or self.has_half_weights):
            return why_unsupported(self.precision, self.device, found)
        return why_unsupported(as_stored(self.precision, found), self.device, found)

    def _why_not_in_engine(self, found: Description) -> str | None:
        if found.graph != ONNX:
            return f"--in-engine changes an ONNX graph, and {found.backend} is not given one"
        try:
            moved = self.in_engine
            if self.task:
                moved.require_steps(self.steps or plan_steps(self.workload, self.task))
        except BenchError as error:
            return str(error)
        return next((found.refusals[step] for step in self.options.in_engine if step in found.refusals), None)

    @property
    def _decoder_bytes(self) -> float:
        """The least that the weights and the cache can take. No runtime's cache has fewer than 8 bits."""
        bits, cached = (
            _BITS[self.precision],
            self.batch * self.sizes.capacity * self.workload.generator.cached_values,
        )
        return (bits * self.summary.parameters + max(8, bits) * cached) / 8

    def possible_rewrites(self, found: Description) -> list[str]:
        """Returns the names from --rewrite that would change what the device is sent. It takes seconds."""
        frontend = self.workload.frontend
        if self.summary.stored_precision:
            return []
        if found.graph != ONNX:  # a program's rewrites choose among a GPU's kernels
            return frontend.program_rewrites(found.graph, self.batch) if found.is_accelerator else []
        if not self.workload.has_graph:
            return []
        return effective_rewrites(at_precision(frontend.graph(self.batch, logits=True), "fp32"))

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
            is_large and len(self.batches) > 1 and not (self.extras.max_latency or self.extras.save_outputs)
        )

    @property
    def preprocessing(self) -> dict[str, Any] | None:
        recipe, source = self.workload.recipe, self.calibration and self.calibration.source
        if self.task:
            recipe = self.task.dataset.applied_recipe
        elif isinstance(source, CalibrationInputs) and source.dataset:
            recipe = source.dataset.applied_recipe or recipe
        if recipe and self.options.fast_resize:
            recipe = replace(recipe.steps, interpolation="opencv")
        return recipe_facts(recipe, self.workload.mean_image) if recipe else None

    @property
    def title(self) -> str:
        net, batch = self.workload, self.ranges.get(BATCH, self.batch)
        name = with_sizes(net.name, {**net.options.dims, **net.ranges})
        return cell_title(name, self.precision, batch, self.device.name, self.options.threads)

    @property
    def command(self) -> str:
        words = ["bench", "run", *self._loading_arguments, "--device", self.device.name]
        if not self.summary.stored_precision:
            words.append(f"--{self.precision}")
        words += "--batch", str(self.ranges.get(BATCH, self.batch)), *self.options.flags
        if self.device.dla is not None:
            words += "--dla", str(self.device.dla)
        if self.device.cores:
            words += "--cores", self.device.cores
        if self.task:
            words += "--data", str(self.task.dataset.path), *self.task.flags
            if self.task.dataset.limit:
                words += "--limit", str(self.task.dataset.limit)
        if (task := self.generation_task) and task.path:
            words += "--data", str(task.path), *(("--limit", str(task.limit)) if task.limit else ())
        words += self.quantization_flags
        words += self.extras.flags
        if self.max_drop is not None and "--max-drop" not in self.quantization_flags:
            words += "--max-drop", f"{self.max_drop:g}"
        return recorded_command(words)

    @property
    def quantization_flags(self) -> list[str]:
        return self.calibration.options.flags if self.calibration else []

    @property
    def _loading_arguments(self) -> list[str]:
        """The workload's arguments, with each range in place of the one size that was loaded."""
        net, words = self.workload, list(self.workload.arguments)
        for name, own in net.ranges.items():
            pairs, loaded = list(pairwise(words)), ("--dim", f"{name}={net.options.dims[name]}")
            place = pairs.index(loaded) if loaded in pairs else len(words)  # a package may give that size
            words[place : place + 2] = "--dim", f"{name}={own}"
        return words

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
        extras = replace(self.extras, streams=tuple(sorted(self.extras.streams)))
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
        settings: dict[str, object] = {
            "threads": self.options.threads,
            "provider": device.provider,
            "chip": device.chip,
            "cores": device.pinned_to,
        }
        settings["ranges"] = sorted(self.ranges.items())
        settings["text"] = self.generation_task and self.generation_task.sha256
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


def cell_title(
    workload: str, precision: str, batch: int | Range, device: str, threads: int | None = None
) -> str:
    title = f"{workload} {precision} batch {batch} on {device}"
    return f"{title} with {counted(threads, 'thread')}" if threads else title
