"""Reads the configuration files of a saved model: its task, labels, preprocessing and tokenizer."""

from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

from bench.core.errors import BenchError
from bench.core.files import MIB, read_json
from bench.frontends.card import Card
from bench.frontends.processors import Fields, Sides, card_of_pictures
from bench.frontends.tokenizing import DEFINITION, SETTINGS, read_tokenizer

_CLASSIFIERS = ("classification", "text-classification")
_TASKS = {
    "ForImageClassification": "classification",
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForQuestionAnsweringSimple": "question-answering",
    "ForObjectDetection": "detection",
    "ForSemanticSegmentation": "segmentation",
    "Model": "embedding",
}


def read_config(path: Path) -> Fields:
    config = read_json(path, "configuration file", 64 * MIB, "Download or save it again.")
    if not isinstance(config, dict):
        raise BenchError(f"{path}: this is not a configuration of timm or Hugging Face. Check the path.")
    return config


def card_of_model(config: Mapping[str, Any]) -> Card:
    """Returns the task and the labels that a Hugging Face config.json gives."""
    kind = "".join(config.get("architectures") or ())
    task = next(
        (task for ending, task in _TASKS.items() if kind.removesuffix("WithTeacher").endswith(ending)), None
    )
    if config.get("problem_type") == "multi_label_classification" and task in _CLASSIFIERS:
        task = "multi-label"
    elif config.get("problem_type") == "regression" and task == "text-classification":
        task = "ranking"  # its number is no class, but can put texts in order
    names = {int(number): str(name) for number, name in (config.get("id2label") or {}).items()}
    listed = [names.get(number, "") for number in range(len(names))]
    return Card(None if "LMHead" in kind else task, [(name, name.partition(",")[0]) for name in listed])


def card_of_files(files: Mapping[str, Path], sides: Sides | None) -> Card:
    """Reads the configuration files of a saved model, which are given by their usual names."""
    card = Card()
    # Older models have a vocabulary and its settings, but no tokenizer.json.
    if file := files.get(DEFINITION) or files.get(SETTINGS):
        card = Card(tokenizer=cache(partial(read_tokenizer, file)), tokenizer_file=file)
    for path in (path for name, path in files.items() if name not in (DEFINITION, SETTINGS)):
        try:
            card = _card_of(path, sides).over(card)
        except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            raise BenchError(f"{path}: a setting has the wrong form ({error!r}). Save it again.") from None
    return card


def _card_of(path: Path, sides: Sides | None) -> Card:
    config = read_config(path)
    return card_of_pictures(config, path, sides) or card_of_model(config)
