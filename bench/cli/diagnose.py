import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bench.cli import options
from bench.cli.groups import flags_of, taking
from bench.core.errors import BenchError
from bench.core.options import BuildOptions, QuantizationOptions
from bench.results import figures
from bench.running.request import Request

if TYPE_CHECKING:
    from bench.results.diagnosis import Blob, Diagnosis, Loss, Range

_MOST_LOSSES = 10
_STYLES = {"ok": "green", "inherited": "yellow", "unmatched": "dim"}


@taking(
    options.float_flags,
    options.eight_bit_flags,
    flags_of(BuildOptions),
    flags_of(QuantizationOptions),
    flags_of(Request, "data", "task"),
    options.net_flags,
    options.preprocessing_flags,
    options.reference_flag,
)
def diagnose(
    workload: options.WorkloadArgument,
    device: Annotated[
        str | None,
        typer.Option(
            "--device",
            metavar="NAME",
            help="The device to examine. The default is local, or cpu with --against.",
        ),
    ] = None,
    against: Annotated[
        Path | None,
        typer.Option(
            metavar="OTHER.prototxt",
            help="A second Caffe definition, to compare with WORKLOAD on the same weights.",
        ),
    ] = None,
    dump: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Save every tensor from the device and the reference, and the smallest net that fails.",
        ),
    ] = None,
    item: Annotated[
        int, typer.Option(metavar="N", help="Which item of --data to run on, counting from 0.")
    ] = 0,
    batch: options.Batch = None,
    as_json: options.Json = False,
    out: Annotated[
        Path | None,
        typer.Option(
            "--out", metavar="DIR", help="Save each layer's error in this folder, for `bench report`."
        ),
    ] = None,
    name: options.Name = None,
    **keywords: Any,
) -> None:
    """Compare each layer's output with the reference, and name the first that is wrong."""
    from bench.cli.terminal import console, plain
    from bench.diagnosis import runner
    from bench.workloads.loading import load_workload

    precision, *others = [*keywords.pop("floats"), *keywords.pop("eight_bits")] or ["fp32"]
    if others:
        raise BenchError(f"One precision is diagnosed at a time. Give --{precision} or --{others[0]}.")
    loaded = load_workload(workload, name=name, task=keywords.get("task"), **options.for_loading(keywords))
    with console(stderr=True).status("") as status:
        found = runner.diagnose(
            loaded,
            device=device,
            precision=precision,
            batch=batch,
            against=against,
            item=item,
            dump=dump,
            out=out,
            announce=lambda stage: status.update(plain(stage)),
            **keywords,
        )
    if as_json:
        print(json.dumps(found.to_dict()))
    _show(found, dump, as_json)
    if found.verdict == "fail":
        raise typer.Exit(1)


def _show(found: "Diagnosis", dump: Path | None, as_json: bool) -> None:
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
        if found.losses:
            say("\nThe layers that lose most, when each is quantised alone:", "bold")
            headers = (
                "Layer",
                ">Error of the outputs",
                ">Share of the error %",
                ">Share of the time saved %",
            )
            print_table(headers, map(_loss_row, found.losses[:_MOST_LOSSES]))
    for warning in found.warnings:
        warn(warning)
    say(f"\n{found.conclusion}", "bold", as_json)
    if dump:
        say(f"The tensors are in {dump}.", stderr=as_json)


def _loss_row(loss: "Loss") -> list[str]:
    shares = (figures.percent(100 * share) for share in (loss.error_share, loss.saving_share))
    return [loss.layer, figures.error(loss.error), *shares]


def _span(span: "Range | None") -> str:
    return f"{span[0]:.3g} to {span[1]:.3g}" if span else "–"


def _state(blob: "Blob") -> str:
    notes = {
        "folded": blob.is_folded,
        "all zeros": blob.device_range == (0, 0),
        "NaN or infinity": blob.cause in ("not finite", "reference"),
        "other shape": blob.cause == "shape",
    }
    return ", ".join([blob.state, *(note for note, applies in notes.items() if applies)])
