"""Loads a model of sentence-transformers, whose own code then tokenizes, pools and projects."""

import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import save_file
from torch import Tensor

from bench.core.errors import BenchError
from bench.core.extras import require_extra
from bench.core.files import MIB, leaves_its_folder, read_json
from bench.core.graph import Array
from bench.frontends.hub import STAGES, optional_config
from bench.frontends.tokenizing import LOCK, PROMPTS, Tokenizer, Tokens, tokenizer_from, tokens_from
from bench.frontends.torch.checkpoints import require_safe_loader
from bench.frontends.torch.network import Tensors, explained

# For each class of the library, the feature that it returns, and our name for that output.
_OUTPUTS = {
    "SentenceTransformer": ("sentence_embedding", "embedding"),
    "SparseEncoder": ("sentence_embedding", "embedding"),
    "CrossEncoder": ("scores", "logits"),
}


@dataclass(frozen=True)
class _Preprocessor(Tokenizer):
    """Tokenizes through the model, which adds its prompt and any chat template."""

    model: Any = None

    def tokens(self, *texts: str, length: int | None = None) -> Tokens:
        whole = {"truncation": False, "verbose": False}
        cutting = {"max_length": min(length, self.longest)} if length else whole
        with LOCK:
            found = self.model.preprocess(
                [texts if texts[1:] else texts[0]],
                prompt=self.prompt or None,
                processing_kwargs={"text": {"padding": False, **cutting}},
            )
        types = found["token_type_ids"][0].tolist() if "token_type_ids" in found else None
        return tokens_from(found["input_ids"][0].tolist(), types)


class SentenceModel:
    def __init__(self, folder: Path, transformer: Callable[[Any, Any], Any], options: dict[str, Any]) -> None:
        """`transformer` builds the first stage with its weights, from its class and configuration."""
        require_extra("torch", str(folder), "sentence_transformers")
        import sentence_transformers

        kind = _kind_of(folder)
        for path in folder.glob("*/*.bin"):  # the library reads the weights of its later stages itself
            require_safe_loader(path)
        with _without_first_weights(folder) as copy:
            self.model = getattr(sentence_transformers, kind)(
                copy, device="cpu", local_files_only=True, trust_remote_code=False, model_kwargs=dict(options)
            )
        first = self.model[0]
        first.model = self.transformer = transformer(type(first.model), first.model.config)
        self._feature, self._output = _OUTPUTS[kind]
        self.is_an_embedder = self._output == "embedding"
        self._prompt = self.model.prompts.get(self.model.default_prompt_name) or ""
        # What preprocessing adds to the tokens, such as the prompt's length, is the same for every text.
        text = "a" if self.is_an_embedder else ("a", "b")
        sample = self.model.preprocess([text], prompt=self._prompt or None)
        self._constants = {key: value for key, value in sample.items() if not isinstance(value, Tensor)}
        self._width = getattr(self.model, "truncate_dim", None)
        for stage in self.model:
            if hasattr(stage, "_exclude_prompt_from_mask"):
                stage._exclude_prompt_from_mask = _without_prompt
        stages = [(type(stage).__name__, stage.get_config_dict()) for stage in self.model]
        # All that decides what the stages compute, beside their weights.
        self.settings = json.dumps([stages, self._constants, self._width], sort_keys=True, default=str)

    def call(self, model: Any, inputs: Tensors) -> Tensors:
        values = model({**inputs, **self._constants})[self._feature]
        return {self._output: values[..., : self._width] if self._width else values}

    def tokenizer(self) -> Tokenizer:
        plain = tokenizer_from(self.model.tokenizer, self.transformer.config.to_dict())
        return _Preprocessor(**vars(replace(plain, prompt=self._prompt)), model=self.model)


class TokenPooling:
    """The stage that makes one vector from those of the tokens, for outputs that were computed elsewhere."""

    def __init__(self, folder: Path) -> None:
        from sentence_transformers.sentence_transformer.modules import Pooling

        with explained(f"{folder}: its pooling cannot be loaded", "Save the model again."):
            self._stage = Pooling.load(str(folder))

    @property
    def modes(self) -> list[str]:
        own = self._stage.pooling_mode
        return [own] if isinstance(own, str) else list(own)

    def __str__(self) -> str:
        return str(self._stage.pooling_mode)

    def __call__(self, vectors: Array, mask: Array) -> Array:
        features = {"token_embeddings": Tensor(vectors), "attention_mask": Tensor(mask.astype(np.float32))}
        return np.asarray(self._stage(features)["sentence_embedding"])


def _kind_of(folder: Path) -> str:
    kind = optional_config(folder / PROMPTS).get("model_type")
    stages = read_json(folder / STAGES, "list of stages", MIB, "Download or save it again.")
    foreign = [
        stage["type"]
        for stage in stages
        if not stage["type"].startswith("sentence_transformers.") or leaves_its_folder(stage["path"] or ".")
    ]
    if foreign or kind not in (None, *_OUTPUTS) or not stages[0]["type"].endswith("Transformer"):
        name = foreign[0] if foreign else kind or stages[0]["type"]
        remedy = "If you trust it, build it in model.py:FUNCTION."
        raise BenchError(f"{folder / STAGES}: {name} cannot be run by name. {remedy}")
    return str(kind or "SentenceTransformer")


def _without_first_weights(folder: Path) -> tempfile.TemporaryDirectory[str]:
    """Returns a folder of links to the model's files. The first stage gets its weights afterwards."""
    copy = tempfile.TemporaryDirectory()
    for path in folder.iterdir():
        if path.suffix not in (".safetensors", ".bin") and not path.name.endswith(".index.json"):
            Path(copy.name, path.name).symlink_to(path.absolute())
    save_file({}, Path(copy.name, "model.safetensors"), {"format": "pt"})
    return copy


def _without_prompt(attention_mask: Tensor, prompt_length: int) -> Tensor:
    """Replaces the library's step, which branches on the mask's values and so cannot be exported."""
    return attention_mask * (attention_mask.cumsum(1) > prompt_length)
