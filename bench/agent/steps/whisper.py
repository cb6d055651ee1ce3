"""Whisper's steps: a sound's features, and the loop that transcribes them greedily, window by window."""

import io
from typing import Any, Dict, List, Optional, Sequence, Tuple

import numpy as np

from .generating import filled_rows
from .items import Array

MEL_FRAMES_AT_ONCE = 500
FRAMES_IN_A_TIMESTAMP = 2
# What the model's generation_config.json says:
#   prompt        the tokens that start a window. The second is replaced if there are `languages`.
#   languages     the tokens among which a sound's language is detected
#   suppressed    the tokens that are never written, and `suppressed_first` those that start no window
#   end           the token that ends a window, and `context` the most tokens in one
#   no_times      the token that asks for no timestamps. Those after it are the timestamps.
#   latest_start  how many timestamps into a window its first one may be, or null
Rules = Dict[str, Any]


def load_filters(content: bytes) -> Array:
    return np.load(io.BytesIO(content), allow_pickle=False)


def log_mel(samples: Array, filters: Array, width: int, hop: int, window: int) -> Dict[str, Any]:
    """Returns the features of a sound, which silence fills up to the encoder's `window` of samples."""
    filled = np.zeros(max(len(samples), window), np.float32)
    filled[: len(samples)] = samples
    padded = np.pad(filled, width // 2, "reflect")
    total = len(filled) // hop
    sounding = min(total, (len(samples) + width // 2) // hop + 1)  # the other frames need no transform
    frames = np.lib.stride_tricks.as_strided(padded, (sounding, width), (4 * hop, 4))
    taper = np.hanning(width + 1)[:-1].astype(np.float32)
    features = np.full((len(filters), total), -10, np.float32)
    for start in range(0, sounding, MEL_FRAMES_AT_ONCE):
        spectrum = np.fft.rfft(frames[start : start + MEL_FRAMES_AT_ONCE] * taper)
        power = (spectrum.real**2 + spectrum.imag**2).astype(np.float32)
        features[:, start : start + len(power)] = np.log10(np.maximum(filters.dot(power.T), 1e-10))
    return {"features": (np.maximum(features, features.max() - 8) + 4) / 4, "is_long": len(samples) > window}


def transcribe(sounds: List[Dict[str, Any]], decoder: Any, frames: int, rules: Rules) -> List[Dict[str, Any]]:
    """Returns each sound's tokens, and how much work they took. The encoder reads `frames` at a time.

    A long sound needs timestamps, which say where its next window starts, and so has another prompt.
    """
    found: List[Dict[str, Any]] = [
        {"tokens": [], "windows": 0, "steps": 0, "is_finite": True} for _ in sounds
    ]
    for is_long in (False, True):
        prompt = [token for token in rules["prompt"] if not (is_long and token == rules["no_times"])]
        starts = {number: 0 for number, sound in enumerate(sounds) if sound["is_long"] == is_long}
        prompts, languages = dict.fromkeys(starts, prompt), rules["languages"]
        while starts:
            windows = [window_of(sounds[n]["features"], start, frames) for n, start in starts.items()]
            rows = filled_rows([prompts[number] for number in starts], len(sounds))
            logits = start_windows(decoder, filled_rows(windows, len(sounds)), rows, languages)
            written = write_windows(decoder, logits, rows.shape[1], rules["no_times"] not in prompt, rules)
            for number, row, tokens in zip(list(starts), rows, written):
                own, prompts[number] = found[number], row.tolist()
                own["windows"] += 1
                own["steps"] += max(len(one or ()) for one in written) + (len(row) - 1 if languages else 0)
                own["is_finite"] = tokens is not None
                kept, moved = finished_part(tokens or [], rules["no_times"] + 1, frames)
                own["tokens"] += kept
                starts[number] += moved
                if tokens is None or starts[number] >= sounds[number]["features"].shape[1]:
                    del starts[number]
            languages = ()  # a sound keeps that of its first window
    return found


def window_of(features: Array, start: int, frames: int) -> Array:
    part = features[:, start : start + frames]
    return (
        part if part.shape[1] == frames else np.pad(part, ((0, 0), (0, frames - part.shape[1])), "constant")
    )


def start_windows(decoder: Any, features: Array, prompts: Array, languages: Sequence[int]) -> Array:
    """Returns the logits after the prompts, into which it first writes any language that it detects."""
    decoder.set_inputs(
        {"encoder_input": features, "input_ids": prompts[:, :1].copy() if languages else prompts}
    )
    decoder.prefill()
    if languages:
        prompts[:, 1] = np.take(languages, decoder.logits()[:, languages].argmax(axis=1))
        for tokens in prompts.T[1:]:
            decoder.force(tokens.copy())
            decoder.step()
    return decoder.logits()


def write_windows(
    decoder: Any, logits: Array, used: int, has_times: bool, rules: Rules
) -> List[Optional[List[int]]]:
    """Returns each row's tokens without their end, or None if its logits are not numbers."""
    written: List[Any] = [[] for _ in logits]
    writing, chosen = list(range(len(logits))), np.full(len(logits), rules["end"], np.int64)
    for position in range(used, rules["context"]):
        if position > used:
            decoder.force(chosen.copy())
            decoder.step()
            logits = decoder.logits()
        for row in list(writing):
            if not np.isfinite(logits[row].max()):
                written[row], chosen[row] = None, rules["end"]
            else:
                chosen[row] = next_token(logits[row].copy(), written[row], has_times, rules)
            if chosen[row] == rules["end"]:
                writing.remove(row)
            else:
                written[row].append(int(chosen[row]))
        if not writing:
            break
    return written


def next_token(scores: Array, tokens: List[int], has_times: bool, rules: Rules) -> int:
    scores[rules["suppressed"]] = -np.inf
    if not tokens:
        scores[rules["suppressed_first"]] = -np.inf
    if not has_times:
        return int(scores.argmax())
    first = rules["no_times"] + 1
    scores[first - 1] = -np.inf
    # A window starts with a timestamp. Later ones come in pairs, of which the first ends a stretch of text.
    is_after_a_time = bool(tokens) and tokens[-1] >= first
    ends_a_text = is_after_a_time and len(tokens) > 1 and tokens[-2] < first
    if not tokens:
        scores[:first] = -np.inf
        if rules["latest_start"] is not None:
            scores[first + rules["latest_start"] + 1 :] = -np.inf
    elif ends_a_text:
        scores[: rules["end"]] = scores[first : tokens[-1]] = -np.inf
    elif is_after_a_time:
        scores[first:] = -np.inf
    else:
        scores[first : max(tokens) + 1] = -np.inf
    if np.logaddexp.reduce(scores[first:]) > scores[:first].max():  # the timestamps compete as one
        scores[:first] = -np.inf
    return int(scores.argmax())


def finished_part(tokens: List[int], first_time: int, frames: int) -> Tuple[List[int], int]:
    """Returns the text's tokens that a window has finished, and how many frames later the next one starts."""
    is_time = [token >= first_time for token in tokens]
    pairs = [index for index in range(len(tokens) - 1) if is_time[index] and is_time[index + 1]]
    if pairs and is_time[-2:] != [False, True]:
        frames = (tokens[pairs[-1]] - first_time) * FRAMES_IN_A_TIMESTAMP or frames
        tokens = tokens[: pairs[-1]]
    return [token for token in tokens if token < first_time], frames


def spell_transcript(found: Dict[str, Any], tokenizer: Any) -> Dict[str, Any]:
    return dict(found, text=tokenizer.decode(found["tokens"], skip_special_tokens=True))
