"""Gets each layer's warm time from OpenVINO's counters.

On a CPU or a GPU, a counter is the mean of all the inferences so far, in whole microseconds. That includes
the first, which is many times slower. An NPU's counters are of the last inference alone.
"""

from typing import Any, List, Tuple

from .base import LayerTimes, Profiler

# Each difference of two means magnifies their rounding by the runs so far over the runs between the two.
_STRETCHES = 5


def profiler_of(request: Any, kind: str) -> Profiler:
    def run() -> LayerTimes:
        request.infer(share_outputs=True)
        return [
            (one.node_name, one.real_time.total_seconds() * 1000 if one.status == one.EXECUTED else 0.0)
            for one in request.profiling_info
        ]

    return _Counters(run) if kind == "npu" else RunningMeans(run)


class _Counters(Profiler):
    """Every run lists every layer, since one that takes under a microsecond counts as not having run."""

    def finish(self) -> List[Tuple[str, List[float]]]:
        return [(name, times) for name, times in super().finish() if any(times)]


class RunningMeans(_Counters):
    def finish(self) -> List[Tuple[str, List[float]]]:
        """Returns each layer's time in the first run, and then its mean in each stretch of later runs."""
        return [(name, _by_stretch(means)) for name, means in super().finish()]


def _by_stretch(means: List[float]) -> List[float]:
    totals = [mean * count for count, mean in enumerate(means, 1)]
    last = len(totals) - 1
    ends = sorted({last * stretch // _STRETCHES for stretch in range(_STRETCHES + 1)})
    later = [(totals[end] - totals[start]) / (end - start) for start, end in zip(ends, ends[1:])]
    return [totals[0]] + [max(0.0, ms) for ms in later]
