import typer

from bench.cli import options


def doctor(devices: options.Devices = None) -> None:
    """Check that devices and the Caffe reference work, and say how to fix them."""
    from bench.cli.terminal import say
    from bench.devices.health import check_device

    wanted = [name.lower() for name in devices or ["local"]]
    findings = {}
    for name in dict.fromkeys([*wanted, "caffe"]):
        findings[name] = finding = check_device(name)
        say(f"{name}: {'ok' if finding.works else 'not ready'}", "green" if finding.works else "bold yellow")
        say("\n".join(f"  {line}" for line in finding.lines))
    if not all(findings[name].works for name in wanted):
        raise typer.Exit(1)
