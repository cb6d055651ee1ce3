"""Steps around a decoder that reads text. `decoder` has the methods of `Decoder` in backends/decoding.py."""

from typing import Any, Dict, List, Sequence

import numpy as np

from .items import Array, Unreadable


def prompt_row(tokens: Sequence[int], before: Sequence[int], after: Sequence[int], length: int) -> List[int]:
    """Returns a prompt of the last tokens that fit, between the marks that the tokenizer puts around one."""
    room = max(1, length - len(before) - len(after))
    marked = [*before, *tokens[-room:], *after]
    return marked if len(marked) <= length else list(tokens[-length:])


def tokenize_prompt(
    texts: List[str], tokenizer: Any, before: Sequence[int], after: Sequence[int], length: int
) -> List[int]:
    tokens = tokenizer.encode(texts[0], add_special_tokens=False).ids
    if not tokens:
        raise Unreadable("it has no text")
    return prompt_row(tokens, before, after, length)


def filled_rows(rows: Sequence[Any], size: int) -> Array:
    return np.array([rows[number % len(rows)] for number in range(size)])


def generate_tokens(
    prompts: List[List[int]], decoder: Any, first_tokens: Sequence[int], new_tokens: int, ends: Sequence[int]
) -> List[List[int]]:
    """Returns each prompt's greedy answer, up to and with its end. An encoder's decoder has `first_tokens`.

    A decoder takes no padding, so only prompts of one length generate together.
    """
    answers: List[List[int]] = [[] for _ in prompts]
    for length in sorted(set(map(len, prompts))):
        group = [number for number, prompt in enumerate(prompts) if len(prompt) == length]
        rows = filled_rows([prompts[number] for number in group], len(prompts))
        if first_tokens:
            decoder.set_inputs({"encoder_input": rows, "input_ids": filled_rows([first_tokens], len(rows))})
        else:
            decoder.set_inputs({"input_ids": rows})
        decoder.prefill()
        writing = dict(enumerate(group))
        for count in range(new_tokens):
            if count:
                decoder.step()
            chosen = decoder.tokens()[:, -1].tolist()
            for row, number in writing.items():
                answers[number].append(chosen[row])
            writing = {row: number for row, number in writing.items() if chosen[row] not in ends}
            if not writing:
                break
    return answers


def detokenize(tokens: List[int], tokenizer: Any) -> Dict[str, Any]:
    return {"text": tokenizer.decode(tokens, skip_special_tokens=True), "tokens": np.array(tokens, np.int64)}
