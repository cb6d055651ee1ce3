import json
from typing import TYPE_CHECKING, Any

import typer
from rich.text import Text

import bench
from bench.cli import options
from bench.cli.terminal import console, plain, print_table, say, warn
from bench.core import formats
from bench.core.errors import BenchError
from bench.core.keywords import Option
from bench.core.options import BuildOptions, LoadOptions, QuantizationOptions
from bench.study.model import Study

if TYPE_CHECKING:
    from bench.results.diagnosis import Blob, Diagnosis, Loss, Range

_MOST_LOSSES = 10
_STYLES = {"ok": "green", "inherited": "yellow", "unmatched": "dim"}


@options.taking(
    Study.declared("precisions", "data"),
    BuildOptions.declared(),
    QuantizationOptions.declared(),
    LoadOptions.declared(),
    Option("--device", "NAME", "The device to examine. The default is local, or cpu with --against."),
    Option(
        "--against",
        "OTHER.prototxt",
        "A second Caffe definition, to compare with WORKLOAD on the same weights.",
    ),
    Option(
        "--dump",
        "DIR",
        "Save every tensor from the device and the reference, and the smallest net that fails.",
    ),
    Option("--item", "N", "Which item of --data to run on, counting from 0.", kind=int),
    Option("--out", "DIR", "Save each layer's error in this folder, for `bench report`."),
)
def diagnose(
    workload: options.WorkloadArgument,
    batch: options.Batch = None,
    as_json: options.Json = False,
    **keywords: Any,
) -> None:
    """Compare each layer's output with the reference, and name the first that is wrong."""
    precision = options.one_precision(keywords, "One precision is diagnosed at a time")
    if precision == "int4":
        raise BenchError(
            "--int4 is for generating, and `bench diagnose` examines one pass. `bench run --int4` gives the "
            "KL that 4 bits cost, and `bench tune` searches the schemes."
        )
    with console(stderr=True).status("") as status:
        found = bench.diagnose(
            workload,
            precision=precision,
            batch=batch,
            announce=lambda stage: status.update(plain(stage)),
            **keywords,
        )
    if as_json:
        print(json.dumps(found.to_dict()))
    _show(found, keywords.get("dump"), as_json)
    if found.verdict == "fail":
        raise typer.Exit(1)


def _show(found: "Diagnosis", dump: str | None, as_json: bool) -> None:

    if not as_json:
        subject = (
            f"{found.against or found.workload} in {found.precision} on {found.device} ({found.hardware})"
        )
        say(f"{subject}, against {f'{found.workload} on ' if found.against else ''}{found.reference}", "bold")
        headers = ("Layer", "Blob?", ">Reference range", ">Device range?", ">Error", ">Alone", "State")
        print_table(headers, map(_blob_row, found.blobs))
        if found.losses:
            say("\nThe layers that lose most, when each is quantised alone:", "bold")
            shares = (">Share of the error %", ">Share of the time saved %")
            print_table(
                ("Layer", ">Error of the outputs", *shares), map(_loss_row, found.losses[:_MOST_LOSSES])
            )
    for warning in found.warnings:
        warn(warning)
    say(f"\n{found.conclusion}", "bold", as_json)
    if dump:
        say(f"The tensors are in {dump}.", stderr=as_json)


def _blob_row(blob: "Blob") -> list[str | Text]:
    return [
        blob.layer,
        blob.blob,
        _span(blob.reference_range),
        _span(blob.device_range),
        formats.error(blob.error),
        formats.error(blob.local_error),
        plain(_state(blob), _STYLES.get(blob.state, "bold red")),
    ]


def _loss_row(loss: "Loss") -> list[str]:
    shares = (formats.percent(100 * share) for share in (loss.error_share, loss.saving_share))
    return [loss.layer, formats.error(loss.error), *shares]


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
