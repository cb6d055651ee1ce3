"""A program that runs llama.cpp's converter: python -P THIS CONVERTER MODEL_FOLDER FILE NAME.

It writes FILE in fp32, and prints what it found as JSON. Unlike llama.cpp's own command, it goes on without a
tokenizer, which a seeded model lacks and which bench does not need.
"""

import json
import sys
from importlib import import_module
from pathlib import Path
from typing import Any


def convert(converter: Path, folder: Path, file: Path, name: str) -> dict[str, str]:
    sys.path[:0] = [str(converter), str(converter / "gguf-py")]
    base, torch = import_module("conversion.base"), import_module("torch")
    architecture = base.get_model_architecture(
        base.ModelBase.load_hparams(folder, False), base.ModelType.TEXT
    )
    try:
        kind = import_module("conversion").get_model_class(architecture)
    except NotImplementedError:
        return {"unsupported": f"llama.cpp lacks the architecture {architecture}"}
    found: dict[str, str] = {}
    with torch.inference_mode():
        model = kind(folder, base.gguf.LlamaFileType.ALL_F32, file, model_name=name)
        set_vocab = model.set_vocab

        def set_any_vocab() -> None:
            writer = model.gguf_writer
            size = writer.tensors[0]["token_embd.weight"].shape[0]
            try:
                set_vocab()
                if (count := len(writer.kv_data[0]["tokenizer.ggml.tokens"].value)) != size:
                    raise ValueError(f"it has {count} tokens, and the model {size}")
            except Exception as error:  # each kind of tokenizer fails in its own way
                found["no_tokenizer"] = _said(error)
                _set_only_the_size(writer, size)

        model.set_vocab = set_any_vocab
        model.write()
    return found


def _set_only_the_size(writer: Any, size: int) -> None:
    for key in [key for key in writer.kv_data[0] if key.startswith("tokenizer.")]:
        del writer.kv_data[0][key]
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(size)


def _said(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".")[:500]


def main() -> None:
    try:
        found = convert(Path(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3]), sys.argv[4])
    except (ImportError, MemoryError, OSError):
        raise
    except Exception as error:
        found = {"unsupported": f"llama.cpp's converter cannot convert it ({_said(error)})"}
    print("\n" + json.dumps(found))


if __name__ == "__main__":
    main()
