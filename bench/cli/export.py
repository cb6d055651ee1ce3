from pathlib import Path
from typing import Annotated, Any

import typer

from bench.cli import options
from bench.cli.groups import taking


@taking(options.net_flags)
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
    **keywords: Any,
) -> None:
    """Write a workload as an ONNX file, in fp32."""
    from bench.cli.terminal import say, warn
    from bench.workloads.loading import load_workload

    loaded = load_workload(workload, **options.for_loading(keywords))
    for warning in loaded.summary(batch).warnings:
        warn(warning)
    loaded.export(target, batch, opset)
    say(
        f"Wrote {target}"
        + (" with seeded weights. --weights gives it trained ones." if loaded.is_seeded else "")
    )
