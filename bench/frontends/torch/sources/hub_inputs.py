"""Describes the inputs of a model of transformers, and loads its own image processor."""

import inspect
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from bench.core.errors import BenchError
from bench.core.sizes import HEIGHT, SEQUENCE, WIDTH
from bench.frontends.base import Card
from bench.frontends.configs import card_of_model
from bench.frontends.hub import optional_config
from bench.frontends.processors import Processor, Sides, card_of_processor, card_of_timm
from bench.frontends.torch.network import BATCH, InputSpec
from bench.frontends.torch.processing import description_of

_PROCESSOR = "preprocessor_config.json"
_ALL_PROCESSORS = "processor_config.json"  # a model with a tokenizer too may keep it in here
_SEQUENCE = 128
_SAMPLES = 16_000  # a second of speech
_ONES = np.ones(1)
_USUAL_SIDE = 224


def read_processor(folder: Path, config: Any) -> Any:
    """Returns the model's image processor, or None if it has none."""
    own = optional_config(folder / _PROCESSOR)
    is_alone = (folder / _PROCESSOR).is_file() and "feature_size" not in own
    is_nested = "image_processor" in optional_config(folder / _ALL_PROCESSORS)
    if not (is_alone or is_nested):
        return None
    return transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)


def ports_of(model: Any, processor: Any, place: Path) -> tuple[dict[str, InputSpec], dict[str, int]]:
    config, takes = model.config, inspect.signature(model.forward).parameters
    main = model.main_input_name if isinstance(model.main_input_name, str) else model.main_input_name[0]
    ports, sizes = dict[str, InputSpec](), dict[str, int]()
    is_paired = hasattr(config, "vision_config") and {"input_ids", "pixel_values"} <= takes.keys()
    text = getattr(config, "text_config", config)
    if main == "input_ids" or is_paired:
        sizes[SEQUENCE] = min(_SEQUENCE, getattr(text, "max_position_embeddings", None) or _SEQUENCE)
        ports["input_ids"] = InputSpec((BATCH, SEQUENCE), "int64", np.arange(5, 106) % text.vocab_size)
        ports["attention_mask"] = InputSpec((BATCH, SEQUENCE), "int64", _ONES)
        if getattr(text, "type_vocab_size", 0) > 1:
            ports["token_type_ids"] = InputSpec((BATCH, SEQUENCE), "int64", np.zeros(1))
    if main == "pixel_values" or is_paired:
        vision = getattr(config, "vision_config", getattr(config, "encoder", config))
        sizes[HEIGHT], sizes[WIDTH] = _sides(vision, processor)
        frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
        ports["pixel_values"] = InputSpec((BATCH, *frames, getattr(vision, "num_channels", 3), HEIGHT, WIDTH))
        if processor is None or getattr(processor, "do_pad", False):
            ports["pixel_mask"] = InputSpec((BATCH, HEIGHT, WIDTH), "int64", _ONES)
    if main == "input_values":
        sizes["samples"], ports[main] = _SAMPLES, InputSpec((BATCH, "samples"))
    has_mel_sizes = hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions")
    if main == "input_features" and has_mel_sizes:
        ports[main] = InputSpec((BATCH, config.num_mel_bins, 2 * config.max_source_positions))
    if main not in ports:
        raise BenchError(
            f'{place}: its input "{main}" is of a kind that is not known. Give model.py:FUNCTION.'
        )
    if getattr(config, "is_encoder_decoder", False):
        sizes.setdefault(SEQUENCE, _SEQUENCE)
        ports["decoder_input_ids"] = InputSpec((BATCH, SEQUENCE), "int64", np.arange(5, 50))
    ports = {name: port for name, port in ports.items() if name in takes}
    return ports, {name: size for name, size in sizes.items() if any(name in p.shape for p in ports.values())}


def _sides(config: Any, processor: Any) -> Sides:
    if processor is None:
        size = getattr(config, "image_size", None) or _USUAL_SIDE
        return (size, size) if isinstance(size, int) else (size[0], size[1])
    from PIL import Image

    height, width = processor(Image.new("RGB", (640, 480)), return_tensors="pt")["pixel_values"].shape[-2:]
    return height, width


def card_of(config: Any, processor: Any, sides: Sides | None) -> Card:
    card = card_of_model(config.to_dict())
    if sides is None:
        return card
    if processor is None:
        has_one = type(config) in transformers.IMAGE_PROCESSOR_MAPPING
        usual = Processor("transformers", "", {"model_type": config.model_type})
        return replace(card, post_processor=usual if has_one else None)
    if isinstance(processor, transformers.TimmWrapperImageProcessor):
        return card_of_timm(processor.data_config, sides).over(card)
    return card_of_processor(description_of(processor), sides).over(card)
