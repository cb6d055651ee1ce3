"""Steps that call a model's own image processor, for those whose work the other steps do not reproduce."""

import json
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Dict, List, Mapping, Sequence

import numpy as np

from .boxes import Found, best_first, no_numbers
from .decoding import Picture
from .items import Array, Unreadable
from .masks import LOWEST_SCORE, no_mask
from .resizing import MAX_RESIZED_PIXELS, Note


def timm_transform(settings: Mapping[str, Any]) -> Any:
    from timm.data import create_transform, resolve_data_config

    return create_transform(**resolve_data_config(pretrained_cfg=settings))


def image_processor(name: str, settings: Mapping[str, Any]) -> Any:
    """Returns the processor of transformers that has this name, or else that of the `model_type`."""
    import transformers

    settings = dict(settings)
    with tempfile.TemporaryDirectory() as folder:  # the library chooses its class only by reading files
        if name:
            settings["image_processor_type"] = name
        else:
            Path(folder, "config.json").write_text(json.dumps({"model_type": settings.pop("model_type")}))
        Path(folder, "preprocessor_config.json").write_text(json.dumps(settings))
        return transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)


def apply_processor(picture: Picture, note: Note, processor: Any, shape: Sequence[int]) -> Array:
    """Returns a picture's planes, which have this shape."""
    from PIL import Image

    picture = Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture
    note.update(size=picture.size, input=(shape[2], shape[1]), region=(0, 0, shape[2], shape[1]))
    if max(shape) ** 2 * max(picture.size) / min(picture.size) > MAX_RESIZED_PIXELS:
        raise Unreadable(f"it is {picture.height}×{picture.width}, which is too narrow to resize")
    try:
        made = processor(picture)
        return np.asarray(made["pixel_values"][0] if isinstance(made, Mapping) else made).reshape(shape)
    except Exception as error:  # the libraries raise no narrower type
        raise Unreadable(f"its processor fails on it: {error}") from None


def stack_planes(planes: List[Array], name: str, dtype: str, axes: Sequence[int]) -> Dict[str, Array]:
    return {name: np.ascontiguousarray(np.stack(planes).transpose(axes), dtype)}


def post_processed(method: Any, outputs: Mapping[str, Array], **settings: Any) -> Any:
    """Returns what a method of a processor makes of one item's outputs."""
    import torch

    batch = {name: torch.tensor(values[None]).float() for name, values in outputs.items()}
    return method(SimpleNamespace(**batch), **settings)[0]


def boxes_by_processor(
    outputs: Dict[str, Array], processor: Any, logits: str, boxes: str, count: int
) -> Found:
    if not (outputs[logits].max() < np.inf and outputs[boxes].max() < np.inf):
        return no_numbers()
    named = dict(outputs, logits=outputs[logits], pred_boxes=outputs[boxes])
    found = post_processed(
        processor.post_process_object_detection, named, threshold=0.0, target_sizes=[(1, 1)]
    )
    corners, scores, classes = (found[name].numpy() for name in ("boxes", "scores", "labels"))
    best = best_first(scores, count)
    return {"boxes": corners[best].astype(np.float64), "scores": scores[best], "classes": classes[best]}


def mask_by_processor(
    outputs: Dict[str, Array], note: Note, processor: Any, names: Dict[str, str]
) -> Dict[str, Array]:
    """`names` gives the output for each name that the processor reads."""
    named = {own: np.maximum(outputs[name].astype(np.float32), LOWEST_SCORE) for own, name in names.items()}
    if not all(values.max() < np.inf for values in named.values()):
        return no_mask(note)
    method = processor.post_process_semantic_segmentation
    return {"mask": np.asarray(post_processed(method, named, target_sizes=[note["size"][::-1]]), np.int32)}
