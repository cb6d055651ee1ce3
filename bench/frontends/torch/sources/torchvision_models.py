"""Loads a model of torchvision by name."""

from pathlib import Path

from torchvision import models

from bench.core.errors import BenchError, did_you_mean
from bench.core.sizes import HEIGHT, WIDTH
from bench.frontends.base import Source
from bench.frontends.card import Card
from bench.frontends.processors import Sides, card_of_torchvision
from bench.frontends.torch.naming import Name
from bench.frontends.torch.network import BATCH, Network, Port
from bench.frontends.torch.seeded import with_seeded_weights
from bench.frontends.torch.shapes import asked_sides
from bench.frontends.torch.weights import load_weights, read_weights

_FRAMES = 16
_TASKS = {"segmentation": "segmentation", "video": "classification"}


def fetch(name: Name, source: Source) -> Path:
    raise BenchError(
        f"{source.definition}: torchvision publishes its weights only as pickles, which are never loaded. "
        "Use timm's copy where there is one, as in timm:resnet50.tv2_in1k. Or save them yourself, and give "
        f'the file to --weights: safetensors.torch.save_model(torchvision.models.get_model("{name.text}", '
        f'weights="DEFAULT"), "{name.text}.safetensors")'
    )


def load(name: Name, source: Source) -> Network:
    architecture, _, tag = name.text.lower().partition(".")
    family = _family_of(architecture)
    if source.is_trained and not source.weights:
        fetch(Name(name.kind, architecture), source)
    published = models.get_model_weights(architecture).__members__
    if (entry := published.get(tag.upper() or "DEFAULT")) is None:
        raise BenchError(f'torchvision has no weights "{tag}". Choose from {", ".join(published)}.')
    steps = entry.transforms()
    crop = getattr(steps, "crop_size", steps.resize_size)
    sizes = {HEIGHT: crop[0], WIDTH: crop[-1]}
    stored = read_weights(source.weights) if source.weights else {}
    options: dict[str, object] = {"num_classes": len(entry.meta["categories"])}
    if family == "segmentation":
        options |= {"weights_backbone": None} | (
            {"aux_loss": True} if any("aux_" in n for n in stored) else {}
        )
    if architecture in ("googlenet", "inception_v3"):  # as they are set up for their published weights
        options |= {
            "transform_input": True,
            "init_weights": False,
            "aux_logits": any("aux" in n.lower() for n in stored),
        }
    if is_fixed := architecture.startswith("vit_"):
        sizes |= asked_sides(source)
        options["image_size"] = sizes[HEIGHT]
    model = models.get_model(architecture, weights=None, **options)
    last = [
        n for n, t in model.state_dict().items() if n in stored and t.shape[:1] == (options["num_classes"],)
    ]
    if last and (classes := len(stored[last[-1]])) != options["num_classes"]:  # a fine-tuned head
        model = models.get_model(architecture, weights=None, **options | {"num_classes": classes})
    labels = (
        [(label,) for label in entry.meta["categories"]]
        if not last or classes == options["num_classes"]
        else []
    )

    def card(sides: Sides | None) -> Card:
        assert sides
        return Card(_TASKS.get(family, "classification"), labels).over(
            card_of_torchvision(steps, sides, family)
        )

    network = Network(
        model,
        {"input": Port((BATCH, 3, *[_FRAMES] * (family == "video"), HEIGHT, WIDTH))},
        sizes,
        lambda module, inputs: {"logits": _main(module(inputs["input"]))},
        card,
        has_fixed_sizes=is_fixed,
    )
    if not source.weights:
        return with_seeded_weights(network)
    load_weights(model, source.weights)
    return network


def _main(result: object) -> object:
    return result["out"] if isinstance(result, dict) else result


def _family_of(architecture: str) -> str:
    known = [
        name for part in (models, models.segmentation, models.video) for name in models.list_models(part)
    ]
    if architecture in known:
        return str(models.get_model_builder(architecture).__module__.split(".")[2])
    if architecture in models.list_models():
        raise BenchError(
            f"torchvision:{architecture}: only torchvision's classifiers and segmenters run by name. The "
            "others take lists or are quantised, so wrap the part to measure as model.py:FUNCTION."
        )
    raise BenchError(
        f'torchvision has no model "{architecture}".{did_you_mean(architecture, known)} '
        "torchvision.models.list_models() lists them."
    )
