import json
import re
from pathlib import Path
from typing import Annotated

import typer

from bench.cli import options
from bench.errors import BenchError


def run(
    workloads: Annotated[
        list[str] | None,
        typer.Argument(metavar="[WORKLOAD]...", help=f"{options.WORKLOAD_HELP} None means the default set."),
    ] = None,
    devices: options.Devices = None,
    fp32: options.Fp32 = False,
    fp16: options.Fp16 = False,
    batches: Annotated[
        list[str] | None, typer.Option("--batch", metavar="1,8", help="Batch sizes. Default: 1.")
    ] = None,
    weights: options.Weights = None,
    effort: options.Effort = "default",
    out: options.Out = Path("results"),
    input_shapes: options.InputShapes = None,
    outputs: options.Outputs = None,
    stages: options.Stages = None,
    as_json: options.Json = False,
    int8: Annotated[bool, typer.Option("--int8", help="8-bit integers, with fp16 for the rest.")] = False,
    resume: Annotated[
        bool, typer.Option("--resume", help="Run only the cells that --out has no figure for.")
    ] = False,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="Stop a build, or any other step, after this. Default: 3600."),
    ] = None,
    dla: Annotated[
        int | None, typer.Option(metavar="CORE", help="Run on this DLA core of a Xavier or an Orin.")
    ] = None,
    keep_fp32: options.KeepFp32 = None,
    data: options.Data = None,
    mean: options.Mean = None,
    std: options.Std = None,
    scale: options.Scale = None,
    channels: options.Channels = None,
    resize: options.Resize = None,
    size: options.Size = None,
    interpolation: options.Interpolation = None,
    tf32: options.Tf32 = False,
    bf16: options.Bf16 = False,
    fp8: Annotated[bool, typer.Option("--fp8", help="8-bit floats, from TensorRT 10 and Ada on.")] = False,
    calibration: options.Calibration = None,
    calibrator: options.Calibrator = None,
    keep_fp16: Annotated[
        list[str] | None,
        typer.Option(
            "--keep-fp16", metavar="LAYER", help="Keep this layer out of 8 bits. May be repeated, and hold *."
        ),
    ] = None,
    max_drop: Annotated[
        str | None,
        typer.Option(
            metavar="PERCENT",
            help="Keep the fewest layers out of 8 bits that lose at most this share of top-1.",
        ),
    ] = None,
    max_error: Annotated[
        float | None,
        typer.Option(metavar="X", help="The same, for a relative error of the outputs, such as 0.03."),
    ] = None,
    profile: Annotated[
        bool, typer.Option("--profile", help="Time each layer too, in a pass of its own.")
    ] = False,
    builds: Annotated[
        int, typer.Option(metavar="N", help="Build this many engines, and record their spread.")
    ] = 1,
    streams: Annotated[
        list[str] | None, typer.Option(metavar="2,4", help="Also measure this many streams at once.")
    ] = None,
    max_latency: Annotated[
        str | None,
        typer.Option(metavar="MS", help="Find the batch size with the best throughput under this latency."),
    ] = None,
    tags: options.Tags = None,
    name: options.Name = None,
    input_specs: options.InputSpecs = None,
    inputs_file: options.InputsFile = None,
) -> None:
    """Build, check and time workloads on devices."""
    from bench.cli.progress import RunDisplay, print_results
    from bench.cli.stopping import stopping_cleanly
    from bench.matrix import runner

    with stopping_cleanly(out), RunDisplay() as display:
        results = runner.run(
            workloads or (),
            devices=devices or (),
            precisions=options.precisions(fp32=fp32, tf32=tf32, fp16=fp16, bf16=bf16, int8=int8, fp8=fp8),
            batches=_whole_numbers("--batch", batches, "1,8"),
            weights=weights,
            effort=effort.lower(),
            out=out,
            input_shapes=input_shapes or (),
            outputs=outputs or (),
            stages=stages or (),
            observer=display,
            resume=resume,
            timeout=timeout,
            dla=dla,
            keep_fp32=keep_fp32 or (),
            data=data,
            calibration=calibration,
            calibrator=calibrator and calibrator.lower(),
            keep_fp16=keep_fp16 or (),
            max_error=max_error,
            max_drop=options.quantity("--max-drop", max_drop, "%"),
            builds=builds,
            streams=_whole_numbers("--streams", streams, "2,4"),
            profile=profile,
            tags=tags or (),
            name=name,
            inputs=options.inputs(input_specs, inputs_file),
            max_latency=options.quantity("--max-latency", max_latency, "ms"),
            preprocessing=options.given(
                mean=mean,
                std=std,
                scale=scale,
                channels=channels,
                resize=resize,
                size=size,
                interpolation=interpolation,
            ),
        )
    print_results(results, out, stderr=as_json)
    if as_json:
        print(json.dumps([result.to_dict() for result in results]))
    if any(result.status == "failed" for result in results):
        raise typer.Exit(1)


def _whole_numbers(flag: str, texts: list[str] | None, example: str) -> list[int]:
    for text in texts or ():
        if not re.fullmatch(r"\s*\d{1,9}([\s,;]+\d{1,9})*[\s,]*", text):
            raise BenchError(f'{flag} is "{text}". Give whole numbers, as in {flag} {example}.')
    return [int(number) for text in texts or () for number in re.findall(r"\d+", text)]
