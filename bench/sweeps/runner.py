"""Implements `bench sweep`."""

import json
import re
import tempfile
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from bench.check.allowances import allowance_for
from bench.check.reference import References
from bench.check.under_test import under_test
from bench.check.verdict import TOLERANCES
from bench.core.errors import BenchError
from bench.core.files import StrPath, write_atomically
from bench.core.keywords import accepting, require_choice
from bench.core.options import PRECISIONS, BuildOptions
from bench.core.progress import Progress
from bench.devices.config import find_device
from bench.devices.link import AgentError
from bench.results.schema import BackendFacts, DeviceFacts
from bench.results.sharing import shareable_sweep
from bench.results.store import DEFAULT_FOLDER, new_stem, prepare_folder
from bench.results.sweep import SCHEMA, SUFFIX, Outcome, Sweep
from bench.runtimes.graph_runner import GraphRunner
from bench.runtimes.support import configured, require_support
from bench.sweeps.suite import Point, Suite, find_suite, read_suite
from bench.workloads.loading import load_workload
from bench.workloads.workload import Workload


@accepting(BuildOptions.declared())
def sweep(
    suite: StrPath,
    *,
    device: str = "local",
    precision: str = "fp32",
    out: StrPath = DEFAULT_FOLDER,
    progress: Progress = lambda done, total: None,
    **keywords: Any,
) -> Sweep:
    """Builds and checks the network at each point of a suite's grid, as `bench sweep` does.

    The sweep's file is rewritten after each point, so an interrupted sweep keeps its finished points.
    """
    require_choice("precision", precision, PRECISIONS)
    options = BuildOptions.of(keywords).at(precision)
    options.require_whole_engine("sweep")
    path = find_suite(suite)
    family, target = read_suite(path), find_device(device)
    (target,), options = configured([target], options)
    points = list(family.points())
    nets = (_net(path, family, point) for point in points)
    if not any(isinstance(net, Workload) for net in nets):
        raise BenchError(str(_net(path, family, points[0])))

    with under_test(target, options, path.stem) as tested:
        found, options = tested.found, tested.runner.options
        opset = require_support(precision, target, found)
        prepare_folder(Path(out))
        done = Sweep(
            schema=SCHEMA,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            suite=path.stem,
            axes={name: list(texts) for name, texts in family.axes.items()},
            device=DeviceFacts(target.name, found.hardware, found.kind, found.machine),
            backend=BackendFacts(found.backend, found.version, found.details),
            precision=precision,
            effort=options.effort,
            tolerance=TOLERANCES[precision],
            warnings=tested.warnings,
            flags=options.flags,
        )
        file = Path(out, new_stem(done.created, done.suite, target.name, precision) + SUFFIX)
        for point in points:
            progress(len(done.outcomes), len(points))
            runner = replace(tested.runner, label=" ".join((path.stem, *point.values())))
            outcome, warning = _check(point, _net(path, family, point), runner, opset, tested.references)
            warnings = list(dict.fromkeys(filter(None, [*done.warnings, warning])))
            done = shareable_sweep(replace(done, warnings=warnings, outcomes=[*done.outcomes, outcome]))
            write_atomically(file, [json.dumps(done.to_dict(), indent=1).encode(), b"\n"])
    return done


def _net(path: Path, family: Suite, point: Point) -> Workload | str:
    """Returns the workload for one point of the grid, or a message that says why the point is invalid."""

    def place(found: re.Match[str]) -> str:
        return f"{path.name}, line {found[1]} of its net" if found[1] else f"{path.name}:"

    with tempfile.TemporaryDirectory() as folder:
        definition = Path(folder, "net.prototxt")
        definition.write_text(family.definition(point), encoding="utf-8")
        try:
            return load_workload(definition)
        except BenchError as error:
            return re.sub(re.escape(str(definition)) + r":?(\d*)", place, str(error))


def _check(
    point: Point, net: Workload | str, runner: GraphRunner, opset: int, references: References
) -> tuple[Outcome, str | None]:
    if isinstance(net, str):
        return Outcome(point, "invalid", net), None
    summary = net.summary()
    outcome = Outcome(point, "unchecked", outputs={name: list(s) for name, s in summary.outputs.items()})
    try:
        reference = references.get(net, summary.batch)
        runner = replace(runner, keep_fp32=net.nodes_of(runner.options.keep_fp32, summary.batch, opset))
        outputs = runner.run(net.frontend.graph(summary.batch, opset, logits=True), net.inputs(summary.batch))
    except (AgentError, BenchError) as error:
        return replace(outcome, verdict="error", reason=str(error)), None
    if reference.source is None:
        return outcome, reference.warning
    judgement = allowance_for(net, summary.batch, runner.precision).judge(
        outputs, reference.outputs, runner.precision, reference.ignores_input, summary.index_outputs
    )
    outcome = replace(
        outcome,
        verdict=judgement.verdict,
        reason=judgement.reason,
        reference=reference.source,
        error=judgement.error,
        is_all_zeros=not any(values.any() for values in outputs.values()),
        has_windows_past_the_edge=summary.has_windows_past_the_edge,
    )
    return outcome, reference.warning
