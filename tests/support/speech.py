"""Tiny models that transcribe, and sounds for them."""

import json
from itertools import product
from pathlib import Path

import numpy as np

RATE = 16_000
WINDOW_SECONDS, CONTEXT = 2, 24
_WORDS = ["".join(letters) for letters in product("bdgk", "aiou", "lpz")]
_MARKS = [
    "endoftext",
    "startoftranscript",
    "en",
    "de",
    "translate",
    "transcribe",
    "startofprev",
    "notimestamps",
]


def babble(seconds, seed=0, rate=RATE):
    """Returns tones that change ten times a second. They are the same at any rate."""
    times = np.arange(round(seconds * rate)) / rate
    pitches = np.random.default_rng(seed).uniform(150, 3000, int(10 * seconds) + 1)[(10 * times).astype(int)]
    return (0.5 * np.sin(2 * np.pi * pitches * times) * np.sin(10 * np.pi * times) ** 2).astype(np.float32)


def saved_sounds(folder, sounds, transcripts):
    import soundfile

    Path(folder).mkdir()
    for number, sound in enumerate(sounds):
        soundfile.write(f"{folder}/{number}.wav", sound, RATE, subtype="FLOAT")
    rows = [f"{number}.wav,{text}\n" for number, text in enumerate(transcripts)]
    Path(folder, "metadata.csv").write_text("file_name,transcription\n" + "".join(rows))
    return str(folder)


def saved_whisper(folder="whisper"):
    """Its tokens are whole words, so that even untrained it writes words that depend on the sound."""
    import torch
    import transformers

    marks = [f"<|{name}|>" for name in _MARKS]
    times = [f"<|{step / 50:.2f}|>" for step in range(50 * WINDOW_SECONDS + 1)]
    vocabulary = {f"Ġ{word}": number for number, word in enumerate(_WORDS)}
    tokenizer = transformers.WhisperTokenizer(vocabulary, [], extra_special_tokens=marks[1:])
    tokenizer.add_tokens(times)
    mark = dict(zip(_MARKS, tokenizer.convert_tokens_to_ids(marks), strict=True))
    tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), mark["endoftext"])
    tokens["decoder_start_token_id"] = mark["startoftranscript"]
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = transformers.WhisperConfig(
        **{f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()},
        **tokens,
        vocab_size=len(tokenizer),
        num_mel_bins=16,
        d_model=32,
        max_source_positions=50 * WINDOW_SECONDS,
        max_target_positions=CONTEXT,
        init_std=0.4,
        begin_suppress_tokens=None,
        tie_word_embeddings=False,
    )
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(config)
    model.proj_out.weight.data[mark["notimestamps"] + 1 :] *= 0.05  # or it would write little but timestamps
    model.generation_config = transformers.GenerationConfig(
        **tokens,
        is_multilingual=True,
        lang_to_id={f"<|{name}|>": mark[name] for name in ("en", "de")},
        task_to_id={name: mark[name] for name in ("translate", "transcribe")},
        forced_decoder_ids=[[1, None], [2, mark["transcribe"]]],
        no_timestamps_token_id=mark["notimestamps"],
        suppress_tokens=[*range(12), *list(mark.values())[1:]],
        begin_suppress_tokens=[mark["endoftext"]],
        max_length=CONTEXT,
    )
    extractor = transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=WINDOW_SECONDS)
    for part in (model, tokenizer, extractor):
        part.save_pretrained(folder)
    return str(folder)


def saved_ctc(folder="ctc", has_a_mask=False):
    import torch
    import transformers

    tokens = ["<pad>", "<s>", "</s>", "<unk>", "|", *"BDGKZ"]
    config = transformers.Wav2Vec2Config(
        vocab_size=len(tokens),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        conv_dim=(16, 16),
        conv_kernel=(40, 20),
        conv_stride=(20, 16),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        feat_extract_norm="layer" if has_a_mask else "group",
        do_stable_layer_norm=has_a_mask,
        initializer_range=0.3,
    )
    torch.manual_seed(0)
    model = transformers.Wav2Vec2ForCTC(config)
    model.lm_head.weight.data[1:4] = 0
    model.lm_head.bias.data[1:5] = torch.tensor([-9, -9, -9, 1])  # spaces, and no marks
    model.save_pretrained(folder)
    Path(folder, "vocab.json").write_text(json.dumps({token: n for n, token in enumerate(tokens)}))
    transformers.Wav2Vec2CTCTokenizer(f"{folder}/vocab.json").save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor(return_attention_mask=has_a_mask).save_pretrained(folder)
    return str(folder)
