"""Times a build as part of the whole job, from a file's bytes to the answer."""

from dataclasses import replace

from bench.core.notices import Warn
from bench.devices.replies import PipelineTimes
from bench.results.schema import PipelineFigures, PipelineStage, Result
from bench.running.outcome import rounded, warned


def with_pipeline(result: Result, times: PipelineTimes, items: int | None = None) -> Result:
    """Returns the result with a pipeline's figures. The batches may repeat some of the `items`."""
    timed = times.batches * result.batch
    figures = PipelineFigures(
        median_ms=rounded(times.median_ms),
        p99_ms=rounded(times.p99_ms),
        interval_ms=list(map(rounded, times.interval_ms)) if times.interval_ms else None,
        items_per_second=rounded(1000 * result.batch / times.sustained_ms),
        overlapped_items_per_second=times.overlapped_ms
        and rounded(1000 * result.batch / times.overlapped_ms),
        stages=[
            PipelineStage(stage.name, rounded(stage.median_ms), rounded(stage.p99_ms), stage.library)
            for stage in times.stages
        ],
        items=min(timed, items or timed),
    )
    return warned(replace(result, pipeline=figures), None if times.overlapped_ms else Warn.CANNOT_OVERLAP())
