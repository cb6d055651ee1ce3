from pathlib import Path
from typing import Annotated, Any

import typer

from bench.cli import options
from bench.cli.groups import flags_of, taking
from bench.core.errors import BenchError
from bench.core.options import BuildOptions, QuantizationOptions
from bench.results import figures
from bench.running.request import Request


@taking(
    options.float_flags,
    options.eight_bit_flags,
    flags_of(BuildOptions, "keep_fp32", "options"),
    flags_of(QuantizationOptions),
    flags_of(Request, "data", "task", "limit"),
    options.net_flags,
    options.preprocessing_flags,
)
def export(
    workload: options.WorkloadArgument,
    target: Annotated[Path, typer.Option("-o", "--out", metavar="FILE", help="The .onnx file to write.")],
    batch: options.Batch = None,
    opset: Annotated[
        int,
        typer.Option(
            "--opset", metavar="11|13", help="The opset to write a Caffe net in. TensorRT 7.1 needs 11."
        ),
    ] = 13,
    device: Annotated[
        str | None, options.flag("--device", "NAME", "Write the graph that this device would be sent.")
    ] = None,
    runtime: Annotated[
        str | None,
        options.flag(
            "--target",
            "cpu|tensorrt|tensorrt-11",
            "Quantise for this runtime. The default is the local device's.",
        ),
    ] = None,
    force: options.Force = False,
    results: options.Evidence = None,
    **keywords: Any,
) -> None:
    """Write a workload as an ONNX file, in fp32 or in another precision."""
    from bench.cli.terminal import say, warn
    from bench.shipping import graphs
    from bench.workloads.loading import load_workload

    precision, *others = [*keywords.pop("floats"), *keywords.pop("eight_bits")] or ["fp32"]
    if others:
        raise BenchError(f"A file has one precision. Give --{precision} or --{others[0]}.")
    loaded = load_workload(workload, task=keywords.get("task"), **options.for_loading(keywords))
    found = graphs.export(
        loaded,
        target,
        precision=precision,
        batch=batch,
        opset=opset,
        device=device,
        target=runtime,
        force=force,
        results=results or None,
        **keywords,
    )
    for warning in found.warnings:
        warn(warning)
    say(f"Wrote {target}" + (", with seeded weights." if loaded.is_seeded else ""))
    if scales := found.quantization:
        kept = f" Left out: {', '.join(scales.kept_layers)}." if scales.kept_layers else ""
        say(f"{scales.quantized_layers} layers are in {precision}, as for --target {found.target}.{kept}")
    for name, metric in list(found.scores.by_name.items() if found.scores else ())[:1]:
        ours, theirs = (figures.score(value, metric.unit) for value in (metric.value, metric.reference))
        say(f"Simulated here, its {figures.metric_title(name)} is {ours}, against {theirs} in fp32.")
