"""Gets a cell's engine ready on its device: from the cache, or by sending the graph and building it."""

from dataclasses import replace

from bench.agent.wire import Fields
from bench.core.external import SUFFIX
from bench.core.net import Summary
from bench.devices.connection import Connection, recipe_for
from bench.devices.replies import Layer
from bench.running import outcome
from bench.running.attempt import Attempt
from bench.running.layers import with_layers
from bench.running.shipment import Shipment
from bench.running.stages import Stage


def build(attempt: Attempt, shipment: Shipment, rebuild: int = 0) -> None:
    recipe = _recipe(attempt, shipment) | {"rebuild": rebuild}
    facts, sent = _load_cached(attempt, recipe), 0
    if not facts and attempt.found.caches_engines and (builder := attempt.pacing.builder()):
        facts, sent = _build_apart(attempt, builder, shipment, recipe)
    if not facts:
        facts, sent = _build_anew(attempt, shipment, recipe)
        # Reload in a new process, since engines can run slower where TensorRT has built (5% if small).
        if attempt.found.caches_engines and not facts.get("warning") and shipment.shapes is None:
            with attempt.computing():
                attempt.connection.renew()
            if not _load_cached(attempt, recipe):
                facts, _ = _build_anew(attempt, shipment, recipe)
    layers = [Layer(**layer) for layer in facts.get("layers", ())]
    if shipment.shapes is not None:
        facts["sha256"] = shipment.sha256
    result = outcome.built(attempt.result, facts, sent)
    engine = replace(
        result.engine,
        source_sha256=shipment.sha256,
        weights_sha256=shipment.weights_name.removesuffix(SUFFIX) or None,
        input_scales=dict(shipment.input_scales) or None,
        load_options=facts.get("load_options") or None,
    )
    attempt.result = with_layers(replace(result, engine=engine), shipment.names, layers)


def reopen(attempt: Attempt, shipment: Shipment, rebuild: int = 0) -> None:
    """Opens the same engine in a fresh process. A runtime that does not cache engines builds it again."""
    with attempt.computing():
        attempt.connection.renew()
    recipe = _recipe(attempt, shipment) | {"rebuild": rebuild}
    with attempt.computing():
        is_loaded = attempt.found.caches_engines and _load(attempt, recipe)
    if not is_loaded:
        _build_anew(attempt, shipment, recipe)


def _recipe(attempt: Attempt, shipment: Shipment) -> Fields:
    cell = attempt.cell
    label = f"{cell.workload.title} {cell.precision} batch {cell.batch}"
    options = replace(cell.options, precision=cell.built_as)
    recipe = recipe_for(shipment.sha256, options, shipment.fp32_tensors, label)
    recipe |= {"input_scales": dict(shipment.input_scales), "is_weight_only": _is_weight_only(cell.summary)}
    if shipment.shapes is not None:
        recipe |= {"shapes": shipment.shapes, "output_shapes": dict(cell.summary.outputs)}
    return recipe


def _is_weight_only(summary: Summary) -> bool:
    """Returns whether the source is an INT8 file that quantises none of its activations."""
    quantizers = ("QuantizeLinear", "DynamicQuantizeLinear")
    return summary.stored_precision == "int8" and not any(
        layer.type in quantizers for layer in summary.layers
    )


def _load(attempt: Attempt, recipe: Fields) -> Fields | None:
    return None if "shapes" in recipe else attempt.connection.load(**recipe)


def _load_cached(attempt: Attempt, recipe: Fields) -> Fields | None:
    connection = attempt.connection
    # A build times candidate kernels, so it needs exclusive use of the GPU just as timing does.
    if not connection.claim(wait=False):
        attempt.enter(Stage.WAITING)
        connection.claim(wait=True)
    attempt.enter("loading")
    with attempt.computing():
        return _load(attempt, recipe)


def _build_apart(
    attempt: Attempt, builder: Connection, shipment: Shipment, recipe: Fields
) -> tuple[Fields | None, int]:
    """Builds in another agent, while this one holds the GPU, and loads the engine from their cache."""
    builder.revive()
    facts, sent = _build_anew(attempt, shipment, recipe, builder)
    builder.release()
    return facts if _load_cached(attempt, recipe) else None, sent


def _build_anew(
    attempt: Attempt, shipment: Shipment, recipe: Fields, builder: Connection | None = None
) -> tuple[Fields, int]:
    connection = builder or attempt.connection
    attempt.enter("sending the graph")
    with attempt.host.sending():
        upload = connection.store_files(shipment.files, shipment.sha256, recipe["label"], attempt.advance)
    attempt.warn(upload.problem)
    attempt.enter(Stage.BUILDING)
    with attempt.computing(), connection.reporting(attempt.advance):
        if not upload.problem:
            stored = {"stored": shipment.sha256, "external": shipment.weights_name}
            return connection.build_from((), **stored, **recipe), upload.sent_bytes
        # The device could not store the graph on disk, so send it with the request to build from memory.
        sent = upload.sent_bytes + sum(map(len, shipment.chunks))
        if shipment.program:
            return connection.build_program(shipment.program, **recipe), sent
        return connection.build_from(shipment.chunks, **recipe), sent
