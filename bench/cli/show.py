import json
from dataclasses import asdict
from typing import Any

from bench.cli import options
from bench.cli.groups import taking
from bench.core.errors import spell_shape


@taking(options.net_flags)
def show(
    workload: options.WorkloadArgument,
    batch: options.Batch = None,
    as_json: options.Json = False,
    **keywords: Any,
) -> None:
    """Show a net's layers, shapes, parameters and MACs."""
    from bench.cli.terminal import print_table, say, warn
    from bench.core.drawing import described
    from bench.workloads.loading import load_workload

    loaded = load_workload(workload, **options.for_loading(keywords))
    summary = loaded.summary(batch)
    inputs = {name: spec.shape for name, spec in summary.inputs.items()}
    if as_json:
        print(
            json.dumps(
                asdict(summary)
                | {
                    "name": loaded.name,
                    "inputs": inputs,
                    "macs": summary.macs,
                    "input_values": described(summary.inputs),
                }
            )
        )
    else:
        say(loaded.name, "bold")
        say("".join(f"{line}\n" for line in (loaded.manifest.description, loaded.manifest.citation) if line))
        rows = [
            (
                layer.name,
                layer.type,
                ", ".join(map(spell_shape, layer.outputs.values())),
                *(f"{count:,}" if count else "" for count in (layer.parameters, layer.macs)),
            )
            for layer in summary.layers
        ]
        print_table(("Layer", "Type", "Output", ">Parameters", ">MACs"), rows)
        say("")
        for title, shapes in (("Inputs", inputs), ("Outputs", summary.outputs)):
            say(f"{title}: {', '.join(f'{name} {spell_shape(shape)}' for name, shape in shapes.items())}")
        for name, words in described(summary.inputs).items():
            say(f"Values of {name}: {words}")
        say(f"Parameters: {summary.parameters:,}\nMACs for one item: {summary.macs:,}")
    for warning in summary.warnings:
        warn(warning)
