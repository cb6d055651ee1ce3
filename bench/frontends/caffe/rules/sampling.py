"""Rules for Interp (DeepLab, PSPNet) and PriorBox (SSD), fork layers that sample a feature map on a grid."""

import math
from typing import Any

import numpy as np

from bench.core.graph import Array, Shape
from bench.frontends.caffe.scope import Rule, Scope, Tensor
from bench.frontends.caffe.text import Block, NetError


def interp_crop(scope: Scope) -> tuple[int, Shape]:
    """Returns the offset and size of the region to resize. Interp's pads are negative and crop the input."""
    before, after = scope.options.integer("pad_beg", 0), scope.options.integer("pad_end", 0)
    if before > 0 or after > 0:
        raise scope.options.error("pad_beg and pad_end can only crop. Make them 0 or negative.")
    return -before, tuple(size + before + after for size in scope.x.shape[2:])


def _interp_size(scope: Scope, sizes: Shape) -> Shape:
    options = scope.options
    has_one_factor = options.has("zoom_factor") != options.has("shrink_factor")
    if len(scope.bottoms) == 2:
        if len(scope.bottoms[1].shape) != 4 or options.has("zoom_factor", "shrink_factor", "height", "width"):
            raise NetError(
                "its second bottom gives the size, so it needs 4 axes, and no option may give one too."
            )
        return scope.bottoms[1].shape[2:]
    if not has_one_factor and (options.has("height", "width") or not options.has("zoom_factor")):
        return options.integer("height", minimum=1), options.integer("width", minimum=1)
    shrink, zoom = (options.integer(name, 1, minimum=1) for name in ("shrink_factor", "zoom_factor"))
    return tuple((size - 1) // shrink * zoom + 1 for size in sizes)


@Rule("Interp", "interp_param", "height width zoom_factor shrink_factor pad_beg pad_end", bottoms=(1, 2))
def interp(scope: Scope) -> Tensor:
    scope.require_axes(4)
    start, sizes = interp_crop(scope)
    x = scope.window(scope.x, (0, 0, start, start), scope.x.shape[:2] + sizes)
    shape = x.shape[:2] + _interp_size(scope, sizes)
    # Opset 11 wants the unused region and scales as empty tensors; 13 lets them be left out.
    unused = Tensor("", (0,))
    if scope.builder.opset < 13:
        unused = Tensor(scope.builder.constant("empty", lambda _: np.empty(0, np.float32)), (0,))
    options: dict[str, Any] = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    return scope.op("Resize", x, unused, unused, scope.integers(shape), shape=shape, **options)


def _box_sizes(options: Block) -> list[tuple[float, float]]:
    """Returns the width and height of each prior box at one position, in SSD's order."""
    smallest, largest = options.numbers("min_size"), options.numbers("max_size")
    given_ratios = options.numbers("aspect_ratio")
    if not smallest or len(largest) not in (0, len(smallest)):
        raise options.error("it needs a min_size, and either no max_size or one for each.")
    if not all(0 < value < math.inf for value in smallest + largest + given_ratios):
        raise options.error("sizes and aspect ratios must be positive.")
    ratios = [1.0]
    for ratio in given_ratios:
        if all(abs(ratio - seen) >= 1e-6 for seen in ratios):
            ratios += [ratio, 1 / ratio] if options.flag("flip", True) else [ratio]
    boxes: list[tuple[float, float]] = []
    for index, side in enumerate(map(int, smallest)):  # SSD truncates sizes to whole pixels
        boxes.append((side, side))
        if largest:
            between = math.sqrt(side * int(largest[index]))
            boxes.append((between, between))
        boxes += [(side * math.sqrt(ratio), side / math.sqrt(ratio)) for ratio in ratios[1:]]
    return boxes


@Rule(
    "PriorBox",
    "prior_box_param",
    "min_size max_size aspect_ratio flip clip variance img_size img_h img_w step step_h step_w offset",
    bottoms=(2, 2),
)
def prior_box(scope: Scope) -> Tensor:
    options = scope.options
    if any(len(bottom.shape) != 4 for bottom in scope.bottoms):
        raise NetError(f"both bottoms need 4 axes, but {scope.describe()} and {scope.describe(1)}.")
    (rows, columns), (height, width) = (bottom.shape[2:] for bottom in scope.bottoms)
    height = options.integer("img_h", options.integer("img_size", height, 1), 1)
    width = options.integer("img_w", options.integer("img_size", width, 1), 1)
    step_y = options.number("step_h", options.number("step", height / rows))
    step_x = options.number("step_w", options.number("step", width / columns))
    offset, clip = options.number("offset", 0.5), options.flag("clip", False)
    sizes, variances = _box_sizes(options), options.numbers("variance") or [0.1]
    if len(variances) not in (1, 4):
        raise options.error(f"it has {len(variances)} variance. Give one or four.")

    def boxes_and_variances() -> Array:
        grid = np.meshgrid((np.arange(columns) + offset) * step_x, (np.arange(rows) + offset) * step_y)
        centres, half = np.stack(grid, -1)[:, :, None], np.array(sizes) / 2
        corners = np.concatenate([centres - half, centres + half], -1) / [width, height, width, height]
        return np.stack([corners.clip(0, 1) if clip else corners, np.broadcast_to(variances, corners.shape)])

    return scope.computed((1, 2, rows * columns * len(sizes) * 4), boxes_and_variances)
