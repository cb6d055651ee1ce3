"""Gathers what goes in a folder beside the engine, from the host's cache and from the result."""

import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from bench.agent.backends.decoding import ENCODER_INPUT
from bench.core.notices import Warn
from bench.data.steps import LABELS_FILE
from bench.results.schema import Result
from bench.shipping.folder import as_json
from bench.shipping.programs import CHECK, Program
from bench.shipping.readme import README
from bench.shipping.runtimes import runtime_of
from bench.workloads.companions import CHECK_INPUTS, CHECK_OUTPUTS, PLAN_FILE, PORTS_FILE, kept_companion

_PROCESSOR = "preprocessor_config.json"
_ONLY_READ = (PLAN_FILE, PORTS_FILE)  # what they say goes into run.py and the manifest
_CONTEXT_KEYS = ("max_target_positions", "max_position_embeddings", "n_positions")


@dataclass(frozen=True)
class Contents:
    data: Mapping[str, bytes]  # such as the labels, a tokenizer and the check's arrays
    ports: Mapping[str, Any] | None
    program: Program | None
    why_unchecked: str
    warnings: list[str]

    @property
    def names(self) -> list[str]:
        return [*self.data, *([*self.program.files, CHECK] if self.program else []), README]

    def files(self, engines: Mapping[str, str], graphs: Collection[str]) -> dict[str, bytes]:
        """`engines` has the hash of each file from the device. run.py does not need those in `graphs`."""
        if not self.program:
            return dict(self.data)
        # The labels are the user's to change, like the program.
        data = {name: own for name, own in self.data.items() if name != LABELS_FILE}
        hashes = dict(engines) | {name: hashlib.sha256(own).hexdigest() for name, own in data.items()}
        spare = {name: hashes.pop(name) for name in list(hashes) if name in graphs}
        return {
            **self.data,
            **self.program.files,
            CHECK: self.program.check(hashes, spare, self.why_unchecked),
        }


def gather(result: Result, engine_file: str) -> Contents:
    companions = result.engine.companions or {}
    kept = {name: content for name, sha256 in companions.items() if (content := kept_companion(sha256))}
    lost = companions.keys() - kept.keys() - {*_ONLY_READ, CHECK_INPUTS, CHECK_OUTPUTS}
    warnings: list[str] = [Warn.COMPANION_MISSING(name=name) for name in sorted(lost)]
    ports = json.loads(kept[PORTS_FILE]) if PORTS_FILE in kept else None
    program, warning = _program(result, engine_file, ports, kept, is_whole=not lost)
    warnings += filter(None, [warning])
    why_unchecked, left_out = "", set(_ONLY_READ)
    if not (program and {CHECK_INPUTS, CHECK_OUTPUTS} <= kept.keys()):
        left_out |= {CHECK_INPUTS, CHECK_OUTPUTS}
        # A result that lists its inputs but no outputs would give none the next time either.
        if PORTS_FILE in companions and CHECK_OUTPUTS not in companions:
            why_unchecked = Warn.NO_SEEDED_TEST()
        else:
            why_unchecked = Warn.TEST_NOT_KEPT(command=result.command)
        warnings += [why_unchecked] if program else []
    data = {name: own for name, own in kept.items() if name not in left_out} | _processor_files(result)
    return Contents(data, ports, program, str(why_unchecked), warnings)


def _program(
    result: Result,
    engine_file: str,
    ports: Mapping[str, Any] | None,
    kept: Mapping[str, bytes],
    is_whole: bool,
) -> tuple[Program | None, str | None]:
    """Returns the fullest program that can be written, and a warning that says what it lacks."""
    if not (runtime := runtime_of(result)):
        return None, Warn.NO_PROGRAM(why=f"only its plugin can load a .{result.engine.file_type} file.")
    config = json.loads(kept.get("config.json", "{}"))
    context = next((config[key] for key in _CONTEXT_KEYS if (config.get(key) or 0) > 0), None)
    plan = json.loads(kept[PLAN_FILE]) if is_whole and PLAN_FILE in kept else None
    program = Program(result, runtime, engine_file, ports or _timed_ports(result), context, plan)
    # Where nothing names the task, the plan's is only likely, and arrays are best answered with arrays.
    is_unnamed = not (result.accuracy.task or result.workload.task) or program.task == "agreement"
    if plan and program.takes == "array" and is_unnamed:
        return replace(program, plan=None), None
    if plan and program.fits_the_steps():
        return program, None
    companions = result.engine.companions or {}
    if PLAN_FILE in companions or not (PORTS_FILE in companions or CHECK_OUTPUTS in companions):
        why = f"this machine has not kept its steps. Run it again: {result.command}"
    else:
        why = (
            "no steps are known for it. A run with --data and --pipeline names them, or says why it cannot. "
            "Steps that need a file from --input are never kept."
        )
    return replace(program, plan=None), Warn.TAKES_ARRAYS(why=why)


def _timed_ports(result: Result) -> dict[str, Any]:
    """Returns what the result itself says of the inputs, which is not their types."""
    net = result.workload
    # A decoder's own prompt is no input if it follows an encoder.
    shapes = {ENCODER_INPUT: net.inputs[ENCODER_INPUT]} if result.engine.first_tokens else net.inputs
    return {
        name: {
            "dtype": None,
            "least": shape,
            "most": shape,
            "batch_axis": (net.batch_axes or {}).get(name, 0) if shape else None,
        }
        for name, shape in shapes.items()
    }


def _processor_files(result: Result) -> dict[str, bytes]:
    """Returns the file from which transformers loads the image processor, at the size that it was used."""
    match (result.workload.preprocessing or {}).get("processor"):
        case {"library": "transformers", "name": str(name), "settings": dict(settings)} if name:
            return {_PROCESSOR: as_json({"image_processor_type": name} | settings)}
    return {}
