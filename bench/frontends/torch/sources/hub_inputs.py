"""Describes the inputs of a model of transformers, and loads its own image processor."""

import inspect
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from bench.core.errors import BenchError
from bench.core.graph import Array
from bench.core.sizes import HEIGHT, SEQUENCE, WIDTH
from bench.frontends.card import Card
from bench.frontends.configs import card_of_model, read_config
from bench.frontends.processors import Sides, of_processor
from bench.frontends.torch.network import BATCH, Port

PROCESSOR = "preprocessor_config.json"
_SEQUENCE = 128
_SAMPLES = 16_000  # a second of speech
_ONES = np.ones(1)
_USUAL_SIDE = 224


def read_processor(folder: Path, config: Any) -> Any:
    """Returns the model's image processor, or None if it has none."""
    if not (folder / PROCESSOR).is_file() or "feature_size" in read_config(folder / PROCESSOR):
        return None
    return transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)


def ports_of(model: Any, processor: Any, place: Path) -> tuple[dict[str, Port], dict[str, int]]:
    config, takes = model.config, inspect.signature(model.forward).parameters
    main = model.main_input_name if isinstance(model.main_input_name, str) else model.main_input_name[0]
    ports, sizes = dict[str, Port](), dict[str, int]()
    is_paired = hasattr(config, "vision_config") and {"input_ids", "pixel_values"} <= takes.keys()
    text = getattr(config, "text_config", config)
    if main == "input_ids" or is_paired:
        sizes[SEQUENCE] = min(_SEQUENCE, getattr(text, "max_position_embeddings", None) or _SEQUENCE)
        ports["input_ids"] = Port((BATCH, SEQUENCE), "int64", np.arange(5, 106) % text.vocab_size)
        ports["attention_mask"] = Port((BATCH, SEQUENCE), "int64", _ONES)
        if getattr(text, "type_vocab_size", 0) > 1:
            ports["token_type_ids"] = Port((BATCH, SEQUENCE), "int64", np.zeros(1))
    if main == "pixel_values" or is_paired:
        vision = getattr(config, "vision_config", getattr(config, "encoder", config))
        sizes[HEIGHT], sizes[WIDTH] = _sides(vision, processor)
        frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
        ports["pixel_values"] = Port((BATCH, *frames, getattr(vision, "num_channels", 3), HEIGHT, WIDTH))
        if processor is None or getattr(processor, "do_pad", False):
            ports["pixel_mask"] = Port((BATCH, HEIGHT, WIDTH), "int64", _ONES)
    if main == "input_values":
        sizes["samples"], ports[main] = _SAMPLES, Port((BATCH, "samples"))
    if (
        main == "input_features"
        and hasattr(config, "num_mel_bins")
        and hasattr(config, "max_source_positions")
    ):
        ports[main] = Port((BATCH, config.num_mel_bins, 2 * config.max_source_positions))
    if main not in ports:
        raise BenchError(
            f'{place}: its input "{main}" is of a kind that is not known. Give model.py:FUNCTION.'
        )
    if getattr(config, "is_encoder_decoder", False):
        sizes.setdefault(SEQUENCE, _SEQUENCE)
        ports["decoder_input_ids"] = Port((BATCH, SEQUENCE), "int64", np.arange(5, 50))
    ports = {name: port for name, port in ports.items() if name in takes}
    return ports, {name: size for name, size in sizes.items() if any(name in p.shape for p in ports.values())}


def _sides(config: Any, processor: Any) -> Sides:
    if processor is None:
        size = getattr(config, "image_size", None) or _USUAL_SIDE
        return (size, size) if isinstance(size, int) else (size[0], size[1])
    from PIL import Image

    height, width = _prepared(processor, Image.new("RGB", (640, 480))).shape[-2:]
    return height, width


def _prepared(processor: Any, picture: Any) -> Array:
    return np.asarray(processor(picture, return_tensors="pt")["pixel_values"][0])


def card_of(config: Any, processor: Any, sides: Sides | None) -> Card:
    card = card_of_model(config.to_dict())
    if processor is None or sides is None:
        return card
    fields = of_processor(processor.to_dict(), sides)
    is_as_published = sides == _sides(config, processor) and fields["resize"] != "fit"
    return replace(
        card,
        preprocessing=fields,
        prepare=(lambda picture: _prepared(processor, picture)) if is_as_published else None,
        skips_label_zero=bool(getattr(processor, "do_reduce_labels", False)),
    )
