"""Loads the tokenizer of a model of transformers."""

from pathlib import Path

import transformers

from bench.core.errors import BenchError
from bench.frontends.configs import read_config
from bench.frontends.tokenizing import Tokenizer
from bench.frontends.torch.network import explained


def tokenizer_of(folder: Path) -> Tokenizer:
    remedy = "Save the tokenizer beside the model, or give its tokenizer.json to --preprocess."
    with explained(f"{folder}: its tokenizer cannot be loaded", remedy):
        loaded = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if len(loaded) <= len(
            loaded.all_special_ids
        ):  # transformers makes an empty one if there are no files
            raise BenchError(f"{folder}: it has no tokenizer. {remedy}")
        settings = folder / "sentence_bert_config.json"
        return Tokenizer(
            loaded.backend_tokenizer.to_str(),
            loaded.eos_token_id if loaded.pad_token_id is None else loaded.pad_token_id,
            loaded.padding_side == "left",
            settings.is_file() and bool(read_config(settings).get("do_lower_case")),
        )
