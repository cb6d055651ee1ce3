"""Reads the configuration files of a saved model: its task, labels, preprocessing and tokenizer."""

from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

from bench.core.errors import BenchError
from bench.frontends.base import Card
from bench.frontends.hub import read_config
from bench.frontends.processors import Sides, card_of_pictures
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


def card_of_model(config: Mapping[str, Any]) -> Card:
    """Returns the task and the labels that a Hugging Face config.json gives."""
    kind = "".join(config.get("architectures") or ())
    name = kind.removesuffix("WithTeacher")
    task = next((task for ending, task in _TASKS.items() if name.endswith(ending)), None)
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
            config = read_config(path)
            card = (card_of_pictures(config, path, sides) or card_of_model(config)).over(card)
        except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            raise BenchError(f"{path}: a setting has the wrong form ({error!r}). Save it again.") from None
    return card
