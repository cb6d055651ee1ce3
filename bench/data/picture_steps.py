"""Plans the steps from a picture's file to a network's input."""

from bench.agent.steps import decoding, normalizing, resizing
from bench.core.errors import BenchError
from bench.core.graph import Array
from bench.core.net import Input
from bench.data.pictures import StepPreparer
from bench.data.recipe import Preprocessing
from bench.data.steps import StepPlan, on_batch, on_each


def picture_steps(
    net: str, name: str, spec: Input, recipe: Preprocessing, mean_image: Array | None
) -> StepPlan:
    if (processor := recipe.named_processor) and not recipe.has_steps:
        raise BenchError(f"{net}: bench has no copy of the steps of {processor.title}.")
    own = StepPreparer(net, spec, recipe, mean_image)
    (height, width), channels = own._sides, own._channels
    box = {"width": recipe.size[1], "height": recipe.size[0]}
    sizing = {
        "squash": on_each("resize", resizing.size_exactly, **box),
        "short-side": on_each("resize", resizing.size_by_short_side, side=min(recipe.size)),
        "letterbox": on_each("resize", resizing.size_for_letterbox, width=width, height=height),
    }[recipe.resize]
    frame = {"width": width, "height": height, "align": recipe.crop_rounding, "fill": [114] * channels}
    resize = on_each("resize", resizing.resize_like_opencv, **frame)
    if recipe.interpolation != "opencv":
        resize = on_each(
            "resize", resizing.resize_with_pillow, **frame, interpolation=recipe.interpolation
        ).needing("PIL")
    normalize = on_batch(
        "normalize",
        normalizing.normalize,
        name=name,
        dtype=spec.dtype,
        mean=(own._mean.ravel().tolist() * channels)[:channels],
        scale=recipe.scale,
        std=(own._std.ravel().tolist() * channels)[:channels],
        bgr=recipe.channels == "BGR",
        channels_last=own._channels_last,
    )
    decode = on_each("decode", decoding.decode_picture, grey=channels == 1).needing("PIL")
    return StepPlan("picture", [decode, sizing, resize, normalize])
