"""The commands that make, record, pack, add and remove packages."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

import bench
from bench.cli import options
from bench.cli.terminal import say, warn
from bench.core.keywords import Option
from bench.core.options import LoadOptions


@options.taking(options.NET_FLAGS)
def new(
    workload: options.WorkloadArgument,
    output: Annotated[
        Path | None,
        typer.Option("-o", "--out", metavar="DIR", help="The folder to create. The package takes its name."),
    ] = None,
    tags: Annotated[list[str] | None, options.flag("--tags", "A,B", "The package's tags.")] = None,
    **keywords: Any,
) -> None:
    """Make a package from any network that `bench run` takes, or extend an existing package."""
    loaded = bench.load_workload(workload, **keywords)
    folder = bench.new(loaded, output, tags=tags or ())
    for warning in loaded.warnings():
        warn(warning)
    word = shlex.quote(str(folder))
    say(f"Wrote {folder}. Edit its workload.toml, then: bench run {word}, or bench pack {word}")


@options.taking(LoadOptions.declared("weights"))
def pack(
    workload: options.WorkloadArgument,
    output: Annotated[
        Path | None,
        typer.Option(
            "-o", "--out", metavar="FILE", help="The archive to write. The default is NAME-VERSION.bench.zip."
        ),
    ] = None,
    **keywords: Any,
) -> None:
    """Write a package as one archive, with checksums and reference outputs."""
    say(f"Wrote {bench.pack(bench.load_workload(workload, **keywords), output, on_warning=warn)}")


@options.taking(
    Option("--name", "NAME", "Install the package under this name."),
    Option("--ref", "REF", "A git branch, tag or commit."),
    Option("--checksum", "sha256:HEX", "The checksum that the downloaded archive must have."),
    Option("--replace", None, "Replace an added package that has the same name.", kind=bool),
    Option("--trust-code", None, "Accept a package whose network is a Python file.", kind=bool),
)
def add(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="An archive or its URL, a folder, or a git repository. CK packages work too.",
        ),
    ],
    tags: options.Tags = None,
    **keywords: Any,
) -> None:
    """Install packages, so that they run by name."""
    for added in bench.add(source, tags=tags or (), on_warning=warn, **keywords):
        state = "is already here" if added.was_there else "is added"
        say(
            f"{added.name} {added.version} ({added.sha256[:12]}) {state}: bench run {shlex.quote(added.name)}"
        )


def remove(name: Annotated[str, typer.Argument(metavar="NAME", help="A package that was added.")]) -> None:
    """Delete a package that was added."""
    bench.remove(name)
    say(f"Removed {name}")


def record(
    workloads: Annotated[
        list[str], typer.Argument(metavar="WORKLOAD...", help="Package folders, or built-in names.")
    ],
) -> None:
    """Record packages' reference outputs from real Caffe."""
    from bench.check import recorded
    from bench.check.reference import open_caffe

    with open_caffe() as caffe:
        for workload in workloads:
            say(f"Wrote {recorded.record(caffe, bench.load_workload(workload))}")
