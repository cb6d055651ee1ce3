"""Tiny decoders and their tokenizers, and tables of texts."""

import json
import random

from tests.support.helpers import write

VOCABULARY = ["<unk>", "<eos>", "[PAD]", *(f"w{number}" for number in range(40))]
TEXTS = [" ".join(random.Random(seed).choices(VOCABULARY[3:], k=3 + seed % 8)) for seed in range(30)]


def jsonl(rows, name="data.jsonl"):
    return write("".join(json.dumps(row) + "\n" for row in rows), name)


def word_tokenizer(ends_with_eos=False, **settings):
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    inner = Tokenizer(models.WordLevel({word: number for number, word in enumerate(VOCABULARY)}, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if ends_with_eos:
        inner.post_processor = processors.TemplateProcessing("$A <eos>", special_tokens=[("<eos>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, unk_token="<unk>", eos_token="<eos>", **settings
    )


def saved_model(kind, tokenizer, folder="model", **settings):
    """Saves a model of one layer, and returns it."""
    import torch
    import transformers

    usual = {
        "vocab_size": len(VOCABULARY),
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 32,
        "max_position_embeddings": 32,
        "initializer_range": 0.4,
        "pad_token_id": tokenizer.pad_token_id,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    torch.manual_seed(0)
    kind = getattr(transformers, kind)
    model = kind(kind.config_class(**usual | settings)).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


def outputs_of(result, name, side="engine"):
    import numpy as np

    return np.load(f"outputs/{result.accuracy.saved_outputs}.{side}.npz")[name]
