"""Works out what all the results for one engine show, and every objection to using it.

`pick`, `tune`, `engine`, `export` and the report take their objections from here, and from nowhere else.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from bench.core.options import MAX_8_BIT_ERROR
from bench.results.identity import is_one_set, net_of
from bench.results.objections import (
    ChangedAnswers,
    DidNotPass,
    Emulated,
    FailsAtAnotherSize,
    LosesAccuracy,
    LossUnknown,
    NearChance,
    NoRealData,
    Objection,
    Seeded,
    StandingFailure,
)
from bench.results.schema import FALLBACK, RELATIVE_ERROR, SAME_ANSWERS, UNKNOWN, DataScores, Metric, Result

DEFAULT_MAX_DROP = 1.0
LARGE_ERROR = 0.2  # an error in the check that may well change answers
# With no labels, a changed answer need not be a loss: a sound INT8 SqueezeNet changes up to 9% of them.
MAX_CHANGED = 10.0
_NEAR_CHANCE_POINTS = 5.0
_FROM_A_FILE = "onnx"


@dataclass(frozen=True)
class Evidence:
    result: Result
    faults: list[Objection]  # the signs that its answers or times are wrong, whatever the user would accept
    scores: list[tuple[Result, DataScores]]  # the newest on each set of real items
    is_seeded_on_request: bool = False
    # Set for a plain result whose engine was also scored in a pipeline. A shipped folder holds those steps.
    of_its_pipeline: "Evidence | None" = None

    def objections(self, max_drop: float | None = None, has_min_score: bool = False) -> list[Objection]:
        """Returns the objections to choosing the engine. The user's own limits replace the default one."""
        return [*self.faults, *self.losses(max_drop, has_min_score)]

    def objections_to_shipping(self, max_drop: float | None = None) -> list[Objection]:
        """Seeded weights are ranked by speed, but are handed over only to a user who asked for them."""
        is_unwanted = self.result.workload.is_seeded and not self.is_seeded_on_request
        found = self.objections(max_drop)
        if self.of_its_pipeline and not found:
            found = self.of_its_pipeline.objections(max_drop)
        return [*found, *([Seeded(self.result)] if is_unwanted else [])]

    def losses(self, max_drop: float | None = None, has_min_score: bool = False) -> list[Objection]:
        if max_drop is None:
            return [] if has_min_score else self._sure_losses
        if self.drop is None:
            return [LossUnknown(self.result)] if self.result.is_quantized else []
        result, data = max(self.scores, key=lambda pair: pair[1].drop or 0)
        return [LosesAccuracy(result, data, max_drop)] if self.drop > max_drop else []

    @cached_property
    def drop(self) -> float | None:
        """The worst measured loss, in percent."""
        return max((data.drop for _, data in self.scores if data.drop is not None), default=None)

    @cached_property
    def _sure_losses(self) -> list[Objection]:
        found: list[Objection] = []
        for result, data in self.scores:
            if is_sure_loss(data, result.precision):
                found.append(LosesAccuracy(result, data, DEFAULT_MAX_DROP))
            else:
                found += (ChangedAnswers(result, data, metric) for metric in poor_agreements(data))
        return found


def is_sure_loss(data: DataScores, precision: str) -> bool:
    """Returns whether the loss in the main metric is past the default limit, beyond chance."""
    name, main = data.main
    # An error metric can be so near 0 that fp32's own rounding doubles it.
    counts = name not in (*SAME_ANSWERS, RELATIVE_ERROR) and (main.is_higher_better or precision != "fp32")
    return counts and (data.least_drop or 0) > DEFAULT_MAX_DROP


def poor_agreements(data: DataScores) -> list[Metric]:
    """Returns the metrics which show, beyond chance, that too many answers have changed."""
    agreements = (metric for name, metric in data.by_name.items() if name in SAME_ANSWERS)
    return [metric for metric in agreements if (metric.least_drop or 0) > MAX_CHANGED]


class Records:
    """Holds results so that those which bear on an engine are quick to find."""

    def __init__(self, results: Iterable[Result]) -> None:
        self._found: dict[Hashable, list[Result]] = defaultdict(list)
        self._relatives: dict[Hashable, list[Result]] = {}  # many cells may have the same ones
        for result in results:
            keys = {_engine(result), _arithmetic(result), _graph(result)}
            if _is_judged_from_outside(result):
                keys.add(_network(result))
            for key in keys:
                self._found[key].append(result)

    def of_engine(self, result: Result) -> list[Result]:
        """Returns, by age, the results of this result's engine, itself included."""
        found = {id(one): one for one in (*self._found.get(_engine(result), ()), result)}
        return sorted(found.values(), key=lambda one: one.created)

    def of_relatives(self, result: Result) -> list[Result]:
        """Returns, by age, the results of engines that do the same arithmetic, as at other batch sizes."""
        keys = _arithmetic(result), _graph(result), _network(result)
        # One scheme's rounding does the same harm everywhere. A float engine's faults belong to its runtime.
        # So do a decoder's, since each runtime quantises its weights in its own way.
        is_alike_everywhere = result.is_quantized and not result.workload.generates
        place = None if is_alike_everywhere or result.device.hardware == UNKNOWN else _place(result)
        if (keys, place) not in self._relatives:
            found = {id(other): other for key in keys for other in self._found.get(key, ())}
            near = (
                one for one in found.values() if place in (None, _place(one)) or _is_judged_from_outside(one)
            )
            self._relatives[keys, place] = sorted(near, key=lambda one: one.created)
        return self._relatives[keys, place]


def evidence_for(result: Result, records: Records) -> Evidence:
    """Returns what the records show about a result's engine. They need not hold that result."""
    own = records.of_engine(result)
    known = set(map(id, own))
    others = [one for one in records.of_relatives(result) if id(one) not in known]
    if any(one.outcome == "pass" and one.accuracy.data for one in own):
        others = [one for one in others if _scales(one) == _scales(result) or _is_judged_from_outside(one)]
    scores = _newest_scores(result, own, [one for one in others if one.precision == result.precision])
    if result.workload.generates:  # one engine is scored again at each length of prompt
        scores = [pair for pair in scores if pair[0].workload.dims == result.workload.dims] or scores
    faults: list[Objection] = [DidNotPass(result)]
    if result.outcome == "pass":
        faults = [*_standing_failures(result, own, others), *_near_chance(result, scores)]
        if not any(one.real_scores for one in own) and _needs_real_data(result):
            faults.append(NoRealData(result))
        if result.device.is_emulated:
            faults.append(Emulated(result))
    pipelines = [
        one
        for one in own
        if one.is_pipeline
        and one.accuracy.data
        and one.workload.preprocessing == result.workload.preprocessing
    ]
    return Evidence(
        result,
        faults,
        scores,
        is_seeded_on_request=any(one.workload.seeded_on_request for one in own),
        of_its_pipeline=evidence_for(pipelines[-1], records)
        if pipelines and not result.is_pipeline
        else None,
    )


def _standing_failures(result: Result, own: Sequence[Result], others: Sequence[Result]) -> list[Objection]:
    """A failure stands until its engine passes the same test. An engine's own pass outweighs a relative's."""
    standing: dict[str, Objection] = {}
    for failure in (one for one in (*others, *own) if one.accuracy.verdict == "fail"):
        is_own = any(failure is one for one in own)
        # Each calibration holds out other items, so no other engine could ever pass on those.
        if not is_own and failure.accuracy.held_out and not failure.accuracy.data:
            continue
        if not result.engine.ranges and _failed_at_other_sizes(failure):
            continue
        later = [
            one
            for one in (*own, *others)
            if one.created > failure.created and _engine(one) == _engine(failure)
        ]
        passes = later if is_own else [*later, *own]
        if failure.is_pipeline and _has_held(failure):
            # The steps may be at fault. A plain pass then clears the engine, and says nothing of the steps.
            passes = [one for one in passes if one.is_pipeline] if result.is_pipeline else [*later, *own]
        if is_own and result.engine.ranges:
            passes = [one for one in passes if _size(one) == _size(failure)]
        if not any(_makes_up_for(one, failure) for one in passes):
            is_elsewhere = is_own and result.engine.ranges and _size(failure) != _size(result)
            standing[failure.command] = (FailsAtAnotherSize if is_elsewhere else StandingFailure)(failure)
    if result.engine.ranges:  # an engine that cannot run at one of its sizes does not take its range
        newest = {_size(one): one for one in own if not one.is_pipeline or result.is_pipeline}
        for one in newest.values():
            if one.status == "failed" and _size(one) != _size(result):
                standing.setdefault(one.command, FailsAtAnotherSize(one))
    return list(standing.values())


def _failed_at_other_sizes(failure: Result) -> bool:
    """Whether a result of a range held at its own size, so that its failure is not a fixed engine's too."""
    data = failure.real_scores
    return bool(failure.engine.ranges and _has_held(failure) and (not data or data.largest_sizes))


def _size(result: Result) -> Hashable:
    return result.batch, *sorted((result.workload.dims or {}).items())


def _has_held(result: Result) -> bool:
    """Whether the engine's outputs were within the check's tolerance."""
    return result.accuracy.error is not None and result.accuracy.error <= (result.accuracy.tolerance or 0)


def _makes_up_for(result: Result, failure: Result) -> bool:
    theirs, ours = failure.accuracy, result.accuracy
    if result.outcome != "pass" or not (ours.reference or result.real_scores):
        return False
    if (ours.reference or FALLBACK) == FALLBACK != (theirs.reference or FALLBACK):
        return False
    if failure.workload.generates and result.workload.dims != failure.workload.dims:
        return False  # one engine takes prompts of any length, and may go wrong only at some
    if not _has_held(failure) and result.workload.inputs_sha256 != failure.workload.inputs_sha256:
        return False
    data = failure.real_scores
    return not data or any(is_one_set(data, own, False) for own in ours.score_sets)


def _newest_scores(
    subject: Result, own: Sequence[Result], others: Sequence[Result]
) -> list[tuple[Result, DataScores]]:
    """Takes a relative's score only on data that the engine itself has not been scored on.

    In the same way, a pipeline's score stands for a plain one, or the reverse, only where there is no other.
    """
    scored = [(one, one.accuracy.data) for one in others] + [(one, one.real_scores) for one in own]
    scored.sort(key=lambda pair: pair[0].is_pipeline == subject.is_pipeline)
    newest = {
        data.offered_sha256 or data.items_sha256 or (data.name, data.items): (result, data)
        for result, data in scored
        if data and (data.engine or data.metrics) and result.status == "ok"
    }
    found = list(newest.values())
    # Labels say more than the few items that calibration held out.
    return [pair for pair in found if pair[0].accuracy.data] or found


def _near_chance(result: Result, scores: Sequence[tuple[Result, DataScores]]) -> Iterator[Objection]:
    classes = max((math.prod(shape[1:]) for shape in result.workload.outputs.values()), default=0)
    for source, data in scores:
        is_alike = source.accuracy.data and source.workload.preprocessing == result.workload.preprocessing
        if not (is_alike and data.engine and classes):
            continue
        _, metric = data.main
        if metric.interval[1] <= 100 / classes + _NEAR_CHANCE_POINTS:
            yield NearChance(source, data)


def _needs_real_data(result: Result) -> bool:
    """Whether a pass on seeded inputs is all that speaks for a trained network in 8 bits."""
    net, found = result.workload, result.quantization
    if net.is_seeded or not result.is_quantized:
        return False
    if net.generates:
        return True
    if not found:
        return bool(result.engine.built_elsewhere and (result.accuracy.tolerance or 0) >= MAX_8_BIT_ERROR)
    # A file that came quantised is its own reference. Ranges from real items do not show what rounding does.
    is_vouched_for = found.source == "file" or found.was_tried
    return not is_vouched_for or (result.accuracy.error or 0) > LARGE_ERROR


def _is_judged_from_outside(result: Result) -> bool:
    """Whether an ONNX file was held to --reference in fp32. If it failed, no engine of it can be right."""
    is_a_file = result.workload.format == _FROM_A_FILE and not result.engine.built_elsewhere
    return is_a_file and result.precision == "fp32" and result.accuracy.reference not in (None, FALLBACK)


def _place(result: Result) -> Hashable:
    return result.backend.name, result.device.hardware


def _scales(result: Result) -> str | None:
    return result.quantization.scales_sha256 if result.quantization else None


def _network(result: Result) -> Hashable:
    net = net_of(result)
    return net.content or (net.name, net.weights, net.macs), net.item, net.outputs


def _arithmetic(result: Result) -> Hashable:
    """Leaves out the scales, which differ a little when calibration holds some items out."""
    found, engine = result.quantization, result.engine
    rounding = None
    if found:
        rounding = (found.method, found.source, found.name, *found.kept_layers, *(found.without or ()))
        rounding += (found.quantizer,)
    foreign = (engine.sha256, engine.weights_sha256) if engine.built_elsewhere else None
    return (
        _network(result),
        result.precision,
        tuple(result.keep_fp32 or ()),
        rounding,
        foreign,
        _decoding(result),
        _has_fast_resize(result),
    )


def _decoding(result: Result) -> Hashable:
    """A decoder's options, such as its scheme or the type of its cache, may change its arithmetic."""
    if not result.workload.generates:
        return None
    return repr(sorted((result.options or {}).items())), result.at("quantization.group_size")


def _graph(result: Result) -> Hashable:
    """Relates results that lack the hash of their network to those that have it."""
    graph = result.workload.graph_sha256 or _network(result)
    # The results at each size of a range are of one engine.
    sizes = repr(sorted(result.engine.ranges.items())) if result.engine.ranges else result.batch
    return graph, result.precision, sizes, _scales(result), _decoding(result), _has_fast_resize(result)


def _has_fast_resize(result: Result) -> bool:
    """Such a result's answers say nothing about the same engine with the exact steps."""
    return "fast_resize" in (result.options or {})


def _engine(result: Result) -> Hashable:
    build = result.effort, repr(sorted((result.options or {}).items())), tuple(result.keep_fp32 or ())
    return _graph(result), _place(result), build
