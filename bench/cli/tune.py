import json
import shlex
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bench.cli import options
from bench.cli.groups import flags_of, taking
from bench.core.options import BuildOptions, QuantizationOptions
from bench.results import figures
from bench.running.request import Extras, Request
from bench.tuning.goals import GOALS, Aim

if TYPE_CHECKING:
    from bench.results.schema import Result
    from bench.tuning.runner import Tuning

_ENDINGS = {
    "complete": "No other change gained anything.",
    "budget": "The budget ended the search. A larger --budget may find more.",
    "interrupted": "Interrupted. This is the best trial so far, which was not measured again.",
}


@taking(
    flags_of(Aim),
    options.float_flags,
    options.eight_bit_flags,
    flags_of(Request, "batches", "threads", "data", "task", "limit", "out", "timeout", "dla", "label"),
    flags_of(BuildOptions),
    flags_of(QuantizationOptions, "calibration", "calibrator", "keep_fp16", "without"),
    flags_of(Extras, "streams"),
    options.net_flags,
    options.preprocessing_flags,
    options.reference_flag,
)
def tune(
    workload: options.WorkloadArgument,
    device: Annotated[
        str | None, options.flag("--device", "NAME", "A device from `bench devices`. The default is local.")
    ] = None,
    name: options.Name = None,
    as_json: options.Json = False,
    **keywords: Any,
) -> None:
    """Search for the fastest engine that passes its check. Any setting that you give is left as it is."""
    from bench.cli.progress import RunDisplay
    from bench.cli.stopping import stopping_cleanly
    from bench.cli.terminal import say
    from bench.tuning import runner

    precisions = [*keywords.pop("floats"), *keywords.pop("eight_bits")]
    with stopping_cleanly(keywords["out"]) as signals, RunDisplay(shows_builds=True) as display:
        found = runner.tune(
            workload, device=device, precisions=precisions, name=name, observer=display, **keywords
        )
    _show(found, as_json)
    out = str(keywords["out"])
    say(f"Every trial is in {out}. For a report: bench report {shlex.quote(out)}", stderr=as_json)
    if as_json:
        print(json.dumps(found.to_dict()))
    if signals or not found.best:
        raise typer.Exit(128 + signals[0] if signals else 1)


def _show(found: "Tuning", stderr: bool) -> None:
    from bench.cli.terminal import print_table, say, warn
    from bench.results.cells import variant_of

    goal = GOALS[found.goal]

    def figure(result: "Result") -> str:
        return figures.significant(goal.figure(result))

    def remark(result: "Result", objection: str | None) -> str:
        is_final = result.cell_sha256 and not objection
        return (objection or "").partition(". ")[0] or ("measured again in full" if is_final else "")

    rows = (
        [r.precision, str(r.batch), ", ".join(variant_of(r)), figure(r), remark(r, objection)]
        for r, objection in zip(found.tried, found.objections, strict=True)
    )
    say("", stderr=stderr)
    print_table(("Precision", ">Batch", "Build", f">{goal.unit}", "Remark"), rows, stderr)
    say("\n" + "\n".join([_ENDINGS[found.ended], *found.notes]), stderr=stderr)
    if not (best := found.best):
        say("No engine passed, so there is nothing to recommend.", "bold red", stderr)
        return
    for warning in best.warnings if best.cell_sha256 else ():
        warn(warning)
    streams = next((s.count for s in best.streams or () if s.throughput == goal.figure(best)), None)
    verdict = f"Best {found.goal}: {figure(best)} {goal.unit}{f' on {streams} streams' if streams else ''}"
    if best is found.default:
        verdict += ", which is the default's"
    elif found.default and found.gain:
        verdict += f", {found.gain:.2f}× better than the default's {figure(found.default)}"
    say(f"{verdict}. To repeat it:", "bold green", stderr)
    say(f"  {best.command}", stderr=stderr)
