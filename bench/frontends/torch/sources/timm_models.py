"""Loads a model of timm, by name or from a saved folder."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
from timm.data import ImageNetInfo

from bench.core.errors import BenchError, did_you_mean
from bench.core.sizes import HEIGHT, WIDTH
from bench.frontends import hub
from bench.frontends.base import Source
from bench.frontends.card import Card
from bench.frontends.processors import Sides, card_of_timm
from bench.frontends.torch.naming import Name
from bench.frontends.torch.network import BATCH, Network, Port
from bench.frontends.torch.seeded import with_seeded_weights
from bench.frontends.torch.shapes import asked_sides
from bench.frontends.torch.weights import CONVERT, read_weights

IMAGENET_CLASSES = 1000


def load(name: Name, source: Source) -> Network:
    weights = source.weights or (fetch(name, source) if source.is_trained else None)
    network = build(name.text.lower(), config_of(name.text), weights, source)
    return replace(network, portable=(source.definition, weights))


def fetch(name: Name, source: Source) -> Path:
    config = config_of(name.text)
    repository = config.get("hf_hub_id")
    path = hub.folder_of(repository, hub.WEIGHTS[0]) / hub.WEIGHTS[0] if repository else None
    if not (path and path.is_file()):
        raise BenchError(f"timm:{name.text}: it has no published .safetensors file. {CONVERT} to --weights.")
    return path


def imagenet_labels() -> Sequence[Sequence[str]]:
    info = ImageNetInfo()
    words = info.label_descriptions(detailed=True)
    return [
        (synset, text, text.partition(",")[0]) for synset, text in zip(info.label_names(), words, strict=True)
    ]


def build(
    name: str,
    config: Mapping[str, Any],
    weights: Path | None,
    source: Source,
    labels: Sequence[str] = (),
    **more: Any,
) -> Network:
    channels, height, width = config["input_size"]
    sizes, is_fixed = {HEIGHT: height, WIDTH: width}, bool(config.get("fixed_input_size"))
    if is_fixed and (asked := sizes | asked_sides(source)) != sizes:
        sizes, more["img_size"] = asked, (asked[HEIGHT], asked[WIDTH])
    overlay = {"file": str(weights), "custom_load": False, "url": "", "hf_hub_id": ""} if weights else {}
    if weights:
        heads = config.get("classifier") or ()
        head = read_weights(weights).get(f"{heads if isinstance(heads, str) else ''.join(heads[:1])}.weight")
        overlay |= {"num_classes": 0 if head is None else len(head)}
    model = timm.create_model(name, pretrained=bool(weights), pretrained_cfg_overlay=overlay, **more)
    classes = getattr(model, "num_classes", 0)
    if source.task == "embedding" and classes:
        model.reset_classifier(classes := 0)
    names = [(label,) for label in labels] or (imagenet_labels() if classes == IMAGENET_CLASSES else ())

    def card(sides: Sides | None) -> Card:
        return Card("classification" if classes else "embedding", names).over(card_of_timm(config, sides))

    output = "logits" if classes else "embedding"
    network = Network(
        model,
        {"input": Port((BATCH, channels, HEIGHT, WIDTH))},
        sizes,
        lambda module, inputs: {output: module(inputs["input"])},
        card,
        has_fixed_sizes=is_fixed,
    )
    return network if weights else with_seeded_weights(network)


def config_of(name: str) -> dict[str, Any]:
    architecture, _, tag = name.lower().partition(".")
    if not timm.is_model(architecture):
        raise BenchError(
            f'timm has no model "{architecture}".{did_you_mean(architecture, timm.list_models())} '
            "timm.list_models() lists them."
        )
    tagged = timm.list_pretrained(f"{architecture}.*")
    try:
        config = timm.get_pretrained_cfg(name.lower())
    except RuntimeError:
        raise BenchError(
            f'timm has no weights "{tag}". Choose from {", ".join(tagged) or architecture}.'
        ) from None
    return dict((config or timm.models.PretrainedCfg()).to_dict())
