"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

WORKLOAD_HELP = "A name from `bench list`, a package folder, a .prototxt or an .onnx file."

WorkloadArgument = Annotated[str, typer.Argument(metavar="WORKLOAD", help=WORKLOAD_HELP)]
Weights = Annotated[
    Path | None, typer.Option("--weights", metavar="FILE", help="A .caffemodel, in place of seeded weights.")
]
InputShapes = Annotated[
    list[str] | None,
    typer.Option("--input-shape", metavar="[NAME=]NxCxHxW", help="The size of an input. May be repeated."),
]
Outputs = Annotated[
    list[str] | None,
    typer.Option("--output", metavar="BLOB", help="Stop the net at this blob. May be repeated."),
]
Stages = Annotated[
    list[str] | None,
    typer.Option("--stage", metavar="NAME", help="A Caffe stage to include. May be repeated."),
]
Batch = Annotated[
    int | None, typer.Option("--batch", metavar="N", help="In place of the size that the file declares.")
]
Devices = Annotated[
    list[str] | None,
    typer.Option("--device", metavar="NAME", help="From `bench devices`. May be repeated. Default: local."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON alone on stdout.")]
