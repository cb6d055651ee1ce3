"""The commands that list, show and fetch workloads."""

import json
import shlex
from dataclasses import asdict
from typing import Annotated, Any

import typer

from bench.cli import options
from bench.cli.terminal import console, plain, print_table, say, warn
from bench.core.errors import spell_shape
from bench.core.notices import Warn


def list_workloads(as_json: options.Json = False, tags: options.Tags = None) -> None:
    """List the workloads that are built in or added."""
    from bench.workloads.catalog import DEFAULT_SET, packages
    from bench.workloads.package import read_package, with_tags

    every = {name: read_package(folder).manifest for name, folder in packages().items()}
    manifests = {name: every[name] for name in with_tags({n: m.tags for n, m in every.items()}, tags or ())}
    if as_json:
        tables = [asdict(manifest) | {"default": name in DEFAULT_SET} for name, manifest in manifests.items()]
        print(json.dumps(tables))
        return
    rows = []
    for name, manifest in manifests.items():
        title = f"{name} *" if name in DEFAULT_SET else name
        published = f"{manifest.published.top1:g}%" if manifest.published else ""
        rows.append((title, manifest.version, manifest.description, published, ", ".join(manifest.tags)))
    print_table(("Workload", "Version", "Description", ">Published top-1", "Tags"), rows)
    say("\n* in the default set, which `bench run` takes when given no workload")


@options.taking(options.GRAPH_FLAGS)
def show(
    workload: options.WorkloadArgument,
    batch: options.Batch = None,
    as_json: options.Json = False,
    **keywords: Any,
) -> None:
    """Show a net's layers, shapes, parameters and MACs."""
    from bench.inputs.generating import described
    from bench.workloads.loading import load_shown

    loaded = load_shown(workload, keywords)
    summary = loaded.summary(batch)
    inputs = {name: spec.shape for name, spec in summary.inputs.items()}
    values = described(summary.inputs)
    if as_json:
        facts = {"name": loaded.name, "inputs": inputs, "macs": summary.macs, "input_values": values}
        print(json.dumps(asdict(summary) | facts))
    else:
        say(loaded.name, "bold")
        say("".join(f"{line}\n" for line in (loaded.manifest.description, loaded.manifest.citation) if line))
        rows = [
            (
                layer.name,
                layer.type,
                ", ".join(map(spell_shape, layer.outputs.values())),
                *(f"{count:,}" if count else "" for count in (layer.parameters, layer.macs)),
            )
            for layer in summary.layers
        ]
        first = "Stage" if loaded.is_application else "Layer"
        print_table((first, "Type", "Output", ">Parameters", ">MACs"), rows)
        say("")
        for title, shapes in (("Inputs", inputs), ("Outputs", summary.outputs)):
            listed = ", ".join(f"{name} {spell_shape(shape)}" for name, shape in shapes.items())
            say(f"{title}: {listed or 'what its last function returns'}")
        if loaded.frontend.generator:
            say("These are the shapes of one pass. `bench run` generates with it, unless it is given --dim.")
        for name, words in values.items():
            say(f"Values of {name}: {words}")
        say(f"Parameters: {summary.parameters:,}\nMACs for one item: {summary.macs:,}")
    for warning in summary.warnings:
        warn(warning)


def fetch(
    workloads: Annotated[
        list[str],
        typer.Argument(metavar="WORKLOAD...", help="Built-in names, package folders, timm:NAME or hf:REPO."),
    ],
) -> None:
    """Download trained weights, for --weights trained."""
    for workload in workloads:
        _fetch_one(workload)


def _fetch_one(workload: str) -> None:
    from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TransferSpeedColumn

    from bench.workloads import locating

    screen = console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        DownloadColumn(),
        TransferSpeedColumn(),
    )
    with Progress(*columns, console=screen, disable=not screen.is_terminal) as bar:
        task = bar.add_task(plain(workload).plain, total=None)
        path = locating.fetch(workload, lambda done, total: bar.update(task, completed=done, total=total))
    weights = locating.manifest_of(workload).weights
    if not weights.checksum and not weights.file and (weights.url or "").lower().startswith("http"):
        warn(Warn.DOWNLOAD_UNVERIFIED(workload=workload))
    say(f"{workload}: {path}" + (f"\nLicence: {weights.licence}" if weights.licence else ""))
    say(f"Use them with: bench run {shlex.quote(workload)} --weights trained")
