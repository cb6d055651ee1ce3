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
    devices: Annotated[
        list[str] | None,
        typer.Option(
            "--device", metavar="NAME", help="From `bench devices`. May be repeated. Default: local."
        ),
    ] = None,
    fp32: Annotated[bool, typer.Option("--fp32", help="True fp32, with TF32 off. The default.")] = False,
    fp16: Annotated[bool, typer.Option("--fp16", help="Half precision.")] = False,
    batches: Annotated[
        list[str] | None, typer.Option("--batch", metavar="1,8", help="Batch sizes. Default: 1.")
    ] = None,
    weights: options.Weights = None,
    effort: Annotated[
        str,
        typer.Option("--effort", metavar="quick|default|max", help="How long TensorRT searches for kernels."),
    ] = "default",
    out: Annotated[Path, typer.Option("--out", metavar="DIR", help="Where result files go.")] = Path(
        "results"
    ),
    input_shapes: options.InputShapes = None,
    outputs: options.Outputs = None,
    stages: options.Stages = None,
    as_json: options.Json = False,
) -> None:
    """Build, check and time workloads on devices."""
    from bench.cli.progress import RunDisplay, print_results
    from bench.matrix import runner

    with RunDisplay() as display:
        results = runner.run(
            workloads or (),
            devices=devices or (),
            precisions=[name for name, chosen in (("fp32", fp32), ("fp16", fp16)) if chosen],
            batches=[size for text in batches or () for size in _batch_sizes(text)],
            weights=weights,
            effort=effort.lower(),
            out=out,
            input_shapes=input_shapes or (),
            outputs=outputs or (),
            stages=stages or (),
            observer=display,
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
