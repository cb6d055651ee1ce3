from pathlib import Path
from typing import Annotated, Any

import typer

from bench.cli import options
from bench.cli.groups import flags_of, taking
from bench.core.options import QuantizationOptions


@taking(
    flags_of(QuantizationOptions, "calibration", "calibrator"), options.net_flags, options.preprocessing_flags
)
def calibrate(
    workload: options.WorkloadArgument,
    path: Annotated[
        Path, typer.Option("-o", "--out", metavar="FILE.scales", help="The .scales file to write.")
    ],
    **keywords: Any,
) -> None:
    """Save a net's 8-bit calibration, so that it can be used without the data."""
    from bench.calibration import runner
    from bench.check.validity import with_valid_inputs
    from bench.cli.terminal import console, say, warn
    from bench.core.drawing import described
    from bench.workloads.loading import load_workload

    loaded = load_workload(workload, **options.for_loading(keywords))
    loaded = with_valid_inputs(loaded, must_run_here=True)
    with console(stderr=True).status("calibrating") as status:
        scales, warning = runner.calibrate(
            loaded,
            path,
            progress=lambda done, total: status.update(f"calibrating: {done}/{total}"),
            **keywords,
        )
    for text in filter(None, (*loaded.warnings(), warning)):
        warn(text)
    for name, words in described(loaded.summary().inputs).items():
        say(f'The input "{name}" is {words}.')
    say(f"Wrote {path}: {len(scales.ranges)} ranges, by {scales.method} on {scales.items} items.")
