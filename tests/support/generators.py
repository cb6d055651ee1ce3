"""Tiny models that generate, saved as users' folders are."""

import bench
from bench.running.plan import load_workloads, plan_study
from bench.study.files import studies_of

_SMALL = {"vocab_size": 288, "bos_token_id": 256, "eos_token_id": 257, "pad_token_id": 257}
_LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "initializer_range": 0.15,
}
KINDS = {
    "llama": ("LlamaForCausalLM", _LLAMA | {"tie_word_embeddings": True}),
    "qwen3": ("Qwen3ForCausalLM", _LLAMA | {"head_dim": 16}),
    "mistral": ("MistralForCausalLM", _LLAMA | {"sliding_window": 6}),
    "gpt2": (
        "GPT2LMHeadModel",
        {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 128, "initializer_range": 0.15},
    ),
    "t5": (
        "T5ForConditionalGeneration",
        {
            "d_model": 64,
            "d_kv": 16,
            "d_ff": 128,
            "num_layers": 2,
            "num_heads": 4,
            "decoder_start_token_id": 257,
        },
    ),
    "mamba": ("MambaForCausalLM", {"hidden_size": 32, "num_hidden_layers": 1, "state_size": 4}),
}


def byte_tokenizer():
    """Has a token for each byte, so it loses nothing of a text."""
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<s>", "</s>"]
    inner = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>")


def saved_generator(kind="llama", folder=None, with_weights=False, **settings):
    """Saves a model, and returns its folder. Without weights it is seeded, and no text is scored."""
    import torch
    import transformers

    name, usual = KINDS[kind]
    model_class, folder = getattr(transformers, name), str(folder or kind)
    config = model_class.config_class(**_SMALL | usual | settings, architectures=[name])
    if with_weights:
        torch.manual_seed(0)
        model_class(config).save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
    else:
        config.save_pretrained(folder)
    return folder


def generated(folder, device="torch", **keywords):
    """Returns the one result of a short generation."""
    (result,) = bench.run(
        folder, **{"devices": [device], "threads": 1, "prompt_tokens": 9, "new_tokens": 8} | keywords
    )
    return result


def planned(*workloads, **keywords):
    (study,) = studies_of(workloads, {"devices": ["torch"]} | keywords)
    return plan_study(study, *load_workloads([study]))
