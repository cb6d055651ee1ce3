import json
from dataclasses import asdict

from bench.cli import options


def list_workloads(as_json: options.Json = False, tags: options.Tags = None) -> None:
    """List the workloads that are built in or added."""
    from bench.cli.terminal import print_table, say
    from bench.workloads.catalog import DEFAULT_SET, packages
    from bench.workloads.package import read_package
    from bench.workloads.tags import with_tags

    every = {name: read_package(folder).manifest for name, folder in packages().items()}
    manifests = {name: every[name] for name in with_tags({n: m.tags for n, m in every.items()}, tags or ())}
    if as_json:
        print(
            json.dumps(
                [asdict(manifest) | {"default": name in DEFAULT_SET} for name, manifest in manifests.items()]
            )
        )
        return
    print_table(
        ("Workload", "Version", "Description", ">Published top-1", "Tags"),
        (
            (
                f"{name} *" if name in DEFAULT_SET else name,
                manifest.version,
                manifest.description,
                f"{manifest.published.top1:g}%" if manifest.published else "",
                ", ".join(manifest.tags),
            )
            for name, manifest in manifests.items()
        ),
    )
    say("\n* in the default set, which `bench run` takes when given no workload")
