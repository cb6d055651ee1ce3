import json
from dataclasses import asdict

from bench.cli import options


def list_workloads(as_json: options.Json = False) -> None:
    """List the built-in workloads."""
    from bench.cli.terminal import print_table, say
    from bench.workloads.catalog import DEFAULT_SET, packages
    from bench.workloads.manifest import read_manifest

    manifests = {name: read_manifest(folder) for name, folder in packages().items()}
    if as_json:
        print(
            json.dumps(
                [asdict(manifest) | {"default": name in DEFAULT_SET} for name, manifest in manifests.items()]
            )
        )
        return
    print_table(
        ("Workload", "Description", ">Published top-1", "Tags"),
        (
            (
                f"{name} *" if name in DEFAULT_SET else name,
                manifest.description,
                f"{manifest.published.top1:g}%" if manifest.published else "",
                ", ".join(manifest.tags),
            )
            for name, manifest in manifests.items()
        ),
    )
    say("\n* in the default set, which `bench run` takes when given no workload")
