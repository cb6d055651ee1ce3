"""Loads a model of transformers, from the hub or a saved folder. It never runs a model's own code."""

import copy
import inspect
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from bench.agent.hardware import memory_bytes
from bench.core.errors import BenchError
from bench.core.net import Input
from bench.core.sizes import HEIGHT, SEQUENCE, WIDTH
from bench.frontends import hub
from bench.frontends.base import Card, Source
from bench.frontends.configs import card_of_model
from bench.frontends.processors import Fields, Processor, Sides, card_of_processor, card_of_timm
from bench.frontends.tokenizing import Tokenizer, read_tokenizer
from bench.frontends.torch.generator import Generator
from bench.frontends.torch.naming import CONFIG, Name
from bench.frontends.torch.network import BATCH, InputSpec, Network, Tensors
from bench.frontends.torch.processing import description_of
from bench.frontends.torch.seeded import with_seeded_weights
from bench.frontends.torch.sources import sentences
from bench.frontends.torch.speech import PlainMasking, read_generation_settings, speech_of
from bench.frontends.torch.weights import find_weights, note_loaded, require_match

_PROCESSOR = "preprocessor_config.json"
_ALL_PROCESSORS = "processor_config.json"  # a model with a tokenizer too may keep it in here
_SEQUENCE = 128
_SAMPLES = 16_000  # a second of speech
_ONES = np.ones(1)
_USUAL_SIDE = 224
_ANY_WEIGHTS = ("model.safetensors*", "model-*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt")
# Plain attention exports as the matrix products and softmax that TensorRT fuses.
_OPTIONS: dict[str, Any] = {"attn_implementation": "eager", "dtype": torch.float32}
_HEAD_OUTPUTS = ("logits", "pred_boxes", "pred_masks")
_COPIES_IN_MEMORY = 3


def read_processor(folder: Path, config: Any) -> Any:
    """Returns the model's image processor, or None if it has none."""
    own = hub.optional_config(folder / _PROCESSOR)
    is_alone = (folder / _PROCESSOR).is_file() and "feature_size" not in own
    is_nested = "image_processor" in hub.optional_config(folder / _ALL_PROCESSORS)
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
        sizes.setdefault(SEQUENCE, min(_SEQUENCE, getattr(config, "max_target_positions", None) or _SEQUENCE))
        ports["decoder_input_ids"] = InputSpec((BATCH, SEQUENCE), "int64", np.arange(5, 50))
    ports = {name: port for name, port in ports.items() if name in takes}
    return ports, {name: size for name, size in sizes.items() if any(name in p.shape for p in ports.values())}


def _sides(config: Any, processor: Any) -> Sides:
    if processor is None:
        size = getattr(config, "image_size", None) or _USUAL_SIDE
        return (size, size) if isinstance(size, int) else (size[0], size[1])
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


def fetch(name: Name, source: Source) -> Path:
    folder, _ = _folder_of(name, replace(source, is_trained=True))
    _weights_in(folder, source)
    return folder


def load(name: Name, source: Source) -> Network:
    folder, revision = _folder_of(name, source)
    if name.file and folder != name.file.parent:  # the package says which network the weights go into
        source = replace(source, weights=source.weights or _weights_in(folder, source))
        folder = name.file.parent
    settings = hub.read_config(folder / CONFIG)
    # A folder's own weights are used as an ONNX file's are. One that has only a configuration is seeded.
    has_weights = name.kind == "folder" and any(any(folder.glob(pattern)) for pattern in _ANY_WEIGHTS)
    is_trained = not source.weights and (source.is_trained or (has_weights and not source.is_seeded))
    weights = _weights_in(folder, source) if is_trained else source.weights
    if "pretrained_cfg" in settings and "architecture" in settings:
        network = _of_timm(settings, weights, source)
    else:
        network = _of_transformers(folder, settings, weights, source)
    is_saved = is_trained or name.kind == "folder"
    portable = (folder / CONFIG, source.weights) if is_saved else None
    return replace(network, portable=portable, revision=revision)


def _weights_in(folder: Path, source: Source) -> Path:
    """Returns the file that the folder's weights start from, which for a sharded model is the index."""
    if weights := hub.weights_in(folder):
        return weights
    raise BenchError(
        f"{source.definition}: it has no model.safetensors or pytorch_model.bin, whole or sharded. "
        "Give the checkpoint with --weights FILE."
    )


def _folder_of(name: Name, source: Source) -> tuple[Path, str | None]:
    """Returns the folder of the model's files, and their commit if they are from the hub."""
    published = _published_repository(source)
    if not name.file:
        repository = hub.pinned(name.text, source.revision or name.revision)
    elif published and source.is_trained:
        repository = published
    else:
        return name.file.parent, None
    return hub.folder_of_model(repository, source.is_trained), hub.commit_used(repository)


def _published_repository(source: Source) -> str | None:
    """Returns the repository in which a package says that its weights are, if it names one."""
    return hub.repository_in(hub.pinned(source.published_at or "", source.revision))


def _of_timm(settings: Fields, weights: Path | None, source: Source) -> Network:
    from bench.frontends.torch.sources.timm_models import build

    name, labels = settings["architecture"].rpartition(":")[2], settings.get("label_names", ())
    more = {key: value for key, value in settings.get("model_args", {}).items() if "checkpoint" not in key}
    return build(name, settings["pretrained_cfg"], weights, source, labels, **more)


def _of_transformers(folder: Path, settings: Fields, weights: Path | None, source: Source) -> Network:
    transformers.utils.logging.disable_progress_bar()
    if settings.get("model_type") not in transformers.CONFIG_MAPPING:
        is_custom = "auto_map" in settings
        cause = "it needs its own code, which is never run" if is_custom else "transformers lacks it"
        raise BenchError(
            f'{source.definition}: its model_type is "{settings.get("model_type")}", and {cause}. '
            "Upgrade transformers or, if you trust the model's code, build it in model.py:FUNCTION."
        )

    def with_weights(kind: Any, config: Any) -> Any:
        config.use_cache, config.return_dict, config.architectures = False, True, [kind.__name__]
        _require_room(kind, copy.deepcopy(config), source)
        return _trained(kind, config, weights, source) if weights else kind._from_config(config, **_OPTIONS)

    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if (folder / hub.STAGES).is_file():
        _require_room(_base_class_of(config), config, source)
        network = _of_sentences(sentences.SentenceModel(folder, with_weights, _OPTIONS), source)
    else:
        if getattr(config, "use_pretrained_backbone", False):  # it would be downloaded apart
            config.use_pretrained_backbone = False
        kind: Any = getattr(transformers, config.architectures[0], None) if config.architectures else None
        is_a_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
        if source.loading.task == "embedding" or not is_a_model:
            kind = _base_class_of(config)
        network = _of_model(with_weights(kind, config), config, folder, source)
    return network if weights else with_seeded_weights(network)


def _base_class_of(config: Any) -> Any:
    kind = transformers.MODEL_MAPPING[type(config)]
    return kind[0] if isinstance(kind, tuple) else kind


def _of_sentences(loaded: sentences.SentenceModel, source: Source) -> Network:
    config = loaded.transformer.config
    ports, sizes = ports_of(loaded.transformer, None, source.definition)
    ports.pop("decoder_input_ids", None)
    task = Card("embedding") if loaded.is_an_embedder else card_of_model(config.to_dict())
    card = replace(task, tokenizer=cache(loaded.tokenizer))
    code = _without_places(config) + loaded.settings
    return Network(loaded.model, ports, sizes, loaded.call, lambda sides: card, code=code)


def _of_model(model: Any, config: Any, folder: Path, source: Source) -> Network:
    processor = read_processor(folder, config)
    ports, sizes = ports_of(model, processor, source.definition)
    can_stretch = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
    kind = type(model).__name__
    if kind.endswith(("ForSequenceClassification", "ForQuestionAnswering")):
        ports.pop("decoder_input_ids", None)  # these models make it from the text
    is_padded_classifier = kind.endswith("ForSequenceClassification") and "attention_mask" in ports
    padding = _added_padding_token(model) if is_padded_classifier else None

    def call(module: Any, inputs: Tensors) -> object:
        if padding is not None and "attention_mask" in inputs:
            ids = inputs["input_ids"].where(inputs["attention_mask"] != 0, padding)
            inputs = {**inputs, "input_ids": ids}
        if can_stretch and inputs["pixel_values"].shape[-2:] != (sizes["height"], sizes["width"]):
            result = module(**inputs, interpolate_pos_encoding=True)
        elif speech and "attention_mask" in inputs:
            with PlainMasking():
                result = module(**inputs)
        else:
            result = module(**inputs)
        plain = {key: value for key, value in result.items() if isinstance(value, torch.Tensor)}
        return {key: value for key, value in plain.items() if key.endswith(_HEAD_OUTPUTS)} or plain

    def tokenizer_folder() -> Path:
        """A package that has only a configuration takes its tokenizer from where its weights are."""
        published = _published_repository(source)
        if published and not any(folder.glob("tokenizer*")):
            return hub.folder_of(published, *hub.SETTINGS)
        return folder

    @cache
    def tokenizer() -> Tokenizer:
        return read_tokenizer(tokenizer_folder())

    speech = speech_of(model, str(source.definition), tokenizer_folder)
    if speech and not speech.is_ctc:
        read_generation_settings(model, tokenizer_folder())
    elif speech and "input_values" in ports and _wants_a_mask(folder):
        ports["attention_mask"] = InputSpec(ports["input_values"].shape, "int64", _ONES)

    def card(sides: Sides | None) -> Card:
        own = card_of(config, processor, sides)
        own = replace(own, labels=_with_synsets(own.labels))
        if speech:
            return replace(own, task="speech-recognition", speech=speech)
        return replace(own, tokenizer=tokenizer) if "input_ids" in ports else own

    code = _without_places(config) + (f"pads with {padding}" if padding else "")
    network = Network(model, ports, sizes, call, card, code=code)
    main, is_paired = model.main_input_name, getattr(config, "is_encoder_decoder", False)
    if not (model.can_generate() and (main == "input_ids" or is_paired)):
        return network
    shape = network.shapes(1, {})[main]
    read = None if main == "input_ids" else Input(shape, ports[main].dtype)
    generator = Generator(model, str(source.definition), lambda: tokenizer().library, read)
    return replace(network, generator=generator)


def _wants_a_mask(folder: Path) -> bool:
    """A speech model that was trained without one answers worse with it, so its feature extractor says."""
    nested = hub.optional_config(folder / _ALL_PROCESSORS).get("feature_extractor")
    return bool((nested or hub.optional_config(folder / _PROCESSOR)).get("return_attention_mask"))


def _added_padding_token(model: Any) -> int | None:
    """Gives a classifier that has no padding token one that no text holds, and returns it.

    A decoder scores the last token that is not padding. Without one it would score the end of the row.
    """
    config = model.config.get_text_config()
    if getattr(config, "pad_token_id", 0) is not None:
        return None
    token: int = model.get_input_embeddings().num_embeddings
    with torch.no_grad():
        model.resize_token_embeddings(token + 1, mean_resizing=False).weight[token] = 0
    config.pad_token_id = token
    return token


def _with_synsets(labels: Sequence[Sequence[str]]) -> Sequence[Sequence[str]]:
    """ImageNet's folders are named by synset, so its labels get those names too."""
    if len(labels) != 1000 or "tench" not in labels[0]:
        return labels
    from bench.frontends.torch.sources.timm_models import imagenet_labels

    return [(*own, *more) for own, more in zip(labels, imagenet_labels(), strict=True)]


def _without_places(config: Any) -> str:
    """Returns the settings that change the network, which leaves out where and with what it was saved."""
    lines = config.to_json_string().splitlines()
    kept = [line for line in lines if "_version" not in line and "name_or_path" not in line]
    return "\n".join(line.rstrip(",") for line in kept)


def _require_room(kind: Any, config: Any, source: Source) -> None:
    with torch.device("meta"):
        model = kind._from_config(config, **_OPTIONS)
    count = sum(parameter.numel() for parameter in model.parameters())
    if _COPIES_IN_MEMORY * 4 * count > (memory_bytes("Total") or 2**63):
        raise BenchError(
            f"{source.definition}: exporting its {count:,} parameters needs more memory than this "
            "machine has. Choose a smaller model."
        )


def _trained(kind: Any, config: Any, weights: Path, source: Source) -> Any:
    """The library loads the tensors, since it knows their older names and which heads may be left over."""
    with torch.device("meta"):
        wanted = kind._from_config(copy.deepcopy(config), **_OPTIONS).state_dict()
    found = find_weights(weights, wanted)
    state = {name: value for name, value in found.state.items() if isinstance(value, torch.Tensor)}
    model, report = kind.from_pretrained(
        None,
        config=config,
        state_dict=state,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # so that they are reported, and can be listed
        **_OPTIONS,
    )
    missing = sorted(report["missing_keys"])
    if missing and all(name.startswith("pooler.") for name in missing):
        model.pooler = None  # a checkpoint that was trained without it
    # The library would drop the further layers of a deeper model. A published one is as its authors want it.
    layers = set(map(_without_numbers, wanted)) if source.weights else set()
    deeper = sorted(name for name in report["unexpected_keys"] if _without_numbers(name) in layers)
    reshaped = {name: (stored, own) for name, stored, own in sorted(report["mismatched_keys"])}
    require_match(found, missing, deeper, reshaped)
    note_loaded(model, found, missing)
    return model


def _without_numbers(name: str) -> str:
    return re.sub(r"\.\d+\.", "..", name)
