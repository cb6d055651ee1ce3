"""Generates with PyTorch, over a cache of a fixed size. On a GPU, each step is one replay of a CUDA graph."""

from operator import attrgetter
from typing import Any, Callable, Dict, List, Mapping, Optional

import numpy as np

from ..wire import MAIN, Arrays, Fields
from .base import Engine
from .decoding import ENCODER, ENCODER_INPUT, TOKENS, Decoder, Sizes
from .pytorch_engines import CudaClock


class TorchPart(Engine):
    """A decoder's or an encoder's program, with its compiled form, which may be the same."""

    def __init__(self, module: Any, compiled: Any, facts: Fields, others_bytes: int) -> None:
        self.module, self.compiled, self.facts, self.others_bytes = module, compiled, facts, others_bytes

    def close(self) -> None:
        self.module = self.compiled = None


def pack_4_bit_weights(torch: Any, module: Any) -> None:
    """Puts 4-bit weights in this CPU's layout now, where the program would do so at every call."""
    sources = []

    def computed(node: Any) -> Any:
        if node.op == "get_attr":
            sources.append(node)
            return attrgetter(node.target)(module)
        return node.target(*torch.fx.node.map_arg(node.args, computed), **node.kwargs)

    packing = torch.ops.aten._convert_weight_to_int4pack_for_cpu.default
    packed = set()  # the names of weights, which a program may use twice
    for node in module.graph.find_nodes(op="call_function", target=packing):
        values = computed(node)
        source = sources[-1]
        if source.target not in packed:
            attrgetter(source.target)(module).data = values
            packed.add(source.target)
        node.replace_all_uses_with(source)
    if packed:
        module.graph.eliminate_dead_code()
        module.recompile()


def multiply_with_onednn(torch: Any, module: Any) -> None:
    """On an AMD CPU, PyTorch's usual product of one row in fp32 reads the weights a third more slowly."""
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default):
        values, weight, bias = (*node.args, None)[:3]
        node.target = torch.ops.mkldnn._linear_pointwise.default
        node.args = values, weight, bias, "none", [], ""
    module.recompile()


class TorchDecoder(Decoder):
    """The position and the chosen tokens are tensors too, so that no step has to wait for the host."""

    def __init__(self, torch: Any, device: str, parts: Mapping[str, Any], sizes: Sizes, spec: Fields) -> None:
        super().__init__(sizes)
        self._torch, self._device, self._main, self._encoder = torch, device, parts[MAIN], parts.get(ENCODER)
        dtype = getattr(torch, spec["cache_type"])
        self._cache = [
            torch.zeros(sizes.batch, heads, sizes.capacity, width, dtype=dtype, device=device)
            for heads, width in spec["cache_shapes"]
        ]
        self._position = torch.zeros((), dtype=torch.int64, device=device)
        self._next = torch.zeros(sizes.batch, 1, dtype=torch.int64, device=device)
        self._chosen = torch.zeros(sizes.batch, sizes.capacity + 1, dtype=torch.int64, device=device)
        self._crossed: List[Any] = []  # the encoder's keys and values
        self._prompt: Dict[str, Any] = {}
        self._first_prompt: Dict[str, Any] = {}
        self._logits: Any = None

    def set_inputs(self, inputs: Arrays) -> None:
        self._prompt = {
            name: self._torch.tensor(values, device=self._device) for name, values in inputs.items()
        }
        self._first_prompt = self._first_prompt or self._prompt

    def prefill(self) -> None:
        self._position.zero_()
        self._torch._foreach_zero_(self._cache)
        if self._encoder:
            self._crossed = [
                tensor.contiguous() for tensor in self._encoder.module(self._prompt[ENCODER_INPUT])
            ]
        self._feed(self._main.module, self._prompt[TOKENS])

    def step(self) -> None:
        # Compiling again for each length of an encoder's input would take longer than scoring it.
        self._feed(self._main.compiled if self._is_as_first(ENCODER_INPUT) else self._main.module, self._next)

    def force(self, tokens: Any) -> None:
        self._next.copy_(self._torch.from_numpy(tokens[:, None]))

    def logits(self) -> Any:
        return np.array(self._logits.cpu().numpy())

    def tokens(self) -> Any:
        return np.array(
            self._chosen[:, self._prompt[TOKENS].shape[1] : int(self._position) + 1].cpu().numpy()
        )

    def _is_as_first(self, name: str) -> bool:
        return name not in self._prompt or self._prompt[name].shape == self._first_prompt[name].shape

    def _feed(self, module: Any, tokens: Any) -> None:
        self._logits = module(tokens, self._position, self._cache, self._crossed)
        self._position += tokens.shape[1]
        self._torch.argmax(self._logits, dim=1, keepdim=True, out=self._next)
        self._chosen.index_copy_(1, self._position[None], self._next)


class TorchCudaDecoder(CudaClock, TorchDecoder):
    """Captures the prefill and the step for the shapes of its first prompt, which is the timed one."""

    def __init__(
        self, torch: Any, parts: Mapping[str, Any], sizes: Sizes, spec: Fields, wants_graph: bool
    ) -> None:
        TorchDecoder.__init__(self, torch, "cuda:0", parts, sizes, spec)
        self._cuda, self._events, self._wants_graph = torch.cuda, [], wants_graph
        self._others_bytes = min(part.others_bytes for part in parts.values() if isinstance(part, TorchPart))
        self._replay_prefill: Optional[Callable[[], None]] = None
        self._replay_step: Optional[Callable[[], None]] = None
        self._captured_crossed: List[Any] = []
        self._memory_bytes = 0

    def set_inputs(self, inputs: Arrays) -> None:
        is_first = not self._first_prompt
        super().set_inputs(inputs)
        if is_first:
            self._warm_up()
        for name in filter(self._is_as_first, inputs):
            self._first_prompt[name].copy_(self._prompt[name])

    def prefill(self) -> None:
        if self._replay_prefill and all(map(self._is_as_first, self._prompt)):
            self._replay_prefill()
            return
        super().prefill()
        if self._is_as_first(ENCODER_INPUT):  # the captured step reads them from where it found them
            for captured, tensor in zip(self._captured_crossed, self._crossed):
                captured.copy_(tensor)

    def step(self) -> None:
        if self._replay_step and self._is_as_first(ENCODER_INPUT):
            self._replay_step()
        else:
            super().step()

    def memory_bytes(self) -> int:
        return self._memory_bytes

    def close(self) -> None:
        self.wait()
        cuda = self._cuda
        vars(self).clear()
        cuda.empty_cache()

    def _warm_up(self) -> None:
        def once() -> None:
            self.prefill()
            self.step()

        once()  # compiles, which takes memory that the loop does not need
        self._cuda.reset_peak_memory_stats()
        can_capture = self.runs_without_waiting(once)
        self._memory_bytes = self._cuda.max_memory_allocated() - self._others_bytes
        if self._wants_graph and can_capture:
            self._replay_prefill, self._replay_step = self._captured(self.prefill), self._captured(self.step)
            self._captured_crossed, self.method = self._crossed, "cuda-events, graph replay"

    def _captured(self, work: Callable[[], None]) -> Callable[[], None]:
        graph = self._cuda.CUDAGraph()
        with self._cuda.graph(graph, stream=self._cuda.current_stream()):
            work()
        logits = self._logits

        def replay() -> None:
            graph.replay()
            self._logits = logits

        return replay
