from pathlib import Path
from typing import Annotated

import typer

from bench.cli import options


def calibrate(
    workload: options.WorkloadArgument,
    path: Annotated[Path, typer.Option("-o", "--out", metavar="FILE.scales", help="Where the scales go.")],
    calibration: options.Calibration = None,
    calibrator: options.Calibrator = None,
    weights: options.Weights = None,
    input_shapes: options.InputShapes = None,
    outputs: options.Outputs = None,
    stages: options.Stages = None,
    mean: options.Mean = None,
    std: options.Std = None,
    scale: options.Scale = None,
    channels: options.Channels = None,
    resize: options.Resize = None,
    size: options.Size = None,
    interpolation: options.Interpolation = None,
    input_specs: options.InputSpecs = None,
    inputs_file: options.InputsFile = None,
) -> None:
    """Save a net's 8-bit scales, so that others need not have the data."""
    from bench.calibration import request
    from bench.cli.terminal import console, say, warn
    from bench.inputs.drawing import described
    from bench.workloads.loading import load_workload
    from bench.workloads.validity import with_valid_inputs

    recipe = options.given(
        mean=mean,
        std=std,
        scale=scale,
        channels=channels,
        resize=resize,
        size=size,
        interpolation=interpolation,
    )
    loaded = load_workload(
        workload,
        weights,
        input_shapes=input_shapes or (),
        outputs=outputs or (),
        stages=stages or (),
        preprocessing=recipe,
        inputs=options.inputs(input_specs, inputs_file),
    )
    loaded = with_valid_inputs(loaded, must_run_here=True)
    with console(stderr=True).status("calibrating") as status:
        scales, warning = request.calibrate(
            loaded,
            path,
            calibration=calibration,
            calibrator=calibrator and calibrator.lower(),
            progress=lambda done, total: status.update(f"calibrating: {done}/{total}"),
        )
    for text in filter(None, (*loaded.warnings(), warning)):
        warn(text)
    for name, words in described(loaded.summary().inputs).items():
        say(f'The input "{name}" is {words}.')
    say(f"Wrote {path}: {len(scales.ranges)} ranges, by {scales.method} on {scales.items} items.")
