"""Defines a PyTorch module together with what is needed to call it: its inputs and their sizes."""

import logging
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bench.core.errors import BenchError
from bench.core.graph import Array, Shape
from bench.core.net import Input
from bench.core.seeding import seeded_inputs
from bench.frontends.card import Card
from bench.frontends.processors import Sides

BATCH = "batch"
Tensors = Mapping[str, Tensor]
# It is called with a tensor's name, the module that computed it, and the tensor.
Note = Callable[[str, str, Tensor], None]
# An export swaps a module's weights for fake ones while it runs, so one thread at a time may use PyTorch.
_LOCK = threading.RLock()
_LIBRARIES = ("site-packages", "dist-packages", str(Path(__file__).parent), "<")


@dataclass(frozen=True)
class Port:
    shape: tuple[int | str, ...]  # a name stands for the batch or for one of the network's `sizes`
    dtype: str = "float32"
    example: Array | None = None  # valid values, repeated to fill the shape; None means noise

    def tensor(self, name: str, shape: Shape, amplitude: float = 1.0) -> Tensor:
        if self.example is None:
            return torch.from_numpy(seeded_inputs({name: Input(shape, self.dtype)}, amplitude)[name])
        return torch.from_numpy(np.resize(self.example, shape).astype(self.dtype))


@dataclass(frozen=True)
class Network:
    module: nn.Module
    ports: Mapping[str, Port]
    sizes: Mapping[str, int] = field(default_factory=dict)  # the default of each named size
    call: Callable[[Any, Tensors], object] = lambda module, inputs: module(*inputs.values())
    card: Callable[[Sides | None], Card] = lambda sides: Card()  # given the sides of its pictures
    is_seeded: bool = False
    batch: int = 1  # the batch size when none is given
    has_fixed_batch: bool = False
    has_fixed_sizes: bool = False  # whether other sizes need the module to be built again
    code: str | None = ""  # what defines it beside the installed libraries; None if that cannot be known
    portable: tuple[Path, Path | None] | None = None  # the definition and weights to put in a package
    revision: str | None = None  # the commit that its files come from, if they are from the hub
    # Replaces `call` for a module whose layers cannot be hooked, and reports their tensors itself.
    call_noting: Callable[[Any, Tensors, Note], object] | None = None
    layer_types: Mapping[str, str] = field(default_factory=dict)  # for layers that are not real submodules

    def shapes(self, batch: int, sizes: Mapping[str, int]) -> dict[str, Shape]:
        known = {**self.sizes, **sizes, BATCH: batch}
        return {
            name: tuple(known[size] if isinstance(size, str) else size for size in port.shape)
            for name, port in self.ports.items()
        }

    def examples(self, shapes: Mapping[str, Shape], amplitude: float = 1.0) -> dict[str, Tensor]:
        return {name: port.tensor(name, shapes[name], amplitude) for name, port in self.ports.items()}


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Puts the module in evaluation mode, and afterwards back as its owner had it."""
    with _LOCK, torch.no_grad(), warnings.catch_warnings(action="ignore"):
        modes = {part: part.training for part in module.modules()}
        try:
            for part in modes:
                part.training = False
            yield
        finally:
            for part, mode in modes.items():
                part.training = mode


@contextmanager
def explained(problem: str, remedy: str) -> Iterator[None]:
    """Runs other people's code quietly, and turns whatever it raises into a message."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with _LOCK, redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
            yield
    except BenchError:
        raise
    except (Exception, SystemExit) as error:
        raise BenchError(f"{problem}: {cause_of(error)}. {remedy}") from None
    finally:
        logging.disable(level)


def cause_of(error: BaseException) -> str:
    """Returns the first line of the deepest cause, with the line of the user's code that led to it."""
    while error.__cause__:
        error = error.__cause__
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not any(map(frame.filename.__contains__, _LIBRARIES))]
    own = [frame for frame in own if not frame.filename.startswith(sys.base_prefix + "/lib")]
    place = f", at {Path(own[-1].filename).name}:{own[-1].lineno}" if own else ""
    return f"{type(error).__name__}: {''.join(str(error).strip().splitlines()[:1])[:300].rstrip('.')}{place}"
