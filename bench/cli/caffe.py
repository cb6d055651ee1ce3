from pathlib import Path
from typing import Annotated

import typer


def install(
    prefix: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="The folder to install into. The default is in your user data folder."
        ),
    ] = None,
) -> None:
    """Install real Caffe, to check your own nets against."""
    from bench.cli.terminal import say
    from bench.devices.backends import environment_of
    from bench.devices.caffe_install import install_caffe
    from bench.devices.config import add_device, find_device

    say("Installing Caffe from conda-forge, which takes a minute or so.")
    python = install_caffe(prefix or environment_of("caffe"))
    caffe = find_device("caffe")
    if prefix or caffe.route:
        here = {key: "" for key in ("ssh", "launch", "docker", "podman") if getattr(caffe, key)}
        say(f"Noted in {add_device('caffe', here | {'python': str(python)})}")
    say(f"Caffe is ready: {python}")
