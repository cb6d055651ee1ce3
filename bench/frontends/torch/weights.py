"""Loads a module's weights from a .safetensors file."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from bench.core.errors import BenchError, counted, spell_shape
from bench.core.files import require_file
from bench.frontends.impostors import refuse_impostor
from bench.frontends.onnx.reading import MAX_WEIGHT_BYTES

CONVERT = (
    "If you trust it, load it yourself and save it with safetensors.torch.save_model(module, FILE), "
    "then give that file"
)
_WRAPPERS = ("module.", "_orig_mod.")  # what DataParallel and torch.compile put before each name


def read_weights(path: Path) -> dict[str, Tensor]:
    require_file(path, "weights file", MAX_WEIGHT_BYTES)
    if path.suffix.lower() != ".safetensors":
        raise BenchError(
            f"{path}: only .safetensors weights are read, since a pickle can run code. {CONVERT}."
        )
    refuse_impostor(path, "model")
    try:
        return dict(load_file(path))
    except (SafetensorError, OSError) as error:
        raise BenchError(
            f"{path}: it is truncated or corrupt ({error}). Save or download it again."
        ) from None


def load_weights(module: nn.Module, path: Path) -> None:
    stored, wanted = read_weights(path), module.state_dict()
    for prefix in _WRAPPERS:
        if all(name.startswith(prefix) and name not in wanted for name in stored):
            stored = {name.removeprefix(prefix): tensor for name, tensor in stored.items()}
    remedy = "Give the weights of this very network."
    for name in stored.keys() & wanted.keys():
        if stored[name].shape != wanted[name].shape:
            shapes = spell_shape(stored[name].shape), spell_shape(wanted[name].shape)
            raise BenchError(f'{path}: "{name}" is {shapes[0]}, but the module needs {shapes[1]}. {remedy}')
    filled = {wanted[name].data_ptr() for name in stored if name in wanted}  # tied weights are stored once
    missing = [
        n for n, tensor in wanted.items() if tensor.data_ptr() not in filled and tensor.is_floating_point()
    ]
    if missing:
        raise BenchError(
            f'{path}: it lacks {counted(len(missing), "tensor")}, first "{missing[0]}". {remedy}'
        )
    if unused := [name for name in stored if name not in wanted and stored[name].is_floating_point()]:
        raise BenchError(f'{path}: the module has no place for its "{unused[0]}". {remedy}')
    module.load_state_dict(stored, strict=False)
