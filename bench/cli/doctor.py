import typer

from bench.cli import options


def doctor(devices: options.Devices = None) -> None:
    """Check that devices and the Caffe reference work, and say how to fix them."""
    from bench.cli.terminal import say
    from bench.devices.backends import backend_of
    from bench.devices.config import find_device
    from bench.devices.health import check_device

    wanted = [name.lower() for name in devices or ["local"]]
    broken = set()
    for name in dict.fromkeys([*wanted, "caffe"]):
        device = find_device(name)
        checks = list(check_device(device))
        lines = [f"{c.state:<8} {c.topic:<16} {c.text}".replace("\n", "\n" + " " * 28) for c in checks]
        if any(check.state == "failed" for check in checks):
            broken.add(name)
            lines += backend_of(device.backend).setup_advice
            say(f"{name}: not ready", "bold yellow")
        else:
            say(f"{name}: ok", "green")
        say("\n".join(f"  {line}" for line in lines))
    if broken.intersection(wanted):
        raise typer.Exit(1)
