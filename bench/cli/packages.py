"""The commands that make, pack, add and remove packages."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from bench.cli import options
from bench.cli.groups import taking


@taking(options.net_flags, options.preprocessing_flags)
def new(
    workload: options.WorkloadArgument,
    output: Annotated[
        Path | None,
        typer.Option("-o", "--out", metavar="DIR", help="The folder to create. The package takes its name."),
    ] = None,
    tags: Annotated[
        list[str] | None, typer.Option("--tags", metavar="A,B", help="The package's tags.")
    ] = None,
    **keywords: Any,
) -> None:
    """Make a package from any network that `bench run` takes, or extend an existing package."""
    from bench.cli.terminal import say, warn
    from bench.packages import authoring
    from bench.workloads.loading import load_workload

    loaded = load_workload(workload, **options.for_loading(keywords))
    folder = authoring.new(loaded, output, tags=tags or ())
    for warning in loaded.warnings():
        warn(warning)
    word = shlex.quote(str(folder))
    say(f"Wrote {folder}. Edit its workload.toml, then: bench run {word}, or bench pack {word}")


def pack(
    workload: options.WorkloadArgument,
    output: Annotated[
        Path | None,
        typer.Option(
            "-o", "--out", metavar="FILE", help="The archive to write. The default is NAME-VERSION.bench.zip."
        ),
    ] = None,
    weights: options.Weights = None,
) -> None:
    """Write a package as one archive, with checksums and reference outputs."""
    from bench.cli.terminal import say, warn
    from bench.packages import authoring
    from bench.workloads.loading import load_workload

    say(f"Wrote {authoring.pack(load_workload(workload, weights), output, on_warning=warn)}")


def add(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="An archive or its URL, a folder, or a git repository. CK packages work too.",
        ),
    ],
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="Install the package under this name.")
    ] = None,
    tags: options.Tags = None,
    ref: Annotated[
        str | None, typer.Option("--ref", metavar="REF", help="A git branch, tag or commit.")
    ] = None,
    checksum: Annotated[
        str | None,
        typer.Option(metavar="sha256:HEX", help="The checksum that the downloaded archive must have."),
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Replace an added package that has the same name.")
    ] = False,
    trust_code: Annotated[
        bool, typer.Option("--trust-code", help="Accept a package whose network is a Python file.")
    ] = False,
) -> None:
    """Install packages, so that they run by name."""
    from bench.cli.terminal import say, warn
    from bench.packages import install

    for added in install.add(
        source,
        name=name,
        tags=tags or (),
        ref=ref,
        checksum=checksum,
        replace=replace,
        on_warning=warn,
        trust_code=trust_code,
    ):
        state = "is already here" if added.was_there else "is added"
        say(
            f"{added.name} {added.version} ({added.sha256[:12]}) {state}: bench run {shlex.quote(added.name)}"
        )


def remove(name: Annotated[str, typer.Argument(metavar="NAME", help="A package that was added.")]) -> None:
    """Delete a package that was added."""
    from bench.cli.terminal import say
    from bench.packages import install

    install.remove(name)
    say(f"Removed {name}")
