"""Implements `bench diagnose`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from bench.check.allowances import allowance_for
from bench.check.reference import References
from bench.check.under_test import DeviceUnderTest, under_test
from bench.check.validity import with_valid_inputs
from bench.check.verdict import TOLERANCES
from bench.core.errors import BenchError, spell_shape
from bench.core.files import StrPath, write_atomically
from bench.core.graph import Array, Graph
from bench.core.homes import recorded_command, shortened
from bench.core.keywords import accepting, require_choice
from bench.core.net import DEFAULT_OPSET, Trace
from bench.core.notices import Notice, Warn
from bench.core.options import (
    PRECISIONS,
    QUANTIZED,
    STORED_ONLY,
    BuildOptions,
    LoadOptions,
    QuantizationOptions,
)
from bench.devices.config import find_device
from bench.devices.link import AgentError
from bench.diagnosis.conclusion import conclude
from bench.diagnosis.dump import require_room, write_dump
from bench.diagnosis.export_fault import export_fault
from bench.diagnosis.losses import diagnose_rounding
from bench.diagnosis.search import FaultSearch
from bench.frontends.caffe.frontend import CaffeFrontend
from bench.frontends.onnx.probe import ProbeError
from bench.inputs.generating import described
from bench.results.diagnosis import SUFFIX, Diagnosis
from bench.results.sharing import shareable_diagnosis
from bench.results.store import new_stem, prepare_folder
from bench.running.testbed import Announce
from bench.runtimes.support import as_stored, configured, require_support, why_unsupported
from bench.study.model import Study
from bench.tasks.table import choose_task, sized_for
from bench.workloads.loading import loaded_with
from bench.workloads.workload import Workload, checked_batch


@dataclass(frozen=True)
class _Case:
    """What a diagnosis in floating point compares."""

    original: Workload  # what the reference runs
    subject: Workload  # what the device runs
    against: StrPath | None
    batch: int
    feed: dict[str, Array]
    warnings: list[Notice]
    command: str


@accepting(LoadOptions.declared(), BuildOptions.declared(), QuantizationOptions.declared())
def diagnose(
    workload: StrPath | Workload,
    *,
    device: str | None = None,
    precision: str = "fp32",
    batch: int | None = None,
    against: StrPath | None = None,
    data: StrPath | None = None,
    item: int = 0,
    dump: StrPath | None = None,
    announce: Announce = lambda stage: None,
    out: StrPath | None = None,
    **keywords: Any,
) -> Diagnosis:
    """Compares each layer's output on a device with the reference's, as `bench diagnose` does.

    The reference runs `workload`. The device runs `workload` too, or the definition `against` with the same
    weights.
    """
    BuildOptions.of(keywords).require_whole_engine("diagnose")
    require_choice("precision", precision, PRECISIONS)
    checked_batch(batch)
    options, task = BuildOptions.of(keywords), LoadOptions.of(keywords).task
    original = loaded_with(workload, keywords)
    original.require_graph("a diagnosis")
    if precision in QUANTIZED and not original.summary().stored_precision:
        given = [name for name, value in (("against", against), ("item", item), ("dump", dump)) if value]
        if given:
            raise BenchError(
                f"--{given[0]} applies to a diagnosis in floating point. Leave it out with --{precision}."
            )
        study = Study.of(
            keywords | {"precisions": precision, "devices": device, "batches": batch, "data": data}
        )
        if out:
            prepare_folder(Path(out))
        return _saved(diagnose_rounding(original, study, announce), out)
    if flags := QuantizationOptions.of(keywords).flags:
        raise BenchError(
            f"{flags[0]} applies only to a net that bench quantises. Add --int8, or leave it out."
        )
    if data:
        original = sized_for(original, Path(data), task)
    else:
        original = with_valid_inputs(original, must_run_here=True, largest_batch=batch or 1)
    if stored := original.summary().stored_precision:
        precision = STORED_ONLY.get(stored, stored)
    batch = batch or original.default_batch()
    feed = _inputs(original, batch, data, item, task)
    subject = _redefined(original, Path(against), batch) if against else original
    subject.nodes_of(options.keep_fp32, batch)
    target = find_device(device or ("cpu" if against else "local"))
    (target,), options = configured([target], options.at(precision))
    if dump:
        prepare_folder(Path(dump), "--dump")
        require_room(Path(dump), [*original.files, Path(data) if data else None])
    if out:
        prepare_folder(Path(out))

    flags = ["--device", target.name] if stored else ["--device", target.name, f"--{precision}"]
    flags += "--batch", str(batch), *options.flags
    flags += ("--against", str(against)) if against else ()
    flags += ("--data", str(data), "--item", str(item)) if data else ()
    flags += ("--task", task) if task else ()
    command = recorded_command(("bench", "diagnose", *original.arguments, *flags))
    fills = {} if data else described(subject.summary(batch).inputs)
    warnings = [Warn.INPUT_VALUES(name=name, words=words) for name, words in fills.items()]
    case = _Case(original, subject, against, batch, feed, [*subject.warnings(batch), *warnings], command)

    announce("starting")
    with under_test(target, options, subject.name) as tested:
        blank, search = _start(case, tested, announce)
        diagnosis, minimal = _finish(case, tested, blank, search)
    if dump:
        write_dump(Path(dump), shareable_diagnosis(diagnosis), search, minimal)
    return _saved(diagnosis, out)


def _start(case: _Case, tested: DeviceUnderTest, announce: Announce) -> tuple[Diagnosis, FaultSearch]:
    """Runs the reference. Returns a diagnosis with no findings yet, and the search that will make them."""
    original, subject, batch, against = case.original, case.subject, case.batch, case.against
    device, found, precision = tested.device, tested.found, tested.runner.precision
    stored, is_emulated = original.summary().stored_precision, precision in found.emulated
    opset = require_support("fp32" if is_emulated or stored else precision, device, found)
    if stored and (reason := why_unsupported(as_stored(stored, found), device, found)):
        raise BenchError(f'Device "{device.name}": {reason}, which the file is in. Choose another device.')

    announce("running the reference")
    theirs = original.frontend.trace(batch)
    program = partial(original.frontend.traced_reference, batch)
    source, blobs, warning = tested.references.consult(
        original, program, lambda: theirs.graph, lambda runner, _: runner.infer(case.feed)
    )
    if source is None or blobs is None:
        raise BenchError(f"{original.name}: {warning}")

    trace = subject.frontend.trace(batch, opset) if against or opset != DEFAULT_OPSET else theirs
    kept = subject.nodes_of(tested.runner.options.keep_fp32, batch, opset)
    search = FaultSearch(
        replace(tested.runner, keep_fp32=kept, is_stored=bool(stored)),
        trace,
        subject.frontend.graph(batch, opset, logits=True),
        dict(zip(subject.summary(batch).inputs, case.feed.values(), strict=True)),
        _counterparts(trace, theirs, blobs),
        announce,
    )
    if not search.expected:
        raise BenchError(f"{against}: it has no layer or blob named as in {original.name}. Name them alike.")
    warnings = [*tested.warnings, *case.warnings, warning, Warn.FP16_EMULATED() if is_emulated else None]
    blank = Diagnosis(
        workload=original.name,
        device=device.name,
        hardware=found.hardware,
        precision=stored or precision,
        reference=source,
        against=shortened(against) if against else None,
        tolerance=TOLERANCES[precision],
        verdict="pass",
        first_wrong=None,
        conclusion="",
        warnings=list(filter(None, warnings)),
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        command=case.command,
        backend=f"{found.backend} {found.version}",
    )
    return blank, search


def _finish(
    case: _Case, tested: DeviceUnderTest, blank: Diagnosis, search: FaultSearch
) -> tuple[Diagnosis, Graph | None]:
    """Looks for the fault in the file, and then on the device. Also returns the smallest net that has it."""
    original, batch = case.original, case.batch
    try:
        if of_the_file := export_fault(blank, original, batch, case.feed, search.runner.precision):
            return of_the_file, None
        problem = None if case.against else _plain_problem(search, tested.references, original, batch)
        return conclude(blank, search, problem)
    except (AgentError, ProbeError) as error:
        raise BenchError(f'Device "{blank.device}" could not run {case.subject.name}: {error}') from None


def _saved(diagnosis: Diagnosis, out: StrPath | None) -> Diagnosis:
    diagnosis = shareable_diagnosis(diagnosis)
    if out:
        stem = new_stem(diagnosis.created, diagnosis.workload, diagnosis.device, diagnosis.precision)
        write_atomically(Path(out, stem + SUFFIX), [json.dumps(diagnosis.to_dict()).encode(), b"\n"])
    return diagnosis


def _inputs(
    workload: Workload, batch: int, data: StrPath | None, item: int, task: str | None
) -> dict[str, Array]:
    if data is None:
        if item:
            raise BenchError("--item chooses an item of --data. Add --data.")
        return workload.inputs(batch)
    dataset = choose_task(workload, Path(data), task)[1].read_items(workload, Path(data), "--data")
    first = next(dataset.batches(batch, {}, item), None) if item >= 0 else None
    if first is None or first.places[0] != item:
        raise BenchError(
            f"{data}: item {item} is not there, or cannot be read. Give --item 0 to {len(dataset.items) - 1}."
        )
    return dataset.feed(first)


def _redefined(workload: Workload, definition: Path, batch: int) -> Workload:
    if not isinstance(workload.frontend, CaffeFrontend):
        raise BenchError(
            f"{workload.name}: --against compares two Caffe definitions. Give two .prototxt files."
        )
    other = replace(workload, frontend=workload.frontend.with_definition(definition, workload.options))
    sizes = [
        ", ".join(spell_shape(s.shape) for s in w.summary(batch).inputs.values()) for w in (other, workload)
    ]
    if sizes[0] != sizes[1]:
        raise BenchError(
            f"{definition}: its input is {sizes[0]}, not {sizes[1]}. Give both one --input-shape."
        )
    return other


def _counterparts(ours: Trace, theirs: Trace, blobs: Mapping[str, Array]) -> dict[str, Array]:
    """Returns the reference's values for each tensor of `ours` that has a counterpart in `theirs`.

    Tensors are matched by layer and blob name, then by layer alone, and then by tensor name, which pairs the
    final values of a blob.
    """
    pairs: dict[str, str] = {}
    for keys in (("layer", "blob", "tensor"), ("layer", "blob"), ("layer",), ("tensor",)):
        key_of = attrgetter(*keys)
        spare = {key_of(tap): tap.tensor for tap in theirs.taps if tap.tensor not in pairs.values()}
        for tap in ours.taps:
            if tap.tensor not in pairs and key_of(tap) in spare:
                pairs[tap.tensor] = spare.pop(key_of(tap))
    # If one definition lacks an in-place layer, the blob's final value must still be compared.
    last = {tap.tensor for tap in theirs.taps if tap.tensor == tap.blob}
    pairs |= {
        tap.tensor: tap.tensor for tap in ours.taps if tap.tensor in last and tap.tensor not in pairs.values()
    }
    return {name: blobs[match] for name, match in pairs.items() if match in blobs}


def _plain_problem(search: FaultSearch, references: References, workload: Workload, batch: int) -> str | None:
    """Checks the engine that `bench run` would build, and returns why it fails, or None."""
    search.announce("building as `bench run` does")
    outputs = search.runner.run(search.plain, search.inputs)
    _, expected, _ = references.consult_on_outputs(
        workload, batch, lambda connection, _: connection.infer(search.inputs)
    )
    precision, indices = search.runner.precision, workload.summary(batch).index_outputs
    allowance = allowance_for(workload, batch, precision)
    return allowance.judge(outputs, expected or outputs, precision, index_outputs=indices).problem
