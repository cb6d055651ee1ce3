"""Loads a model of transformers, from the hub or a saved folder. It never runs a model's own code."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers

from bench.agent.hardware import memory_bytes
from bench.core.errors import BenchError
from bench.frontends import hub
from bench.frontends.base import Source
from bench.frontends.card import Card
from bench.frontends.configs import card_of_model, read_config
from bench.frontends.processors import Sides
from bench.frontends.tokenizing import Tokenizer, read_tokenizer
from bench.frontends.torch.naming import CONFIG, Name
from bench.frontends.torch.network import Network, Tensors
from bench.frontends.torch.seeded import with_seeded_weights
from bench.frontends.torch.sources import hub_inputs, hub_weights, sentences

_HEAD_OUTPUTS = ("logits", "pred_boxes", "pred_masks")
_COPIES_IN_MEMORY = 3


def fetch(name: Name, source: Source) -> Path:
    folder, _ = _folder_of(name, replace(source, is_trained=True))
    hub_weights.require_weights(folder, source)
    return folder


def load(name: Name, source: Source) -> Network:
    folder, revision = _folder_of(name, source)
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
    portable = (folder / CONFIG, source.weights) if is_saved else None
    return replace(network, portable=portable, revision=revision)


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

    def with_weights(kind: Any, config: Any) -> Any:
        config.use_cache, config.return_dict, config.architectures = False, True, [kind.__name__]
        if is_trained or source.weights:
            return hub_weights.trained(kind, config, folder, source)
        _require_room(kind, config, source)
        return kind._from_config(config, **hub_weights.OPTIONS)

    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if (folder / hub.STAGES).is_file():
        _require_room(_base_class_of(config), config, source)
        network = _of_sentences(sentences.Sentences(folder, with_weights), source)
    else:
        if getattr(config, "use_pretrained_backbone", False):  # it would be downloaded apart
            config.use_pretrained_backbone = False
        kind: Any = getattr(transformers, "".join((config.architectures or ())[:1]), None)
        if source.task == "embedding" or not _is_a_model(kind):
            kind = _base_class_of(config)
        network = _of_model(with_weights(kind, config), config, folder, source)
    return network if is_trained or source.weights else with_seeded_weights(network)


def _base_class_of(config: Any) -> Any:
    kind = transformers.MODEL_MAPPING[type(config)]
    return kind[0] if isinstance(kind, tuple) else kind


def _of_sentences(loaded: sentences.Sentences, source: Source) -> Network:
    config = loaded.transformer.config
    ports, sizes = hub_inputs.ports_of(loaded.transformer, None, source.definition)
    ports.pop("decoder_input_ids", None)
    task = Card("embedding") if loaded.is_an_embedder else card_of_model(config.to_dict())
    card = replace(task, tokenizer=cache(loaded.tokenizer))
    code = _without_places(config) + loaded.settings
    return Network(loaded.model, ports, sizes, loaded.call, lambda sides: card, code=code)


def _of_model(model: Any, config: Any, folder: Path, source: Source) -> Network:
    processor = hub_inputs.read_processor(folder, config)
    ports, sizes = hub_inputs.ports_of(model, processor, source.definition)
    can_stretch = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
    kind = type(model).__name__
    if kind.endswith(("ForSequenceClassification", "ForQuestionAnswering")):
        ports.pop("decoder_input_ids", None)  # these models make it from the text
    padding = (
        _added_padding_token(model)
        if kind.endswith("ForSequenceClassification") and "attention_mask" in ports
        else None
    )

    def call(module: Any, inputs: Tensors) -> object:
        if padding is not None and "attention_mask" in inputs:
            inputs = {
                **inputs,
                "input_ids": inputs["input_ids"].where(inputs["attention_mask"] != 0, padding),
            }
        is_resized = can_stretch and inputs["pixel_values"].shape[-2:] != (sizes["height"], sizes["width"])
        result = module(**inputs, **({"interpolate_pos_encoding": True} if is_resized else {}))
        plain = {key: value for key, value in result.items() if isinstance(value, torch.Tensor)}
        return {key: value for key, value in plain.items() if key.endswith(_HEAD_OUTPUTS)} or plain

    @cache
    def tokenizer() -> Tokenizer:
        """A package that has only a configuration takes its tokenizer from where its weights are."""
        published = _published_repository(source)
        if published and not any(folder.glob("tokenizer*")):
            return read_tokenizer(hub.folder_of(published, *hub.SETTINGS))
        return read_tokenizer(folder)

    card = partial(_card, tokenizer if "input_ids" in ports else None, config, processor)
    return Network(
        model,
        ports,
        sizes,
        call,
        card,
        code=_without_places(config) + (f"pads with {padding}" if padding else ""),
    )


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


def _card(
    tokenizer: Callable[[], Tokenizer] | None, config: Any, processor: Any, sides: Sides | None
) -> Card:
    card = replace(hub_inputs.card_of(config, processor, sides), tokenizer=tokenizer)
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
