"""Rules for LSTM and RNN layers, which are unrolled in time.

Their blobs are time step × stream × features.
"""

import math

from bench.frontends.caffe.scope import Role, Rule, Scope, Tensor
from bench.frontends.caffe.text import NetError

STATE_COUNTS = {"LSTM": 2, "RNN": 1}
MAX_STEPS = 1000


def _weights(scope: Scope, outputs: int, inputs: int, bias: bool) -> list[Tensor]:
    weights = scope.learned((outputs, inputs), Role.WEIGHT, inputs)
    return [weights, scope.learned((outputs,), Role.SHIFT)] if bias else [weights]


def _project(scope: Scope, x: Tensor, weights: list[Tensor]) -> Tensor:
    outputs, inputs = weights[0].shape
    rows = math.prod(x.shape) // inputs
    scope.macs += rows * inputs * outputs
    return scope.op("Gemm", scope.reshape(x, (rows, inputs)), *weights, transB=1, shape=(rows, outputs))


def _lstm_step(scope: Scope, cell: Tensor, gates: Tensor, goes_on: Tensor) -> tuple[Tensor, Tensor]:
    """Computes one LSTM time step, and returns the new output and cell state."""
    width = cell.shape[1]
    admit, keep, show, news = (
        scope.op(squash, scope.window(gates, (0, index * width), cell.shape))
        for index, squash in enumerate(("Sigmoid", "Sigmoid", "Sigmoid", "Tanh"))
    )
    kept = scope.op("Mul", scope.op("Mul", keep, goes_on), cell)
    cell = scope.op("Add", kept, scope.op("Mul", admit, news))
    return scope.op("Mul", show, scope.op("Tanh", cell)), cell


@Rule("LSTMUnit", bottoms=(3, 3))
def lstm_unit(scope: Scope) -> list[Tensor]:
    scope.require_axes(3)
    (cell, gates, goes_on), (_, streams, width) = scope.bottoms, scope.x.shape
    if (cell.shape[0], gates.shape, goes_on.shape) != (1, (1, streams, 4 * width), (1, streams)):
        raise NetError("its bottoms must be 1×N×D, 1×N×4D and 1×N. Check their order and sizes.")
    scope.builder.mark_indices(goes_on, 2)
    tables = [scope.reshape(bottom, (streams, math.prod(bottom.shape[2:]))) for bottom in scope.bottoms]
    output, new_cell = _lstm_step(scope, *tables)
    return [scope.reshape(new_cell, cell.shape), scope.reshape(output, cell.shape)]


def _split_bottoms(scope: Scope, width: int) -> tuple[Tensor | None, list[Tensor]]:
    """Returns the static input (the same at every time step), if there is one, and the initial states."""
    streams, count, rest = scope.x.shape[1], STATE_COUNTS[scope.layer.type], scope.bottoms[2:]
    if scope.options.flag("expose_hidden", False):
        rest, given = rest[:-count], rest[-count:]
        if [state.shape for state in given] != [(1, streams, width)] * count:
            raise NetError(f"with expose_hidden, its last {count} bottoms must each be 1×{streams}×{width}.")
        states = [scope.reshape(state, (streams, width)) for state in given]
    else:
        # Start every inference from zeros, whereas Caffe would keep the previous inference's state.
        states = [scope.filled((streams, width), 0)] * count
    if len(rest) > 1 or (rest and rest[0].shape[:1] != (streams,)):
        raise NetError(f"after its two sequences it takes at most one bottom, of {streams} rows.")
    return (rest[0] if rest else None), states


@Rule("LSTM", "recurrent_param", "num_output expose_hidden debug_info", bottoms=(2, 5))
@Rule("RNN", "recurrent_param", "num_output expose_hidden debug_info", bottoms=(2, 4))
def recurrent(scope: Scope) -> list[Tensor]:
    x, markers = scope.bottoms[:2]
    if len(x.shape) < 2 or markers.shape != x.shape[:2]:
        raise NetError(f"{scope.describe()} and {scope.describe(1)}, but they must be T×N×... and T×N.")
    (steps, streams), width = markers.shape, scope.options.integer("num_output", minimum=1)
    if steps > MAX_STEPS:
        raise NetError(f"its {steps:,} time steps pass the limit of {MAX_STEPS:,}. Use a shorter sequence.")
    scope.builder.mark_indices(markers, 2)
    static, states = _split_bottoms(scope, width)
    is_lstm = scope.layer.type == "LSTM"
    gate_count = 4 * width if is_lstm else width

    from_input = _project(scope, x, _weights(scope, gate_count, math.prod(x.shape[2:]), bias=True))
    if static:
        static = _project(scope, static, _weights(scope, gate_count, math.prod(static.shape[1:]), bias=False))
    feedback = _weights(scope, gate_count, width, bias=False)
    markers, history = scope.reshape(markers, (steps * streams, 1)), []
    for first_row in range(0, steps * streams, streams):
        goes_on = scope.window(markers, (first_row, 0), (streams, 1))
        gates = _project(scope, scope.op("Mul", states[0], goes_on), feedback)
        gates = scope.op("Add", gates, scope.window(from_input, (first_row, 0), gates.shape))
        gates = scope.op("Add", gates, static) if static else gates
        states = list(_lstm_step(scope, states[1], gates, goes_on)) if is_lstm else [scope.op("Tanh", gates)]
        history.append(states[0])

    y = scope.concat(history, 0)
    if not is_lstm:
        y = scope.op("Tanh", _project(scope, y, _weights(scope, width, width, bias=True)))
    tops = [scope.reshape(y, (steps, streams, width))]
    if scope.options.flag("expose_hidden", False):
        tops += [scope.reshape(state, (1, streams, width)) for state in states]
    return tops
