from typing import Annotated

import typer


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
    import shlex

    from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TransferSpeedColumn

    from bench.cli.terminal import console, plain, say, warn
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
        warn(f"{workload}: its package gives no checksum, so the download cannot be verified.")
    say(f"{workload}: {path}" + (f"\nLicence: {weights.licence}" if weights.licence else ""))
    say(f"Use them with: bench run {shlex.quote(workload)} --weights trained")
