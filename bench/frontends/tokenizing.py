"""Turns texts into tokens, by calling a network's own tokenizer from transformers."""

import copy
import json
import tempfile
import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from bench.core.errors import BenchError
from bench.core.extras import require_extra
from bench.core.files import MIB, read_text
from bench.core.graph import Array
from bench.frontends.base import words
from bench.frontends.hub import optional_config

DEFINITION, SETTINGS = "tokenizer.json", "tokenizer_config.json"
PROMPTS, STAGE = "config_sentence_transformers.json", "sentence_bert_config.json"
# What `read_tokenizer` and the labels may need from beside a tokenizer's own file.
_BESIDE = words(
    f"{SETTINGS} {PROMPTS} {STAGE} config.json special_tokens_map.json added_tokens.json vocab.* merges.txt "
    "*.model [0-9]_Pooling/config.json"
)
_PADDING_TOKENS = ("[PAD]", "<pad>", "<|endoftext|>", "</s>")
# These models count positions from the one after their padding token.
COUNTING_FROM_PADDING = words(
    "roberta roberta-prelayernorm xlm-roberta xlm-roberta-xl camembert data2vec-text esm ibert longformer "
    "luke markuplm mpnet xmod"
)
# The settings of a sentence-transformer's first stage that we follow, or that do not change its tokens.
_STAGE_SETTINGS = words("max_seq_length do_lower_case transformer_task module_output_name unpad_inputs")
# A tokenizer keeps the last call's length, so only one thread at a time may call it.
LOCK = threading.RLock()


@dataclass(frozen=True)
class Tokens:
    """One row of a network's input, before it is padded."""

    ids: Array
    types: Array
    # For each token, its first character and the one after its last, or -1 if it is not of the last text.
    spans: Array | None = None


@dataclass(frozen=True)
class Tokenizer:
    library: Any  # a tokenizer of transformers
    padding: int  # the padding token
    pads_on_the_left: bool
    prompt: str = ""  # goes before each text
    first_position: int = 0

    @property
    def longest(self) -> int:
        return int(self.library.model_max_length)

    def tokens(self, *texts: str, length: int | None = None) -> Tokens:
        """Returns the tokens of a text or a pair, cut to `length` if that is given."""
        cutting = {"truncation": True, "max_length": min(length, self.longest)} if length else {}
        with LOCK:
            found = self.library(self.prompt + texts[0], *texts[1:], verbose=False, **cutting)
        return tokens_from(found["input_ids"], found.get("token_type_ids"))

    def windows(self, *texts: str, length: int, overlap: int = 0) -> list[Tokens]:
        """Returns as many rows as the last text needs. Each also has the whole of any first text.

        The rows overlap by at most half of what they hold of the last text.
        """
        if not self.library.is_fast:
            raise BenchError(
                f"{type(self.library).__name__} cannot say where each token is in its text, which this task "
                "needs. Give texts without labels, to measure agreement."
            )
        # As in transformers' examples, a model that pads on the left has the long text first.
        order = texts[::-1] if self.library.padding_side == "left" else texts
        part = 0 if self.library.padding_side == "left" else len(texts) - 1
        with LOCK:
            found = self.library(
                *order,
                truncation=("only_first", "only_second")[part],
                max_length=min(length, self.longest),
                stride=overlap and min(overlap, self.room_beside(texts[0], length) // 2),
                return_overflowing_tokens=True,
                return_offsets_mapping=True,
            )
        rows = []
        for row, ids in enumerate(found["input_ids"]):
            is_own = np.array([number == part for number in found.sequence_ids(row)], bool)
            spans = np.where(is_own[:, None], np.reshape(found["offset_mapping"][row], (-1, 2)), -1)
            types = found["token_type_ids"][row] if "token_type_ids" in found else None
            rows.append(replace(tokens_from(ids, types), spans=spans))
        return rows[::-1] if self.library.truncation_side == "left" else rows

    def room_beside(self, first: str, length: int) -> int:
        """Returns how many tokens of a second text fit in a row."""
        marks = self.library.num_special_tokens_to_add(True) - self.library.num_special_tokens_to_add(False)
        return int(min(length, self.longest) - len(self.tokens(first).ids) - marks)

    @property
    def files(self) -> dict[str, bytes]:
        """The files from which transformers loads this tokenizer, set up to pad as we do."""
        with LOCK:
            library = copy.deepcopy(self.library)
        library.pad_token = library.convert_ids_to_tokens(self.padding) or library.pad_token
        library.padding_side = "left" if self.pads_on_the_left else "right"
        for name in ("padding_side", "truncation_side", "model_input_names"):
            library.init_kwargs[name] = getattr(library, name)
        if library.is_fast:
            library.backend_tokenizer.no_truncation()
            library.backend_tokenizer.no_padding()
        files = saved_files(library)
        if self.prompt:
            prompts = {"prompts": {"default": self.prompt}, "default_prompt_name": "default"}
            files[PROMPTS] = json.dumps(prompts).encode()
        return files


def saved_files(thing: Any) -> dict[str, bytes]:
    """Returns the files that a tokenizer or a feature extractor of transformers saves itself as."""
    with LOCK, tempfile.TemporaryDirectory() as folder:
        thing.save_pretrained(folder)
        return {path.name: path.read_bytes() for path in sorted(Path(folder).glob("*.*"))}


def tokens_from(ids: Any, types: Any) -> Tokens:
    """A model that is given no token types takes them to be 0."""
    return Tokens(np.array(ids, np.int64), np.array([0] * len(ids) if types is None else types, np.int64))


def tokenizer_from(library: Any, config: Mapping[str, Any]) -> Tokenizer:
    """`config` is the model's config.json, or is empty if that is not known."""
    own = (config.get("text_config") or config).get("pad_token_id")
    # A decoder that classifies finds the end of the text by the padding token of its own configuration.
    is_classifier = "SequenceClassification" in str(config.get("architectures"))
    vocabulary = library.get_vocab()
    known = [own if is_classifier else None, library.pad_token_id, library.eos_token_id]
    known += (vocabulary.get(token) for token in _PADDING_TOKENS)
    padding = next((token for token in known if token is not None and token >= 0), 0)
    first = (own or padding) + 1 if config.get("model_type") in COUNTING_FROM_PADDING else 0
    return Tokenizer(library, padding, library.padding_side == "left", first_position=first)


def read_tokenizer(path: Path) -> Tokenizer:
    """Loads the tokenizer of a saved model's folder, or of one tokenizer.json with the files beside it."""
    require_extra("tasks", "Reading texts", "transformers")
    folder = path if path.is_dir() else path.parent
    is_alone = not path.is_dir() and path.name not in (DEFINITION, SETTINGS)
    config = {} if is_alone else optional_config(folder / "config.json")
    remedy = f"Save the tokenizer beside the model, or give its {DEFINITION} to --preprocess."
    try:
        has_settings = path.is_dir() or (not is_alone and (folder / SETTINGS).is_file())
        library = _library_at(folder if has_settings else path)
    except BenchError:
        raise
    except Exception as error:  # the libraries raise no narrower type
        cause = " ".join(str(error).split())[:200]
        raise BenchError(f"{path}: its tokenizer cannot be loaded ({cause}). {remedy}") from None
    if len(library) <= len(library.all_special_ids):  # transformers makes an empty one if there are no files
        raise BenchError(f"{path}: it has no tokenizer. {remedy}")
    tokenizer = tokenizer_from(library, config)
    return tokenizer if is_alone else _for_sentences(tokenizer, folder)


def files_beside(path: Path) -> list[str]:
    """Returns the other files that belong to a tokenizer's file. One of an unusual name stands alone."""
    if path.name not in (DEFINITION, SETTINGS):
        return []
    found = (file for pattern in _BESIDE for file in path.parent.glob(pattern))
    return sorted(file.relative_to(path.parent).as_posix() for file in found if file.is_file())


def _library_at(path: Path) -> Any:
    import tokenizers
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    if path.is_dir():
        return AutoTokenizer.from_pretrained(path, trust_remote_code=False, local_files_only=True)
    inner = tokenizers.Tokenizer.from_str(read_text(path, "tokenizer", 256 * MIB))
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=inner, model_input_names=names)


def _for_sentences(tokenizer: Tokenizer, folder: Path) -> Tokenizer:
    """Follows a sentence-transformer's settings for an ONNX file, whose host may have no PyTorch."""
    stage, model = optional_config(folder / STAGE), optional_config(folder / PROMPTS)
    unknown = [key for key, value in stage.items() if value and key not in _STAGE_SETTINGS]
    if list(stage.get("modality_config") or ()) == ["text"]:
        unknown.remove("modality_config")
    if unknown:
        raise BenchError(
            f'{folder / STAGE}: only sentence-transformers itself can follow its "{unknown[0]}". '
            "Give this model to --reference, in place of --preprocess."
        )
    library = tokenizer.library
    library.model_max_length = stage.get("max_seq_length") or library.model_max_length
    if stage.get("do_lower_case") and library.is_fast:
        from tokenizers import normalizers

        inner = library.backend_tokenizer
        later = [inner.normalizer] if inner.normalizer else []
        inner.normalizer = normalizers.Sequence([normalizers.Lowercase(), *later])
    return replace(tokenizer, prompt=(model.get("prompts") or {}).get(model.get("default_prompt_name")) or "")
