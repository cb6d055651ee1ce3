"""Steps that turn a sound's file into a CTC model's inputs, and its scores into a transcript."""

import io
from typing import Any, Dict, List, Sequence, Tuple

import numpy as np

from .items import Array, Unreadable

SOUND_BLOCK = 2**20  # only this many frames of a sound are held at its own rate and with all its channels
PIECE_OVERLAP = 1 / 6  # of a piece, at each end, as in the pipeline of transformers
# Its samples, and the frames of its output that count. The others are in a neighbour too, or are filling.
Piece = Tuple[slice, slice]


def decode_sound(content: bytes, rate: int) -> Array:
    return sound_in(io.BytesIO(content), rate)


def sound_in(file: Any, rate: int) -> Array:
    """Returns the mean of a sound's channels, in float32 at `rate` samples a second."""
    import soundfile
    import soxr

    try:
        with soundfile.SoundFile(file) as sound:
            resampler = None if sound.samplerate == rate else soxr.ResampleStream(sound.samplerate, rate, 1)
            # soundfile seeks after every read, and that damages the next frames of an MP3.
            size = sound.frames + 1 if sound.format == "MP3" else SOUND_BLOCK
            parts, is_last = [], False
            while not is_last:
                block = sound.read(size, "float32", always_2d=True)
                block = block[:, 0] if sound.channels == 1 else block.mean(axis=1)
                is_last = len(block) < size
                parts.append(resampler.resample_chunk(block, is_last) if resampler else block)
    except (RuntimeError, TypeError) as error:  # a .raw file gives the second
        cause = getattr(error, "error_string", "it has no header").rstrip(".")
        raise Unreadable(f"it cannot be decoded as WAV, FLAC, MP3 or Ogg: {cause}") from None
    samples = np.concatenate(parts)
    if not len(samples):
        raise Unreadable("it has no samples")
    if not np.isfinite(samples).all():
        raise Unreadable("it has samples that are not finite")
    return samples


def frame_count(count: int, field: int, hop: int) -> int:
    """Returns how many frames come of `count` samples, if the first needs `field` and each other `hop`."""
    return max(0, (count - field) // hop + 1)


def sound_pieces(count: int, length: int, field: int, hop: int) -> List[Piece]:
    """Returns how `count` samples are split for an engine that takes `length`."""
    if count <= length:
        return [(slice(0, count), slice(0, frame_count(count, field, hop)))]
    frames = length // hop
    overlap = round(frames * PIECE_OVERLAP)
    found: List[Piece] = []
    end = 0
    while end < count:
        start = end - 2 * overlap * hop if found else 0
        end = min(count, start + frames * hop)
        last = frames - overlap if end < count else frame_count(end - start, field, hop)
        found.append((slice(start, end), slice(overlap if found else 0, last)))
    return found


def split_sound(
    samples: Array, note: Dict[str, Any], length: int, field: int, hop: int, normalizes: bool
) -> List[Array]:
    pieces = sound_pieces(len(samples), length, field, hop)
    note["frames"] = [frames for _, frames in pieces]
    parts = [samples[own] for own, _ in pieces]
    return [(part - part.mean()) / np.sqrt(part.var() + 1e-7) for part in parts] if normalizes else parts


def pad_sounds(rows: Sequence[Array], inputs: Sequence[Sequence[str]], least: int) -> Dict[str, Array]:
    """Fills the rows up to the longest, and to at least `least`. A second name and type are the mask's."""
    length, names = max(least, max(map(len, rows))), [name for name, _ in inputs]
    padded = {name: np.zeros((len(rows), length), dtype) for name, dtype in inputs}
    for number, row in enumerate(rows):
        if len(names) == 1:
            # With no mask, the model normalises over the whole row. Silence would change the sound's level
            # there, and repeating the sound does not.
            padded[names[0]][number] = np.resize(row, length)
        else:
            padded[names[0]][number, : len(row)] = row
            padded[names[1]][number, : len(row)] = 1
    return padded


def pad_sound_passes(
    passes: List[List[Array]], inputs: Sequence[Sequence[str]], least: int
) -> List[Dict[str, Array]]:
    return [pad_sounds(rows, inputs, least) for rows in passes]


def best_frames(logits: Array) -> Array:
    """Returns the best token in each frame, or -1 where the scores are not numbers."""
    return np.where(np.isfinite(logits.max(axis=-1)), logits.argmax(axis=-1), -1)


def collapse_frames(
    rows: List[List[Array]], note: Dict[str, Any], names: Sequence[str], joined: Sequence[str]
) -> Dict[str, Any]:
    frames = np.concatenate([best_frames(row[0][own]) for row, own in zip(rows, note["frames"])])
    return {"text": frames_as_text(frames, names, joined), "frames": frames}


def frames_as_text(frames: Array, names: Sequence[str], joined: Sequence[str]) -> str:
    """A token counts once for a run of frames, and the blank's name is empty.

    The marks in `joined` lose the spaces around them.
    """
    is_new = np.ones(len(frames), bool)
    is_new[1:] = frames[1:] != frames[:-1]
    text = "".join(names[token] for token in frames[is_new & (frames >= 0)].tolist()).strip()
    for mark in joined:
        text = text.replace(" " + mark, mark.strip())
    return text
