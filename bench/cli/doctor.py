import typer

from bench.cli import options


def doctor(devices: options.Devices = None) -> None:
    """Check that devices and the Caffe reference work, and say how to fix them."""
    from concurrent.futures import ThreadPoolExecutor

    from bench.cli.terminal import say
    from bench.devices.health import check_device

    wanted = [name.lower() for name in devices or ["local"]]
    names = list(dict.fromkeys([*wanted, "caffe"]))
    with ThreadPoolExecutor(len(names)) as pool:
        findings = dict(zip(names, pool.map(check_device, names), strict=True))
    for name, finding in findings.items():
        say(f"{name}: {'ok' if finding.works else 'not ready'}", "green" if finding.works else "bold yellow")
        say("\n".join(f"  {line}" for line in finding.lines))
    if not all(findings[name].works for name in wanted):
        raise typer.Exit(1)
