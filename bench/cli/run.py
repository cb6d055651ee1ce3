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
    int8: Annotated[bool, typer.Option("--int8", help="Only tells whether the device has INT8.")] = False,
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
) -> None:
    """Build, check and time workloads on devices."""
    from bench.cli.progress import RunDisplay, print_results
    from bench.cli.stopping import stopping_cleanly
    from bench.matrix import runner

    with stopping_cleanly(out), RunDisplay() as display:
        results = runner.run(
            workloads or (),
            devices=devices or (),
            precisions=options.precisions(fp32=fp32, fp16=fp16, int8=int8),
            batches=[size for text in batches or () for size in _batch_sizes(text)],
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


def _batch_sizes(text: str) -> list[int]:
    if not re.fullmatch(r"\s*\d{1,9}([\s,;]+\d{1,9})*[\s,]*", text):
        raise BenchError(f'--batch is "{text}". Give whole numbers, as in --batch 1,8.')
    return [int(size) for size in re.findall(r"\d+", text)]
