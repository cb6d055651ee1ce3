from typing import Annotated

import typer


def record(
    workloads: Annotated[
        list[str], typer.Argument(metavar="WORKLOAD...", help="Package folders, or built-in names.")
    ],
) -> None:
    """Record packages' reference outputs from real Caffe."""
    from bench.check import recorded
    from bench.check.reference import open_caffe
    from bench.cli.terminal import say
    from bench.workloads.loading import load_workload

    with open_caffe() as caffe:
        for workload in workloads:
            say(f"Wrote {recorded.record(caffe, load_workload(workload))}")
