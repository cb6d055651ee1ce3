"""Words what a pipeline's stages show: which sets the pace, and which became slower."""

from bench.core import formats
from bench.results.schema import PipelineFigures, Result


def pace_of(found: PipelineFigures) -> str:
    stage = found.slowest_stage
    ms, whole = formats.significant(stage.median_ms), formats.significant(found.median_ms)
    return f'The stage "{stage.name}" sets the pace, with {ms} ms of {whole} ms.'


def slowed_stage(before: Result, after: Result) -> str | None:
    """Returns a clause that names the stage whose time grew most, if both results have it."""
    if not (before.pipeline and after.pipeline):
        return None
    olds = {stage.name: stage.median_ms for stage in before.pipeline.stages}
    slowed = [
        stage for stage in after.pipeline.stages if stage.median_ms > olds.get(stage.name, stage.median_ms)
    ]
    if not slowed:
        return None
    worst = max(slowed, key=lambda stage: stage.median_ms - olds[stage.name])
    old, now = formats.significant(olds[worst.name]), formats.significant(worst.median_ms)
    return f'the stage "{worst.name}" grew most, from {old} to {now} ms'
