"""Describes, for the manifest, the parts of a model that generates and how a program calls them."""

from typing import Any

from bench.agent.wire import MAIN
from bench.results.schema import EnginePart, Result

_GREEDY = (
    "Each new token is the one with the largest logit. That is what was timed and checked, whatever "
    "generation_config.json says about sampling, beams or penalties."
)
_ENCODER = (
    "First run the encoder once on `encoder_input`. Give its outputs, `crossed.N`, to every call of the "
    "main part, whose prompt is then `first_tokens`."
)
_FEEDING = (
    "Call the main part with the whole prompt as `input_ids`, and then with each new token. It gives the "
    "`logits` of the last position, as rows by vocabulary. All the rows of a batch have one length."
)
# How the cache is kept, by the type of the main part's file.
_CACHES = {
    "onnx": (
        "Each `past.N` is rows by heads by positions by width. If the graph has the input `position`, start "
        "with zeros for all the positions that you will need, and set `position` to the number of tokens fed "
        "so far. Otherwise start with no positions. Give each `present.N` to the next call as `past.N`."
    ),
    "pt2": (
        "Load each part by torch.export.load(FILE).module(check_guards=False). The main one takes "
        "(input_ids, position, past, crossed). `position` is a tensor with the number of tokens fed so far. "
        "`past` is a list of tensors that it writes in place: start with zeros of `cache_type`, as rows by "
        "heads by all the positions by width, with the heads and widths of `cache_shapes`. `crossed` is a "
        "list, which is empty if there is no encoder."
    ),
    "blob": (
        "Load each part by Core.import_model. The cache is the state of the request, so call reset_state() "
        "before each prompt. Set `beam_idx` to the numbers of the rows, from 0."
    ),
}
_OWN_LOOPS = {
    "gguf": "The file is a whole model with its tokenizer, which llama.cpp's programs and API load."
}


def file_of(name: str, file_type: str | None) -> str:
    """The main part has the name of any other network's engine."""
    return f"{'net' if name == MAIN else name}.{file_type}"


def generation_of(result: Result) -> dict[str, Any]:
    """Returns the manifest's entry `generation`."""
    parts, found = result.engine.parts or {}, result.generation
    return {
        **(result.workload.dims or {}),
        "parts": {name: _described(name, part) for name, part in parts.items()},
        "first_tokens": result.engine.first_tokens,
        "calls": _calls(result.engine.file_type or "", has_encoder=bool(result.engine.first_tokens)),
        "scheme": result.at("quantization.method"),
        "group_size": result.at("quantization.group_size"),
        "first_token_ms": found and found.first_token_ms,
        "tokens_per_second": found and found.tokens_per_second,
    }


def _described(name: str, part: EnginePart) -> dict[str, Any]:
    return {"file": file_of(name, part.file_type), "settings": part.settings}


def _calls(file_type: str, has_encoder: bool) -> list[str]:
    if file_type in _OWN_LOOPS:
        return [_OWN_LOOPS[file_type], _GREEDY]
    steps = [_ENCODER if has_encoder else None, _FEEDING, _CACHES.get(file_type), _GREEDY]
    return [step for step in steps if step]
