"""Runs a model on text, and records what each linear layer reads, so that its weights can be fitted."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.agent.backends.decoding import TOKENS
from bench.agent.hardware import release_freed_memory
from bench.core.errors import BenchError
from bench.core.progress import Progress
from bench.frontends.tokenizing import LOCK
from bench.frontends.torch.generator import Generator
from bench.frontends.torch.linear_layers import linear_layers, matrix_of
from bench.frontends.torch.network import evaluating, explained
from bench.inputs import CALIBRATION_TEXT

Batch = Mapping[str, Tensor]
_ROWS, _LENGTH, _GIVEN = 48, 96, 24  # each row has _GIVEN tokens of the text, and the model writes the rest
_BATCH_ROWS = 4
_RELEASE_STEPS = 8  # a growing cache leaves holes in the heap that add up to more than the weights
_CHOICES = 200  # the likeliest tokens, from which each is drawn
# A few positions have activations that are a thousand times the others', and would be all that is fitted.
_MOST_ENERGY = 10  # times the median's
_MIN_ROUND_VALUES = 2**26


def calibration_batches(generator: Generator, progress: Progress) -> list[dict[str, Tensor]]:
    """Returns the model's inputs: pieces of bench's text, each with what the model itself writes after it.

    A layer has more inputs than that text has tokens, so the text alone would be learnt by heart.
    """
    tokenizer, length = generator.read_tokenizer(), min(_LENGTH, generator.context or _LENGTH)
    with LOCK:
        text = tokenizer(CALIBRATION_TEXT.read_text("utf-8"), add_special_tokens=False, verbose=False)[TOKENS]
        marks = tokenizer("a")[TOKENS]
    remedy = "Try --option scheme=nearest."
    if not text:
        raise BenchError(
            f"{generator.place}: its tokenizer finds no token in a text to fit weights to. {remedy}"
        )
    if generator.encoder_input:
        return _transcripts(generator, text, length)
    given = length if generator.has_encoder else min(_GIVEN, length // 2)
    rows = np.take(text, np.arange(_ROWS)[:, None] * len(text) // _ROWS + np.arange(given), mode="wrap")
    for end in (0, -1) if generator.has_encoder else (0,):
        if marks and marks[end] in tokenizer.all_special_ids:
            rows[:, end] = marks[end]
    with (
        explained(f"{generator.place}: PyTorch cannot generate with it", remedy),
        evaluating(generator.model),
    ):
        inputs = _continued(generator, torch.from_numpy(rows), length, progress)
    release_freed_memory()
    starts = range(0, _ROWS, _BATCH_ROWS)
    return [{name: own[start : start + _BATCH_ROWS] for name, own in inputs.items()} for start in starts]


def _transcripts(generator: Generator, text: list[int], length: int) -> list[dict[str, Tensor]]:
    """No sound ships with bench, so a model that hears is given the text as the transcript of noise."""
    assert generator.encoder_input
    first, random = generator.first_tokens, torch.Generator().manual_seed(0)
    count = max(1, length - len(first))
    return [
        {
            generator.model.main_input_name: torch.rand(generator.encoder_input.shape, generator=random)
            - 0.5,
            "decoder_input_ids": torch.tensor([first + text[start : start + count]]),
        }
        for start in range(0, len(text), count)
    ]


def _continued(generator: Generator, rows: Tensor, length: int, progress: Progress) -> dict[str, Tensor]:
    model, random, name = generator.model, torch.Generator().manual_seed(0), TOKENS
    tokens, more, cache = rows, dict[str, Any](), None
    if generator.has_encoder:
        name, more = "decoder_input_ids", {"encoder_outputs": model.get_encoder()(rows)}
        tokens = torch.tensor(generator.first_tokens).repeat(len(rows), 1)
    if model._supports_logits_to_keep():
        more["logits_to_keep"] = 1
    new = tokens
    while tokens.shape[1] < length:
        progress(tokens.shape[1], length)
        if tokens.shape[1] % _RELEASE_STEPS == 0:
            release_freed_memory()
        found = model(**{name: new}, **more, past_key_values=cache, use_cache=True)
        logits, cache = found.logits[:, -1], found.past_key_values
        logits[:, generator.end_tokens] = -torch.inf
        best = logits.topk(min(_CHOICES, logits.shape[1]))
        new = best.indices.gather(1, torch.multinomial(best.values.softmax(1), 1, generator=random))
        tokens = torch.cat([tokens, new], dim=1)
    return {TOKENS: rows, name: tokens}


def sibling_layers(model: Any, batch: Batch) -> list[list[str]]:
    """Returns the paths of the linear layers that run, in groups that read the same tensors."""
    read = defaultdict[str, list[Tensor]](list)
    with ExitStack() as hooks:
        for path, layer in linear_layers(model).items():
            note = partial(lambda path, _, inputs: read[path].append(inputs[0]), path)
            hooks.enter_context(layer.register_forward_pre_hook(note))
        short = {name: rows if rows.is_floating_point() else rows[:1, :2] for name, rows in batch.items()}
        model(**short, use_cache=False)
    groups = defaultdict(list)
    for path, tensors in read.items():
        groups[tuple(map(id, tensors))].append(path)
    return list(groups.values())


def input_products(
    model: Any, groups: Sequence[list[str]], batches: Sequence[Batch], progress: Progress
) -> Iterator[tuple[list[str], Tensor]]:
    """Yields each group of layers with the sum of x xᵀ over its inputs x.

    Together these are as large as the weights, so a large model is run again for each share of them.
    """
    layers, waiting = linear_layers(model), list(groups)
    room = max(_MIN_ROUND_VALUES, sum(parameter.numel() for parameter in model.parameters()) // 2)
    while waiting:
        sums = list[tuple[list[str], Tensor]]()
        with ExitStack() as hooks:
            while waiting and sum(products.numel() for _, products in sums) < room:
                layer = layers[waiting[0][0]]
                products = torch.zeros(matrix_of(layer).shape[1], matrix_of(layer).shape[1])
                hooks.enter_context(layer.register_forward_pre_hook(partial(_add, products)))
                sums.append((waiting.pop(0), products))
            for index, batch in enumerate(batches):
                progress(index, len(batches))
                model(**batch, use_cache=False)
        while sums:
            yield sums.pop(0)
        release_freed_memory()


def _add(products: Tensor, layer: object, inputs: tuple[Tensor, ...]) -> None:
    rows = inputs[0].reshape(-1, len(products))
    energy = rows.square().sum(1, keepdim=True)
    if len(rows):
        rows = rows * (_MOST_ENERGY * energy.median() / energy).nan_to_num(1).clamp(max=1).sqrt()
        products.addmm_(rows.T, rows)
