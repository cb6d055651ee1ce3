from typing import Annotated

import typer

app = typer.Typer(help="List the devices, or add one.", rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def list_devices(context: typer.Context) -> None:
    if context.invoked_subcommand:
        return
    from bench.cli.terminal import print_table
    from bench.devices.config import load_devices

    rows = [
        (
            device.name,
            device.backend,
            " ".join(filter(None, (device.ssh, device.launch)))
            or ("here, if this is one" if device.board else "here"),
            device.description,
        )
        for device in load_devices().values()
    ]
    print_table(("Device", "Backend", "Where", "Description"), rows)


@app.command()
def add(
    name: Annotated[str, typer.Argument(metavar="NAME", help="A new name, or a shipped one such as tx2.")],
    ssh: Annotated[str | None, typer.Option(metavar="USER@HOST", help="Reach it with your own ssh.")] = None,
    launch: Annotated[
        str | None, typer.Option(metavar="PREFIX", help="Words to put before its Python.")
    ] = None,
    python: Annotated[
        str | None, typer.Option(metavar="PATH", help="The Python that has its runtime.")
    ] = None,
    backend: Annotated[
        str | None, typer.Option(metavar="B", help="tensorrt, onnxruntime, caffe or auto.")
    ] = None,
) -> None:
    """Add a device to devices.toml, or change one."""
    from bench.cli.terminal import say
    from bench.devices.config import add_device

    given = {"ssh": ssh, "launch": launch, "python": python, "backend": backend}
    path = add_device(name, {key: value for key, value in given.items() if value is not None})
    say(f"Saved in {path}. Check it with: bench doctor --device {name}")
