"""Gets a variant's engines ready on a device: from its cache, or by sending and building them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from bench.agent.wire import MAIN, Fields
from bench.converters.base import Converted, Variant
from bench.core.external import SUFFIX
from bench.core.net import Summary
from bench.core.notices import Notice, Warn, relayed
from bench.devices.connection import Connection, spec_for
from bench.devices.replies import ReportedLayer
from bench.results.schema import EngineLayer, EnginePart, Result
from bench.running.observer import Stage
from bench.running.outcome import rounded, warned
from bench.running.testbed import Testbed
from bench.runtimes.support import ignored_options


@dataclass(frozen=True)
class Build:
    """Named engines on a device. Any number of measurements may be made on one build."""

    variant: Variant
    converted: Converted
    bed: Testbed
    number: int = 0  # counts the further builds of --builds
    is_load_timed: bool = True  # if not, a runtime may open the engines in a quicker way
    facts: Mapping[str, Fields] = field(default_factory=dict)  # of each engine


def build_engines(variant: Variant, converted: Converted, bed: Testbed, number: int = 0) -> Build:
    build = Build(variant, converted, bed, number)
    facts, has_built_here = {}, False
    for name in converted.engines:
        found = _load_cached(build, name) or _build_apart(build, name)
        facts[name] = found or _build_anew(build, name, bed.connection)
        has_built_here = has_built_here or not found
    # Reload in a new process, since engines can run slower where TensorRT has built (5% if small).
    is_cached = bed.device.caches_engines and not any(own.get("warning") for own in facts.values())
    if has_built_here and is_cached and not variant.workload.engine:
        for name, again in reopen(build).items():
            facts[name] = again | {"sent_bytes": facts[name]["sent_bytes"]}
    else:
        _open_decoder(build)
    return replace(build, facts=facts)


def reopen(build: Build) -> dict[str, Fields]:
    """Opens the same engines in a fresh process. Returns the facts of those that had to be built again."""
    build.bed.renew()
    rebuilt = {}
    for name in build.converted.engines:
        if not (build.bed.device.caches_engines and _load_cached(build, name)):
            rebuilt[name] = _build_anew(build, name, build.bed.connection)
    _open_decoder(build)
    return rebuilt


def _open_decoder(build: Build) -> None:
    if build.variant.workload.generates:
        build.bed.enter("preparing the decoder")
        with build.bed.computing():
            build.bed.connection.open_decoder(build.variant.sizes, **_spec(build, MAIN))


def _spec(build: Build, name: str) -> Fields:
    variant, source = build.variant, build.converted.engines[name]
    label = f"{variant.workload.title} {variant.precision} batch {variant.batch}"
    options = replace(variant.options, precision=variant.built_as, fast_resize=False)
    spec = spec_for(source.sha256, options, list(source.fp32_tensors), label) | {
        "fp16_tensors": list(source.fp16_tensors),
        "input_scales": dict(source.input_scales),
        "is_weight_only": _is_weight_only(variant.summary),
        "rebuild": build.number,
        "is_load_timed": build.is_load_timed,
    }
    if source.shapes is not None:
        spec |= {"shapes": source.shapes, "output_shapes": dict(variant.summary.outputs)}
    return spec | source.fields


def _is_weight_only(summary: Summary) -> bool:
    """Returns whether the source is an INT8 file that quantises none of its activations."""
    has_quantizers = any(
        layer.type in ("QuantizeLinear", "DynamicQuantizeLinear") for layer in summary.layers
    )
    return summary.stored_precision == "int8" and not has_quantizers


def _load_cached(build: Build, name: str) -> Fields | None:
    bed = build.bed
    # A build times candidate kernels, so it needs exclusive use of the GPU just as timing does.
    if not bed.connection.claim(wait=False):
        bed.enter(Stage.WAITING)
        bed.connection.claim(wait=True)
    bed.enter("loading")
    if build.variant.workload.engine:
        return None
    with bed.computing():
        return bed.connection.load(name, **_spec(build, name))


def _build_apart(build: Build, name: str) -> Fields | None:
    """Builds in another agent, if there is one, while this one holds the GPU and loads from their cache."""
    # A builder remembers its choice of kernels, which a further build of --builds is meant to make again.
    may_share = build.bed.device.caches_engines and not (build.number or build.variant.workload.engine)
    builder = build.bed.pacing.builder() if may_share else None
    if not builder:
        return None
    builder.revive()
    facts = _build_anew(build, name, builder)
    builder.release()
    return facts if _load_cached(build, name) else None


def _build_anew(build: Build, name: str, connection: Connection) -> Fields:
    bed, source, spec = build.bed, build.converted.engines[name], _spec(build, name)
    bed.enter("sending the graph")
    with bed.host.sending():
        upload = connection.store_files(source.files, source.sha256, spec["label"], bed.advance)
    bed.enter(Stage.BUILDING)
    with bed.computing(), connection.reporting(bed.advance):
        if not upload.problem:
            facts = connection.build_from(
                (), name, stored=source.sha256, external=source.files.weights_name, **spec
            )
            return facts | {"sent_bytes": upload.sent_bytes}
        # The device could not store the graph on disk, so send it with the request to build from memory.
        if source.program:
            facts = connection.build_program(source.program, name, **spec)
        else:
            facts = connection.build_from(source.files.model, name, **spec)
    sent_bytes = upload.sent_bytes + sum(map(len, source.files.model))
    return facts | {"sent_bytes": sent_bytes, "upload_problem": upload.problem}


def with_engines(result: Result, build: Build) -> Result:
    """Returns the result with the facts of the main engine, and the size and build time of all of them."""
    source, main, every = build.converted.main, build.facts[MAIN], build.facts.values()
    parts, workload = {name: _part(build, name) for name in build.facts}, build.variant.workload
    seconds = [facts["build_seconds"] for facts in every if "build_seconds" in facts]
    engine = replace(
        result.engine,
        bytes=sum(facts["bytes"] for facts in every),
        sha256=parts[MAIN].sha256,
        build_seconds=round(sum(seconds), 2) if seconds else None,
        cached=all(facts["cached"] for facts in every),
        sent_bytes=sum(facts.get("sent_bytes", 0) for facts in every),
        dla_layers=list(main.get("dla_layers", ())) or None,
        file_type=main.get("file_type"),
        source_sha256=source.sha256,
        weights_sha256=parts[MAIN].weights_sha256,
        input_scales=dict(source.input_scales) or None,
        load_options=main.get("load_options") or None,
    )
    if workload.generates:
        first_tokens = list(workload.generator.first_tokens) if workload.generator.has_encoder else None
        engine = replace(engine, parts=parts, first_tokens=first_tokens)
    result = warned(result, *_warnings(result, build))
    result = replace(result, engine=engine, threads=main.get("threads", result.threads))
    return with_layers(result, build, [ReportedLayer(**layer) for layer in main.get("layers", ())])


def _part(build: Build, name: str) -> EnginePart:
    source, facts = build.converted.engines[name], build.facts[name]
    return EnginePart(
        sha256=source.sha256 if build.variant.workload.engine else facts.get("sha256"),
        file_type=facts.get("file_type"),
        source_sha256=source.sha256,
        weights_sha256=source.files.weights_name.removesuffix(SUFFIX) or None,
        settings=json.loads(json.dumps(source.fields)),  # as it will be read back
    )


def _warnings(result: Result, build: Build) -> list[Notice]:
    variant, device, main = build.variant, build.bed.device, build.facts[MAIN]
    warnings = relayed(
        facts.get(key) for facts in build.facts.values() for key in ("upload_problem", "warning")
    )
    on_the_dla, layers = main.get("dla_layers", (0, 0))
    if on_the_dla < layers:
        warnings.append(Warn.PARTLY_ON_THE_DLA(on_the_dla=on_the_dla, layers=layers))
    threads, cores = main.get("threads", result.threads), result.device.details.get("cores")
    if result.threads and cores and result.threads > cores:
        taken = f", and the runtime took only {threads}" if threads != result.threads else ""
        warnings.append(Warn.TOO_MANY_THREADS(threads=result.threads, cores=cores, taken=taken))
    warnings += ignored_options(variant.options, device)
    is_stored_narrow = variant.summary.stored_precision in ("fp16", "bf16") and not device.is_accelerator
    if is_stored_narrow or (variant.has_half_weights and "fp16" not in device.precisions):
        warnings.append(Warn.COMPUTED_IN_FP32(precision=variant.precision))
    return warnings


def with_layers(
    result: Result, build: Build, layers: Sequence[ReportedLayer], times: Sequence[float] = ()
) -> Result:
    """Returns the result with the main engine's layers, and with their milliseconds if those are given."""
    sources = build.converted.main.names.sources(layers)
    found = [
        EngineLayer(layer.name, sources[index], layer.precision, rounded(times[index], 4) if times else None)
        for index, layer in enumerate(layers)
    ]
    return replace(result, layers=found or None)
