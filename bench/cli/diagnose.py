import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bench.cli import options
from bench.errors import BenchError

if TYPE_CHECKING:
    from bench.diagnosis.findings import Blob, Diagnosis, Range

_STYLES = {"ok": "green", "inherited": "yellow", "unmatched": "dim"}


def diagnose(
    workload: options.WorkloadArgument,
    device: Annotated[
        str | None, typer.Option("--device", metavar="NAME", help="Default: local; cpu with --against.")
    ] = None,
    fp32: options.Fp32 = False,
    fp16: options.Fp16 = False,
    against: Annotated[
        Path | None, typer.Option(metavar="OTHER.prototxt", help="Compare this, on the same weights.")
    ] = None,
    dump: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Save both sides' tensors, and a minimal failing net.")
    ] = None,
    item: Annotated[int, typer.Option(metavar="N", help="The item of --data to feed, from 0.")] = 0,
    weights: options.Weights = None,
    batch: options.Batch = None,
    effort: options.Effort = "default",
    input_shapes: options.InputShapes = None,
    outputs: options.Outputs = None,
    stages: options.Stages = None,
    keep_fp32: options.KeepFp32 = None,
    data: options.Data = None,
    mean: options.Mean = None,
    std: options.Std = None,
    scale: options.Scale = None,
    channels: options.Channels = None,
    resize: options.Resize = None,
    size: options.Size = None,
    interpolation: options.Interpolation = None,
    as_json: options.Json = False,
    tf32: options.Tf32 = False,
    bf16: options.Bf16 = False,
    out: Annotated[
        Path | None,
        typer.Option("--out", metavar="DIR", help="Save each layer's error there, for the report."),
    ] = None,
    name: options.Name = None,
    input_specs: options.InputSpecs = None,
    inputs_file: options.InputsFile = None,
) -> None:
    """Compare every blob with the reference, and name the first layer that goes wrong."""
    from bench.cli.terminal import console, plain
    from bench.diagnosis import runner
    from bench.workloads.loading import load_workload

    precision, *others = options.precisions(fp32=fp32, tf32=tf32, fp16=fp16, bf16=bf16) or ["fp32"]
    if others:
        raise BenchError(f"One precision is diagnosed at a time. Give --{precision} or --{others[0]}.")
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
        name=name,
        inputs=options.inputs(input_specs, inputs_file),
    )
    with console(stderr=True).status("") as status:
        found = runner.diagnose(
            loaded,
            device=device,
            precision=precision,
            batch=batch,
            effort=effort.lower(),
            keep_fp32=keep_fp32 or (),
            against=against,
            data=data,
            item=item,
            dump=dump,
            out=out,
            announce=lambda stage: status.update(plain(stage)),
        )
    if as_json:
        print(json.dumps(found.to_dict()))
    _show(found, dump, as_json)
    if found.verdict == "fail":
        raise typer.Exit(1)


def _show(found: "Diagnosis", dump: Path | None, as_json: bool) -> None:
    from bench import figures
    from bench.cli.terminal import plain, print_table, say, warn

    if not as_json:
        subject = (
            f"{found.against or found.workload} in {found.precision} on {found.device} ({found.hardware})"
        )
        say(f"{subject}, against {f'{found.workload} on ' if found.against else ''}{found.reference}", "bold")
        rows = (
            (
                *(blob.layer, blob.blob, _span(blob.reference_range), _span(blob.device_range)),
                *(figures.error(blob.error), figures.error(blob.local_error)),
                plain(_state(blob), _STYLES.get(blob.state, "bold red")),
            )
            for blob in found.blobs
        )
        print_table(
            ("Layer", "Blob?", ">Reference range", ">Device range?", ">Error", ">Alone", "State"), rows
        )
    for warning in found.warnings:
        warn(warning)
    say(f"\n{found.conclusion}", "bold", as_json)
    if dump:
        say(f"The tensors are in {dump}.", stderr=as_json)


def _span(span: "Range | None") -> str:
    return f"{span[0]:.3g} to {span[1]:.3g}" if span else "–"


def _state(blob: "Blob") -> str:
    notes = {
        "folded": blob.is_folded,
        "all zeros": blob.device_range == (0, 0),
        "NaN or infinity": "has NaN" in (blob.problem or ""),
        "other shape": "but the reference is" in (blob.problem or ""),
    }
    return ", ".join([blob.state, *(note for note, applies in notes.items() if applies)])
