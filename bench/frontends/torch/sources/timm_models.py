"""Loads a model of timm, by name or from a saved folder."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
from timm.data import ImageNetInfo
from torch import Tensor, nn

from bench.core.errors import BenchError, did_you_mean
from bench.core.sizes import HEIGHT, WIDTH
from bench.frontends import hub
from bench.frontends.base import Card, Source
from bench.frontends.processors import Sides, card_of_timm
from bench.frontends.torch.checkpoints import State
from bench.frontends.torch.naming import Name
from bench.frontends.torch.network import BATCH, InputSpec, Network, Tensors, given_sides
from bench.frontends.torch.seeded import with_seeded_weights
from bench.frontends.torch.weights import fill, find_weights

IMAGENET_CLASSES = 1000
_PREFERRED_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model")  # as for timm's checkpoint_path


def load(name: Name, source: Source) -> Network:
    weights, revision = source.weights, None
    if source.is_trained and not weights:
        weights, revision = _published_weights(name, source)
    network = build(name.text.lower(), config_of(name.text), weights, source)
    return replace(network, portable=(source.definition, weights), revision=revision)


def fetch(name: Name, source: Source) -> Path:
    return _published_weights(name, source)[0]


def _published_weights(name: Name, source: Source) -> tuple[Path, str | None]:
    """Downloads the weights from the hub, and returns their file and their commit."""
    config = config_of(name.text)
    repository = config.get("hf_hub_id")
    if repository:
        repository = hub.pinned(repository, source.revision or name.revision)
        if path := hub.weights_in(hub.folder_with_weights(repository)):
            return path, hub.commit_used(repository)
    remedy = f"Download {config['url']}, and give it" if config.get("url") else "Give a checkpoint"
    raise BenchError(f"timm:{name.text}: it has no weights on the Hugging Face hub. {remedy} to --weights.")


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
    if is_fixed and sizes | given_sides(source) != sizes:
        sizes |= given_sides(source)
        more["img_size"] = sizes[HEIGHT], sizes[WIDTH]
    model = _trained(name, config, weights, more) if weights else timm.create_model(name, **more)
    classes = getattr(model, "num_classes", 0)
    if source.loading.task == "embedding" and classes:
        classes = 0
        model.reset_classifier(0)
    names = [(label,) for label in labels] or (imagenet_labels() if classes == IMAGENET_CLASSES else ())

    def card(sides: Sides | None) -> Card:
        return Card("classification" if classes else "embedding", names).over(card_of_timm(config, sides))

    def call(module: nn.Module, inputs: Tensors) -> object:
        return {"logits" if classes else "embedding": module(inputs["input"])}

    ports = {"input": InputSpec((BATCH, channels, HEIGHT, WIDTH))}
    network = Network(model, ports, sizes, call, card, has_fixed_sizes=is_fixed)
    return network if weights else with_seeded_weights(network)


def _trained(name: str, config: Mapping[str, Any], weights: Path, more: Mapping[str, Any]) -> Any:
    """timm loads the tensors, since it knows their older names. It may skip some, so they are checked."""
    found = find_weights(weights, timm.create_model(name, **more).state_dict(), _PREFERRED_KEYS)
    state, heads = found.state, config.get("classifier") or ()
    heads = [heads] if isinstance(heads, str) else list(heads)
    heads.append("head")  # its name in the authors' own files, where timm has another
    classes = next((len(state[f"{head}.weight"]) for head in heads if f"{head}.weight" in state), 0)
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
    overlay = {"state_dict": tensors, "custom_load": False, "num_classes": classes}
    more = {key: value for key, value in more.items() if key != "num_classes"}
    with _loads() as loads:
        try:
            model = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, **more)
            # What timm leaves over on purpose, such as an auxiliary head, is spare. The real head is not.
            translated = loads[-1][1]
            spare = [key for key in translated if not key.startswith(tuple(f"{head}." for head in heads))]
        except RuntimeError:
            if not loads:
                raise
            (model, translated), spare = loads[-1], []
    fill(model, translated, found, spare)
    model.pretrained_cfg.pop("state_dict", None)
    return model


@contextmanager
def _loads() -> Iterator[list[tuple[nn.Module, State]]]:
    """Notes each state that is loaded into a module that was built meanwhile."""
    loads: list[tuple[nn.Module, State]] = []

    def note(module: nn.Module, state: State, prefix: str, *rest: object) -> None:
        if not prefix:
            loads.append((module, dict(state)))

    def watch(parent: Any, name: str, child: nn.Module) -> None:
        if parent not in watched:
            watched.add(parent)
            hooks.enter_context(parent.register_load_state_dict_pre_hook(note))

    watched: set[nn.Module] = set()
    with ExitStack() as hooks, nn.modules.module.register_module_module_registration_hook(watch):
        yield loads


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
