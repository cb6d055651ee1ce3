"""The commands that write what a user takes away: an engine, a graph or its scales."""

import json
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

import bench
from bench.cli import options
from bench.cli.terminal import console, say, stopping_cleanly, warn
from bench.core import formats
from bench.core.keywords import Option
from bench.core.options import MAX_DROP_HELP, QuantizationOptions
from bench.study.model import Study


@options.taking(
    Option("--device", "NAME", "The device that has the engine, if its name has changed."),
    Option("--max-drop", "PERCENT", MAX_DROP_HELP),
    options.FORCE,
    options.EVIDENCE,
)
def engine(
    result: Annotated[Path, typer.Argument(metavar="RESULT", help="The .json file of one result.")],
    out: Annotated[Path, typer.Option("-o", "--out", metavar="DIR", help="The folder to write into.")],
    as_json: options.Json = False,
    **keywords: Any,
) -> None:
    """Write out the engine that was timed, with a program that runs it."""
    keywords["max_drop"] = QuantizationOptions.of(keywords).max_drop
    with stopping_cleanly():
        shipped = bench.engine(result, out, **keywords)
    for warning in shipped.warnings:
        warn(warning)
    needs, others = shipped.manifest["needs"], ", ".join(file.name for file in shipped.files[1:])
    say(f"Wrote {shipped.path}, which has the result's hash. Beside it are {others}.", stderr=as_json)
    say(f"It was measured with {needs['runtime']} {needs['version']} on {needs['hardware']}.", stderr=as_json)
    if "run.py" in shipped.manifest["files"]:
        say(
            f"On the target, test it with `python {shlex.quote(str(out / 'run.py'))} --check`.",
            stderr=as_json,
        )
    if as_json:
        print(json.dumps(shipped.manifest))


@options.taking(
    Study.declared("precisions", "keep_fp32", "options", "rewrite", "in_engine", "data", "task", "limit"),
    QuantizationOptions.declared(),
    options.NET_FLAGS,
    Option(
        "--opset",
        "11|13",
        "The opset to write a Caffe net in, by default 13. TensorRT 7.1 needs 11.",
        kind=int,
    ),
    Option("--device", "NAME", "Write the graph that this device would be sent."),
    Option(
        "--target",
        "cpu|tensorrt|tensorrt-11",
        "Quantise for this runtime. The default is the local device's.",
    ),
    options.FORCE,
    options.EVIDENCE,
)
def export(
    workload: options.WorkloadArgument,
    path: Annotated[Path, typer.Option("-o", "--out", metavar="FILE", help="The .onnx file to write.")],
    batch: options.BatchOrRange = None,
    **keywords: Any,
) -> None:
    """Write a workload as an ONNX file, in fp32 or in another precision."""
    precision = options.one_precision(keywords, "A file has one precision")
    found = bench.export(workload, path, precision=precision, batch=batch, **keywords)
    for warning in found.warnings:
        warn(warning)
    say(f"Wrote {path}" + (", with seeded weights." if found.is_seeded else ""))
    if scales := found.quantization:
        kept = f" Left out: {', '.join(scales.kept_layers)}." if scales.kept_layers else ""
        say(f"{scales.quantized_layers} layers are in {precision}, as for --target {found.target}.{kept}")
    if found.scores and found.scores.by_name:
        name, metric = found.scores.main
        ours, theirs = (formats.score(value, metric.unit) for value in (metric.value, metric.reference))
        say(f"Simulated here, its {formats.metric_title(name)} is {ours}, against {theirs} in fp32.")


@options.taking(QuantizationOptions.declared("calibration", "calibrator"), options.NET_FLAGS)
def calibrate(
    workload: options.WorkloadArgument,
    path: Annotated[
        Path, typer.Option("-o", "--out", metavar="FILE.scales", help="The .scales file to write.")
    ],
    **keywords: Any,
) -> None:
    """Save a net's 8-bit calibration, so that it can be used without the data."""
    from bench.check.validity import with_valid_inputs
    from bench.inputs.generating import described

    given = {keyword: keywords.pop(keyword, None) for keyword in ("calibration", "calibrator")}
    loaded = bench.load_workload(workload, **keywords)
    loaded = with_valid_inputs(loaded, must_run_here=True)
    with console(stderr=True).status("calibrating") as status:
        scales, warning = bench.calibrate(
            loaded,
            path,
            progress=lambda done, total: status.update(f"calibrating: {done}/{total}"),
            **given,
        )
    for text in filter(None, (*loaded.warnings(), warning)):
        warn(text)
    for name, words in described(loaded.summary().inputs).items():
        say(f'The input "{name}" is {words}.')
    say(f"Wrote {path}: {len(scales.ranges)} ranges, by {scales.method} on {scales.items} items.")
