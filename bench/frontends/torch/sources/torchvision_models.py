"""Loads a model of torchvision by name."""

import re
from http.client import HTTPException
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torchvision import models

from bench.core.errors import BenchError, did_you_mean
from bench.core.sizes import HEIGHT, WIDTH
from bench.frontends.base import Card, Source
from bench.frontends.processors import Sides, card_of_torchvision
from bench.frontends.torch.checkpoints import State
from bench.frontends.torch.naming import Name
from bench.frontends.torch.network import BATCH, InputSpec, Network, Tensors, given_sides
from bench.frontends.torch.seeded import with_seeded_weights
from bench.frontends.torch.weights import fill, find_weights

_FRAMES = 16
_WITH_AUXILIARY_LOGITS = ("googlenet", "inception_v3")
# The published DenseNets say norm.1 for norm1.
_OLD_DENSE_LAYER = re.compile(r"(denselayer\d+\.[a-z]+)\.(\d)")


def fetch(name: Name, source: Source) -> Path:
    """Downloads the file to where torchvision keeps it. Its own loader would run any code in the file."""
    url = _entry_of(name).url
    path = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    if not path.is_file():
        checksum = torch.hub.HASH_REGEX.search(path.name)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(path), checksum[1] if checksum else None, progress=False)
        except (OSError, RuntimeError, HTTPException) as error:
            raise BenchError(
                f"{source.definition}: {url} cannot be downloaded ({error}). Try again, or get the file "
                "another way and give it with --weights FILE."
            ) from None
    return path


def load(name: Name, source: Source) -> Network:
    entry = _entry_of(name)
    architecture = name.text.lower().partition(".")[0]
    family = models.get_model_builder(architecture).__module__.split(".")[2]
    weights = source.weights or (fetch(name, source) if source.is_trained else None)
    steps = entry.transforms()
    crop = getattr(steps, "crop_size", steps.resize_size)
    sizes = {HEIGHT: crop[0], WIDTH: crop[-1]}
    options: dict[str, object] = {"num_classes": len(entry.meta["categories"])}
    if family == "segmentation":
        options["weights_backbone"] = None
    if architecture in _WITH_AUXILIARY_LOGITS:  # as they are set up for their published weights
        options |= {"transform_input": True, "init_weights": False, "aux_logits": False}
    is_fixed = architecture.startswith("vit_")
    if is_fixed:
        sizes |= given_sides(source)
        options["image_size"] = sizes[HEIGHT]
    model = models.get_model(architecture, weights=None, **options)
    labels = [(label,) for label in entry.meta["categories"]]
    if weights:
        found = find_weights(weights, model.state_dict())
        state = {_OLD_DENSE_LAYER.sub(r"\1\2", key): value for key, value in found.state.items()}
        has_auxiliary_head = any(key.lower().startswith("aux") for key in state)
        if has_auxiliary_head and (family == "segmentation" or architecture in _WITH_AUXILIARY_LOGITS):
            options["aux_loss" if family == "segmentation" else "aux_logits"] = True
            model = models.get_model(architecture, weights=None, **options)
        if _resize_heads(model, state, len(labels)):
            labels = []
        fill(model, state, found)

    def card(sides: Sides | None) -> Card:
        assert sides
        task = "segmentation" if family == "segmentation" else "classification"
        return Card(task, labels).over(card_of_torchvision(steps, sides, family))

    def call(module: nn.Module, inputs: Tensors) -> object:
        result = module(inputs["input"])
        return {"logits": result["out"] if isinstance(result, dict) else result}

    frames = [_FRAMES] if family == "video" else []
    ports = {"input": InputSpec((BATCH, 3, *frames, HEIGHT, WIDTH))}
    portable = source.definition, weights
    network = Network(model, ports, sizes, call, card, has_fixed_sizes=is_fixed, portable=portable)
    return network if weights else with_seeded_weights(network)


def _entry_of(name: Name) -> Any:
    """Returns torchvision's record of the published weights."""
    architecture, _, tag = name.text.lower().partition(".")
    families = (models, models.segmentation, models.video)
    known = [model for family in families for model in models.list_models(family)]
    if architecture not in models.list_models():
        raise BenchError(
            f'torchvision has no model "{architecture}".{did_you_mean(architecture, known)} '
            "torchvision.models.list_models() lists them."
        )
    if architecture not in known:
        raise BenchError(
            f"torchvision:{architecture}: only torchvision's classifiers and segmenters run by name. The "
            "others take lists or are quantised, so wrap the part to measure as model.py:FUNCTION."
        )
    published = models.get_model_weights(architecture).__members__
    entry = published.get(tag.upper() or "DEFAULT")
    if entry is None:
        raise BenchError(f'torchvision has no weights "{tag}". Choose from {", ".join(published)}.')
    return entry


def _resize_heads(model: nn.Module, state: State, published: int) -> bool:
    """Gives each head the classes that it was fine-tuned for, and returns whether any had to change."""
    is_changed = False
    for path, layer in model.named_modules():
        is_a_head = isinstance(layer, nn.Linear | nn.Conv2d | nn.Conv3d) and len(layer.weight) == published
        stored = state.get(f"{path}.weight")
        if is_a_head and stored is not None and stored.ndim and len(stored) != published:
            for name, old in list(layer.named_parameters()):
                setattr(layer, name, nn.Parameter(old.new_empty(len(stored), *old.shape[1:])))
            setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", len(stored))
            is_changed = True
    return is_changed
