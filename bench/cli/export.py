from pathlib import Path
from typing import Annotated

import typer

from bench.cli import options


def export(
    workload: options.WorkloadArgument,
    target: Annotated[Path, typer.Option("-o", "--out", metavar="FILE", help="The .onnx file to write.")],
    weights: options.Weights = None,
    batch: options.Batch = None,
    opset: Annotated[
        int, typer.Option("--opset", metavar="11|13", help="For a Caffe net. TensorRT 7.1 needs 11.")
    ] = 13,
    input_shapes: options.InputShapes = None,
    outputs: options.Outputs = None,
    stages: options.Stages = None,
    input_specs: options.InputSpecs = None,
    inputs_file: options.InputsFile = None,
) -> None:
    """Write a workload as an ONNX file, in fp32."""
    from bench.cli.terminal import say, warn
    from bench.workloads.loading import load_workload

    loaded = load_workload(
        workload,
        weights,
        input_shapes=input_shapes or (),
        outputs=outputs or (),
        stages=stages or (),
        inputs=options.inputs(input_specs, inputs_file),
    )
    for warning in loaded.summary(batch).warnings:
        warn(warning)
    loaded.export(target, batch, opset)
    say(
        f"Wrote {target}"
        + (" with seeded weights. --weights gives it trained ones." if loaded.is_seeded else "")
    )
