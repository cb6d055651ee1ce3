"""Loads a model of transformers, from the hub or a saved folder. It never runs a model's own code."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from bench.agent.hardware import memory_bytes
from bench.core.errors import BenchError
from bench.frontends import hub
from bench.frontends.base import Source
from bench.frontends.card import Card
from bench.frontends.configs import read_config
from bench.frontends.processors import Sides
from bench.frontends.torch.naming import CONFIG, Name
from bench.frontends.torch.network import Network, Tensors
from bench.frontends.torch.seeded import with_seeded_weights
from bench.frontends.torch.sources import hub_inputs, hub_texts, hub_weights, sentences

_HEAD_OUTPUTS = ("logits", "pred_boxes", "pred_masks")
_COPIES_IN_MEMORY = 3


def fetch(name: Name, source: Source) -> Path:
    folder = _folder_of(name, replace(source, is_trained=True))
    hub_weights.require_weights(folder, source)
    return folder


def load(name: Name, source: Source) -> Network:
    folder = _folder_of(name, source)
    if name.file and folder != name.file.parent:  # the package says which network the weights go into
        folder, source = (
            name.file.parent,
            replace(source, weights=source.weights or hub_weights.weights_file(folder)),
        )
    settings = read_config(folder / CONFIG)
    # A folder's own weights are used as an ONNX file's are. One that has only a configuration is seeded.
    has_weights = name.kind == "folder" and hub_weights.has_weights(folder)
    is_trained = not source.weights and (source.is_trained or (has_weights and not source.is_seeded))
    if is_trained:
        hub_weights.require_weights(folder, source)
    if "pretrained_cfg" in settings and "architecture" in settings:
        network = _of_timm(
            settings, source.weights or (hub_weights.weights_file(folder) if is_trained else None), source
        )
    else:
        network = _of_transformers(folder, settings, is_trained, source)
    is_saved = is_trained or name.kind == "folder"
    return replace(network, portable=(folder / CONFIG, source.weights) if is_saved else None)


def _folder_of(name: Name, source: Source) -> Path:
    published = source.published_at if source.is_trained else None
    if name.file and not (published and published.startswith(hub.PREFIX)):
        return name.file.parent
    repository = (published or "").removeprefix(hub.PREFIX) if name.file else name.text
    return hub_weights.download(repository, source.is_trained)


def _of_timm(settings: Mapping[str, Any], weights: Path | None, source: Source) -> Network:
    from bench.frontends.torch.sources.timm_models import build

    name, labels = settings["architecture"].rpartition(":")[2], settings.get("label_names", ())
    more = {key: value for key, value in settings.get("model_args", {}).items() if "checkpoint" not in key}
    return build(name, settings["pretrained_cfg"], weights, source, labels, **more)


def _of_transformers(folder: Path, settings: Mapping[str, Any], is_trained: bool, source: Source) -> Network:
    transformers.utils.logging.disable_progress_bar()
    if settings.get("model_type") not in transformers.CONFIG_MAPPING:
        cause = (
            "it needs its own code, which is never run" if "auto_map" in settings else "transformers lacks it"
        )
        raise BenchError(
            f'{source.definition}: its model_type is "{settings.get("model_type")}", and {cause}. '
            "Upgrade transformers or, if you trust the model's code, build it in model.py:FUNCTION."
        )
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.use_cache, config.return_dict = False, True
    if getattr(config, "use_pretrained_backbone", False):  # it would be downloaded apart, perhaps as a pickle
        config.use_pretrained_backbone = False
    is_sentences = (folder / sentences.STAGES).is_file() and "Classification" not in str(config.architectures)
    kind: Any = getattr(transformers, "".join((config.architectures or ())[:1]), None)
    if is_sentences or source.task == "embedding" or not _is_a_model(kind):
        kind = transformers.MODEL_MAPPING[type(config)]
        kind = kind[0] if isinstance(kind, tuple) else kind
    config.architectures = [kind.__name__]
    if is_trained or source.weights:
        model = hub_weights.trained(kind, config, folder, source)
    else:
        _require_room(kind, config, source)
        model = kind._from_config(config, **hub_weights.OPTIONS)
    processor = hub_inputs.read_processor(folder, config)
    ports, sizes = hub_inputs.ports_of(model, processor, source.definition)
    can_stretch = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters

    def call(module: Any, inputs: Tensors) -> object:
        is_resized = can_stretch and inputs["pixel_values"].shape[-2:] != (sizes["height"], sizes["width"])
        result = module(**inputs, **({"interpolate_pos_encoding": True} if is_resized else {}))
        plain = {key: value for key, value in result.items() if isinstance(value, torch.Tensor)}
        return {key: value for key, value in plain.items() if key.endswith(_HEAD_OUTPUTS)} or plain

    def tokenizer_folder() -> Path:
        """A package that has only a configuration takes its tokenizer from where its weights are."""
        place = source.published_at or ""
        is_elsewhere = place.startswith(hub.PREFIX) and not any(folder.glob("tokenizer*"))
        return hub.folder_of(place.removeprefix(hub.PREFIX), *hub.SETTINGS) if is_elsewhere else folder

    network = Network(
        sentences.SentenceEncoder(model, folder, is_trained) if is_sentences else model,
        *(ports, sizes, call, partial(_card, tokenizer_folder, config, processor, ports)),
        code=_without_places(config),
    )
    return network if is_trained or source.weights else with_seeded_weights(network)


def _card(folder: Callable[[], Path], config: Any, processor: Any, ports: Any, sides: Sides | None) -> Card:
    card = hub_inputs.card_of(config, processor, sides)
    if "input_ids" in ports:
        card = replace(card, tokenizer=lambda: hub_texts.tokenizer_of(folder()))
    if len(card.labels) == 1000 and "tench" in card.labels[0]:  # ImageNet's folders are named by synset
        from bench.frontends.torch.sources.timm_models import imagenet_labels

        return replace(
            card, labels=[(*own, *more) for own, more in zip(card.labels, imagenet_labels(), strict=True)]
        )
    return card


def _without_places(config: Any) -> str:
    """Returns the settings that change the network, which leaves out where and with what it was saved."""
    lines = config.to_json_string().splitlines()
    return "\n".join(
        line.rstrip(",") for line in lines if "_version" not in line and "name_or_path" not in line
    )


def _is_a_model(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)


def _require_room(kind: Any, config: Any, source: Source) -> None:
    with torch.device("meta"):
        count = sum(
            parameter.numel() for parameter in kind._from_config(config, **hub_weights.OPTIONS).parameters()
        )
    if _COPIES_IN_MEMORY * 4 * count > (memory_bytes("Total") or 2**63):
        raise BenchError(
            f"{source.definition}: exporting its {count:,} parameters needs more memory than this "
            "machine has. Choose a smaller model."
        )
