"""Counts what a call to PyTorch's operators computes and moves."""

import importlib
import re
from typing import Any, Callable, Dict, Iterable, List, Optional, Tuple

from ..wire import Fields

CONVOLUTION, DEPTHWISE, PRODUCT, ATTENTION = "Conv", "DepthwiseConv", "MatMul", "Attention"
_PRECISIONS = {  # the narrowest first, since a narrow kernel may keep its statistics in fp32
    "torch.float16": "fp16",
    "torch.bfloat16": "bf16",
    "torch.float32": "fp32",
}
_GATHERS = ("embedding", "index", "_unsafe_index", "index_select", "gather", "take")
_WRITES_ONLY = re.compile(r"(copy|fill|zero)_|new_\w+|\w+_like")  # these do not read their first tensor
_HAS_NO_FORMULA = re.compile(r"rnn|lstm|gru|attention|transformer|conv|linear(?!\dd)|mv$|dot$|mm$")


def tensors_in(value: Any) -> List[Any]:
    if isinstance(value, (list, tuple)):
        return [tensor for part in value for tensor in tensors_in(part)]
    return [value] if hasattr(value, "element_size") else []


def bytes_of(tensor: Any) -> int:
    """A tensor that is broadcast, or whose windows overlap, has fewer values in memory than it shows."""
    count = tensor.numel()
    if count and not tensor.is_mkldnn:
        axes = list(zip(tensor.shape, tensor.stride()))
        for size, stride in axes:
            count //= 1 if stride else size
        count = min(count, 1 + sum((size - 1) * stride for size, stride in axes))
    return int(count * tensor.element_size())


def precision_of(tensors: Iterable[Any]) -> Optional[str]:
    types = {str(tensor.dtype) for tensor in tensors}
    return next((word for name, word in _PRECISIONS.items() if name in types), None)


def counted(call: Callable[[], Any]) -> Tuple[Any, Fields]:
    """Makes the call, and returns its result with the figures of all the operators that it ran."""
    found: List[Fields] = []
    base: Any = importlib.import_module("torch.utils._python_dispatch").TorchDispatchMode

    class Counter(base):  # type: ignore[misc]
        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = operator(*args, **(kwargs or {}))
            found.append(_figures(operator, args, kwargs or {}, result))
            return result

    try:
        with Counter():
            result = call()
    except Exception:  # such as torch.cond, which no mode can look into, or a sparse tensor
        return call(), {}
    whole = dict(max(found, key=lambda own: (own.get("macs") or 0, own["bytes"]), default={}))
    for key in ("macs", "needed_macs", "bytes"):
        parts = [own.get(key, own.get("macs", 0)) for own in found]
        whole[key] = None if None in parts else sum(parts)
    return result, whole


def _figures(operator: Any, args: Any, kwargs: Dict[str, Any], result: Any) -> Fields:
    name, schema = operator.overloadpacket.__name__, operator._schema
    given = dict(zip((argument.name for argument in schema.arguments), args), **kwargs)
    given.pop("MKL_W", None)  # the same weights as ORI_W, in a buffer with room to spare
    reads = tensors_in([value for key, value in given.items() if key != "out"])
    writes = tensors_in(result)
    if _moves_nothing(operator, reads, writes):
        return {"bytes": 0}
    written = sum(map(bytes_of, writes))
    # A tensor that is given twice is read once.
    sizes = list({_place_of(tensor): bytes_of(tensor) for tensor in reads}.values())
    if sizes and name in _GATHERS:
        sizes[0] = min(sizes[0], written)
    elif sizes and _WRITES_ONLY.fullmatch(name):
        sizes[0] = 0
    figures = {"bytes": sum(sizes) + written, "precision": precision_of(reads) or precision_of(writes)}
    if "convolution" in name and "groups" in given:
        own, unread = _convolution(name, given, writes[0])
        return dict(figures, bytes=sum(sizes) + written - unread, **own)
    return dict(figures, **_product(operator, given, args, kwargs, result))


def _moves_nothing(operator: Any, reads: List[Any], writes: List[Any]) -> bool:
    if "empty" in operator.__name__ or any(tag.name == "inplace_view" for tag in operator.tags):
        return True
    if operator._schema.is_mutable or any(tensor.is_mkldnn for tensor in (*reads, *writes)):
        return False
    buffers = {tensor.untyped_storage().data_ptr() for tensor in reads}
    return all(tensor.untyped_storage().data_ptr() in buffers for tensor in writes)


def _place_of(tensor: Any) -> Any:
    return id(tensor) if tensor.is_mkldnn else (tensor.data_ptr(), tensor.numel())


def _formulas() -> Any:
    return importlib.import_module("torch.utils.flop_counter")


def _convolution(name: str, given: Dict[str, Any], output: Any) -> Tuple[Fields, int]:
    """Returns its figures, and the bytes of its input that its strides skip. oneDNN has other names."""
    values, weight = (given[key] for key in (("X", "W") if "X" in given else ("input", "weight")))
    is_transposed = bool(given.get("transposed") or "transpose" in name)
    shapes = (list(tensor.shape) for tensor in (values, weight, output))
    macs = _formulas().conv_flop_count(*shapes, transposed=is_transposed) // 2
    is_depthwise = 1 < given["groups"] == values.shape[1]
    needed = read = 1.0
    for axis in range(0 if is_transposed else weight.dim() - 2):
        size, window, count = (tensor.shape[2 + axis] for tensor in (values, weight, output))
        # A setting may have one value for all the axes.
        stride, padding, dilation = (
            given[key][axis % len(given[key])] for key in ("stride", "padding", "dilation")
        )
        taps = [place * stride - padding + tap * dilation for place in range(count) for tap in range(window)]
        inside = [tap for tap in taps if 0 <= tap < size]
        needed *= len(inside) / len(taps)
        read *= len(set(inside)) / size
    figures = {"type": DEPTHWISE if is_depthwise else CONVOLUTION, "macs": macs}
    return dict(figures, needed_macs=round(macs * needed)), round(bytes_of(values) * (1 - read))


def _product(operator: Any, given: Dict[str, Any], args: Any, kwargs: Dict[str, Any], result: Any) -> Fields:
    name, formulas = operator.overloadpacket.__name__, _formulas()
    if name.startswith("_scaled_dot_product"):
        macs = formulas.sdpa_flop_count(*(given[key].shape for key in ("query", "key", "value"))) // 2
        return {"type": ATTENTION, "macs": macs, "needed_macs": macs // 2 if given.get("is_causal") else macs}
    if name in ("_mkl_linear", "_linear_pointwise"):
        return {"type": PRODUCT, "macs": result.numel() * given["X"].shape[-1]}
    if name == "_addmm_activation":
        return {"type": PRODUCT, "macs": result.numel() * given["mat1"].shape[-1]}
    if name.endswith("mm") and operator.overloadpacket in formulas.flop_registry:
        formula = formulas.flop_registry[operator.overloadpacket]
        return {"type": PRODUCT, "macs": formula(*args, out_val=result, **kwargs) // 2}
    return {"macs": None if _HAS_NO_FORMULA.search(name) else 0}
