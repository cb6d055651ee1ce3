"""Exports a decoder's step with ONNX Runtime's fused attention, which writes a fixed cache in place.

It takes the place of the attention through transformers' own interface for that. A trial run shows whether
the model fits, and which of its other steps can be fused, so no family of models is named here.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import cache_utils, masking_utils

from bench.agent.backends.decoding import CROSSED, PAST, POSITION
from bench.converters.decoders.exporting import (
    NEW,
    ROWS,
    Port,
    onnx_graph,
    set_attention,
    step_outputs,
    step_ports,
)
from bench.core.errors import BenchError
from bench.core.graph import Graph
from bench.frontends.torch.generator import Generator
from bench.frontends.torch.linear_layers import linear_layers
from bench.frontends.torch.network import evaluating, explained
from bench.frontends.torch.steps import Step

DOMAIN = "com.microsoft"
ATTENTION = "GroupQueryAttention"
_NORM = "SimplifiedLayerNormalization"
_INTERFACE = "bench_onnxruntime"
# Arguments that do not change the result of an attention, given its mask.
_HARMLESS = {"dropout", "sliding_window", "position_ids", "use_cache", "cache_position", "is_causal"}
_WIDTH_STEP, _ROTATED_WIDTH_STEP = 8, 16  # the kernel takes only heads of these multiples
_TRIAL_POSITION = 2
Table = tuple[Tensor, Tensor]  # the cosines and the sines of a rotary embedding, as positions × half a head


class _DoesNotFit(Exception):
    """The fused attention would compute something else than the model's own."""


@dataclass(frozen=True)
class _Causal:
    """Stands for a mask. A model that does more with it than hand it to the attention fails the trial."""

    window: int | None


@dataclass(frozen=True)
class _Sources:
    """The layers that give an attention's queries, keys and values, before any is rotated."""

    queries: nn.Module
    keys: nn.Module
    values: nn.Module
    table: int


class _InPlaceLayer(cache_utils.DynamicLayer):  # type: ignore[misc]
    """Passes the new keys and values on, since it is the attention that stores them."""

    def __init__(self, keys: Tensor, values: Tensor, position: Tensor, updates: list[Any]) -> None:
        super().__init__()
        self.keys, self.values, self.is_initialized = keys, values, True
        self.position, self.updates, self.is_written = position, updates, False

    def update(self, keys: Tensor, values: Tensor, *more: Any, **named: Any) -> tuple[Tensor, Tensor]:
        self.updates.append((self, keys, values))
        return keys, values

    def get_seq_length(self) -> Any:
        return self.position

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.keys.shape[2], 0


class _Attention:
    """Serves every attention of one model. In the trial it gives noise in place of a result."""

    def __init__(self, model: Any, positions: int) -> None:
        self.is_trial, self.positions = True, positions
        self.updates: list[tuple[_InPlaceLayer, Tensor, Tensor]] = []
        self.lengths: tuple[Tensor, ...] = ()  # each row's last position, and the count of all positions
        self.tables: list[Table] = []
        self.sources: dict[nn.Module, _Sources] = {}
        self._outputs: dict[nn.Module, Tensor] = {}  # of the layers that have run since the last attention
        self._noise, self._latest, self._readers = torch.Generator(), torch.zeros(0), set[nn.Module]()
        for layer in linear_layers(model).values():
            layer.register_forward_pre_hook(self._skip_reshaping)
        for module in model.modules():
            module.fused_attention = self
            if any(name.endswith("inv_freq") for name, _ in module.named_buffers(recurse=False)):
                module.register_forward_pre_hook(self._note_table, with_kwargs=True)
            elif not any(module.children()):
                module.register_forward_hook(self._note_output)

    def __call__(
        self, module: nn.Module, heads: tuple[Tensor, ...], mask: Any, settings: dict[str, Any]
    ) -> Tensor:
        queries, keys, values = heads
        scale, cap = settings.pop("scaling", None) or queries.shape[3] ** -0.5, settings.pop("softcap", None)
        others = {name for name, value in settings.items() if value is not None and value is not False}
        if others - _HARMLESS or keys.shape[3] != values.shape[3] or keys.shape[3] % _WIDTH_STEP:
            raise _DoesNotFit
        attributes = {"num_heads": queries.shape[1], "scale": float(scale)}
        if self.updates and isinstance(mask, _Causal):
            attributes |= {"kv_num_heads": keys.shape[1], "softcap": float(cap or 0)}
            output = self._over_the_cache(
                module, heads, attributes | {"local_window_size": mask.window or -1}
            )
        elif self.updates or mask is not None or cap or module.is_causal or keys.shape[1] != queries.shape[1]:
            raise _DoesNotFit
        else:
            joined = _joined(queries)
            (output,) = _operator("MultiHeadAttention", [joined, keys, values], attributes, [joined])
        self._outputs.clear()
        self._latest = torch.randn(output.shape, generator=self._noise) if self.is_trial else output
        return torch.unflatten(self._latest, 2, (queries.shape[1], queries.shape[3]))

    def _over_the_cache(
        self, module: nn.Module, heads: tuple[Tensor, ...], attributes: dict[str, Any]
    ) -> Tensor:
        layer, keys, values = self.updates.pop()
        if self.updates or layer.is_written or keys is not heads[1] or values is not heads[2]:
            raise _DoesNotFit
        if self.is_trial and (found := self._find_sources(*heads)):
            self.sources[module] = found
        table: tuple[Tensor, ...] = ()
        if own := self.sources.get(module):
            inputs = [self._outputs[source].flatten(2) for source in (own.queries, own.keys, own.values)]
            table, attributes = self.tables[own.table], attributes | {"do_rotary": 1}
        else:
            inputs = list(map(_joined, heads))
        inputs += [layer.keys, layer.values, *self.lengths, *table]
        output, layer.keys, layer.values = _operator(ATTENTION, inputs, attributes, [inputs[0], *inputs[3:5]])
        layer.is_written = True
        return output

    def _skip_reshaping(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """The interface splits an attention's output into heads, which the model only joins again."""
        if self.is_trial and torch.equal(inputs[0], self._latest):
            self._readers.add(layer)
        return (self._latest,) if layer in self._readers else inputs

    def _note_output(self, module: nn.Module, inputs: object, output: object) -> None:
        if isinstance(output, Tensor):
            self._outputs[module] = output

    def _note_table(self, module: nn.Module, inputs: tuple[Any, ...], named: dict[str, Any]) -> None:
        """Asks a rotary embedding for every position."""

        def widened(value: Any) -> Any:
            is_positions = isinstance(value, Tensor) and value.ndim == 2 and not value.is_floating_point()
            return torch.arange(self.positions)[None] if is_positions else value

        # These kinds choose their frequencies by the length of the text.
        if not self.is_trial or any(
            kind in str(getattr(module, "rope_type", "")) for kind in ("dynamic", "long")
        ):
            return
        found = module.forward(*map(widened, inputs), **{name: widened(own) for name, own in named.items()})
        if isinstance(found, tuple) and [own.shape[:-1] for own in found] == [(1, self.positions)] * 2:
            cosines, sines = (own[0, :, : own.shape[2] // 2].contiguous() for own in found)
            self.tables.append((cosines, sines))

    def _find_sources(self, queries: Tensor, keys: Tensor, values: Tensor) -> _Sources | None:
        def source(heads: Tensor, change: Callable[[Tensor], Tensor]) -> nn.Module | None:
            wanted = heads.transpose(1, 2)
            for module, output in self._outputs.items():
                is_alike = output.shape in (wanted.shape, wanted.flatten(2).shape)
                if is_alike and _are_close(change(output.reshape(wanted.shape)), wanted):
                    return module
            return None

        for index, table in enumerate(self.tables):
            if 2 * table[0].shape[1] == keys.shape[3] and keys.shape[3] % _ROTATED_WIDTH_STEP == 0:
                first, second = (source(heads, partial(_rotated, table)) for heads in (queries, keys))
                third = source(values, torch.clone)
                if first is not None and second is not None and third is not None:
                    return _Sources(first, second, third, index)
        return None


def _rotated(table: Table, heads: Tensor) -> Tensor:
    cosines, sines = (own[_TRIAL_POSITION : _TRIAL_POSITION + NEW, None] for own in table)
    first, second = heads.chunk(2, dim=3)
    return torch.cat([first * cosines - second * sines, second * cosines + first * sines], dim=3)


def _are_close(ours: Tensor, theirs: Tensor) -> bool:
    return bool((ours - theirs).norm() < 1e-6 * theirs.norm())


def _joined(heads: Tensor) -> Tensor:
    return heads.transpose(1, 2).flatten(2)


def _operator(
    name: str, inputs: list[Tensor], attributes: dict[str, Any], like: list[Tensor]
) -> Sequence[Tensor]:
    """Puts an operator in the export, with outputs in the shapes of `like`."""
    dtypes, shapes = [own.dtype for own in like], [own.shape for own in like]
    return torch.onnx.ops.symbolic_multi_out(
        f"{DOMAIN}::{name}", inputs, attributes, dtypes=dtypes, shapes=shapes, version=1
    )


def _attend(
    module: Any, queries: Tensor, keys: Tensor, values: Tensor, attention_mask: Any, **settings: Any
) -> Any:
    return module.fused_attention(module, (queries, keys, values), attention_mask, settings), None


def _mask(
    mask_function: Any, attention_mask: Any = None, local_size: int | None = None, **others: Any
) -> Any:
    if attention_mask is None and mask_function is masking_utils.bidirectional_mask_function:
        return None
    if attention_mask is None and mask_function is masking_utils.causal_mask_function:
        return _Causal(None)
    if attention_mask is not None or not local_size:
        raise _DoesNotFit
    if not torch.compiler.is_exporting():  # a size may be that of a sliding window, or that of a chunk
        first, query, keys = torch.tensor(0), torch.tensor(2 * local_size), torch.arange(2 * local_size + 2)
        if not torch.equal(mask_function(first, first, query, keys), (keys > local_size) & (keys <= query)):
            raise _DoesNotFit
    return _Causal(local_size)


transformers.AttentionInterface.register(_INTERFACE, _attend)
transformers.AttentionMaskInterface.register(_INTERFACE, _mask)


class _FusedStep(Step):
    def __init__(self, generator: Generator, model: Any, attention: _Attention) -> None:
        super().__init__(generator, model)
        self.attention = attention

    def forward(  # type: ignore[override]
        self, input_ids: Tensor, past: list[Tensor], crossed: list[Tensor], position: Tensor
    ) -> tuple[Tensor, ...]:
        total, cache = (position + input_ids.shape[1]).int(), cache_utils.DynamicCache()
        self.attention.lengths = (total - 1).expand(input_ids.shape[0]), total
        pairs = zip(past[::2], past[1::2], strict=True)
        cache.layers = [_InPlaceLayer(*pair, position, self.attention.updates) for pair in pairs]
        logits = self.last_logits(input_ids, cache, crossed)
        if not all(layer.is_written for layer in cache.layers):
            raise _DoesNotFit
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def fused_export(generator: Generator, model: Any, positions: int) -> Callable[[], Graph] | None:
    """Changes a model from `exportable`, and returns a function that exports it, or None if it does not fit.

    The graph also reads `position`, and serves a cache of up to `positions`.
    """
    set_attention(model, _INTERFACE)
    attention = _Attention(model, positions)
    step, position = _FusedStep(generator, model, attention), torch.tensor(_TRIAL_POSITION)
    ports = step_ports(generator, torch.float32) | {POSITION: Port(position, {})}
    caches: Any = ports[PAST], ports[CROSSED]
    tokens = torch.arange(ROWS * NEW).reshape(ROWS, NEW)
    try:
        with explained("the trial failed", ""), evaluating(step):
            step(tokens, *([port.example for port in own] for own in caches), position)
    except BenchError:  # the plain graph runs the model's own code, and reports any fault of that
        return None
    attention.is_trial = False

    def export() -> Graph:
        for module in model.modules():
            _fuse_if_norm(module)
        graph = onnx_graph(step, ports, step_outputs(generator), generator.place)
        for node in graph.skeleton.graph.node:
            if node.op_type == _NORM:  # ONNX Runtime has it among the standard operators
                node.domain = ""
        return graph

    return export


def _fuse_if_norm(module: Any) -> None:
    """Knows a norm by the root mean square from what it does, since each family has its own class."""
    weights = list(module.parameters())
    if len(weights) != 1 or weights[0].ndim != 1 or any(module.children()):
        return
    ones = torch.ones(1, 1, len(weights[0]))
    values = torch.randn(3, 2, len(weights[0]), generator=torch.Generator()) * torch.tensor([[1], [1e-4]])
    for epsilon in (value for value in vars(module).values() if isinstance(value, float) and value > 0):
        try:
            gain, expected = module.forward(ones * 2**20)[0, 0], module.forward(values)
        except Exception:  # it takes other arguments, so it is no such norm
            return
        if torch.allclose(nn.functional.rms_norm(values, gain.shape, gain, epsilon), expected, 1e-5, 0):
            module.gain = nn.Buffer(gain.detach())
            module.forward = partial(_norm, module, epsilon)
            return


def _norm(module: Any, epsilon: float, values: Tensor) -> Tensor:
    return _operator(_NORM, [values, module.gain], {"axis": -1, "epsilon": epsilon}, [values])[0]
