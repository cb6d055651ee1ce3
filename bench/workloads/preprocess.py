"""Reads --preprocess: a preset, or the configuration files that a network was published with."""

import os
from pathlib import Path

from bench.core.errors import BenchError, did_you_mean
from bench.core.extras import require_extra
from bench.data.recipe import PRESETS
from bench.frontends import hub
from bench.frontends.base import Card
from bench.frontends.configs import card_of_files
from bench.frontends.processors import Sides, card_of_timm
from bench.frontends.tokenizing import DEFINITION, SETTINGS

_USUAL_FILES = ("config.json", "preprocessor_config.json", "processor_config.json", DEFINITION, SETTINGS)


def card_for(given: str, sides: Sides | None) -> Card:
    """`sides` are the height and width of the network's pictures, or None if it takes none."""
    if given.lower() in PRESETS and not os.path.isfile(given):
        card = Card(preprocessing=sides and PRESETS[given.lower()](sides))
    elif given.lower().startswith("timm:"):
        require_extra("torch", f"--preprocess {given}", "timm")
        from bench.frontends.torch.sources.timm_models import config_of

        card = card_of_timm(config_of(given.partition(":")[2]), sides)
    else:
        card = card_of_files(files_for(given), sides)
    if not (card.preprocessing or card.tokenizer):
        lack = (
            "says nothing about pictures or texts"
            if sides
            else "has no tokenizer, and the net takes no pictures"
        )
        raise BenchError(
            f"--preprocess {given}: it {lack}. "
            f"Give a preprocessor_config.json, timm's config.json or a {DEFINITION}."
        )
    return card


def files_for(given: str) -> dict[str, Path]:
    """Returns the configuration files by name. A file of a usual name brings along the others beside it."""
    repository = hub.repository_in(given)
    path = Path(given) if repository is None else hub.folder_of(repository, *hub.SETTINGS)
    if not path.exists():
        raise BenchError(
            f'--preprocess: there is no preset or file "{given}".{did_you_mean(given.lower(), PRESETS)} '
            f"Choose from {', '.join(PRESETS)}, or give a config file, its folder, timm:NAME or hf:REPO."
        )
    if path.is_file() and path.name not in _USUAL_FILES:
        return {DEFINITION if "tokenizer" in path.stem.lower() else path.name: path}
    folder = path if path.is_dir() else path.parent
    return {name: folder / name for name in _USUAL_FILES if (folder / name).is_file()}
