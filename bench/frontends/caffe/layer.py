"""Reads a Caffe layer in the current (V2) format, or upgrades it from V0, V1 or Facebook C3D 1.0."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from bench.core.errors import BenchError
from bench.frontends.caffe.text import Block, Field, NetError

# V1 types in the order of their enum numbers. Most differ from V2's only in case and underscores.
_V1_BY_NUMBER = (
    "NONE ACCURACY BNLL CONCAT CONVOLUTION DATA DROPOUT EUCLIDEAN_LOSS FLATTEN HDF5_DATA HDF5_OUTPUT IM2COL "
    "IMAGE_DATA INFOGAIN_LOSS INNER_PRODUCT LRN MULTINOMIAL_LOGISTIC_LOSS POOLING RELU SIGMOID SOFTMAX "
    "SOFTMAX_LOSS SPLIT TANH WINDOW_DATA ELTWISE POWER SIGMOID_CROSS_ENTROPY_LOSS HINGE_LOSS MEMORY_DATA "
    "ARGMAX THRESHOLD DUMMY_DATA SLICE MVN ABSVAL SILENCE CONTRASTIVE_LOSS EXP DECONVOLUTION"
)
_V1_NUMBERS = {str(number): name for number, name in enumerate(_V1_BY_NUMBER.split())}

# Every blob in C3D 1.0 has five axes, which changes what these three layer types compute.
_C3D_TYPES = {"INNER_PRODUCT": "InnerProduct5D", "FLATTEN": "Flatten5D", "SOFTMAX": "Softmax5D"}
_C3D_SECTIONS = {
    "CONVOLUTION3D": {"convolution_param": "convolution3d_param"},
    "POOLING3D": {"pooling_param": "pooling3d_param"},
    "VIDEO_DATA": {"image_data_param": "video_data_param"},
}

# V0 lists a layer's options next to its name. This maps each V0 type to its V2 type and options block.
_V0_TYPES = {
    "conv": ("Convolution", "convolution_param"),
    "innerproduct": ("InnerProduct", "inner_product_param"),
    "pool": ("Pooling", "pooling_param"),
    "lrn": ("LRN", "lrn_param"),
    "dropout": ("Dropout", "dropout_param"),
    "concat": ("Concat", "concat_param"),
    "data": ("Data", "data_param"),
    "images": ("ImageData", "image_data_param"),
    "hdf5_data": ("HDF5Data", "hdf5_data_param"),
    "window_data": ("WindowData", "window_data_param"),
}
_V0_OPTIONS = {
    "kernelsize": "kernel_size",
    "biasterm": "bias_term",
    "batchsize": "batch_size",
    "cropsize": "crop_size",
}


@dataclass(frozen=True)
class Layer:
    name: str
    type: str
    bottoms: tuple[str, ...]
    tops: tuple[str, ...]
    settings: Block  # every other field
    line: int

    @property
    def plain_type(self) -> str:
        return self.type.lower().replace("_", "")

    @classmethod
    def from_block(cls, block: Block, kind: str) -> "Layer":
        return cls(
            name=block.text("name"),
            type=kind,
            bottoms=tuple(block.texts("bottom")),
            tops=tuple(block.texts("top")),
            settings=block.without("name", "type", "bottom", "top"),
            line=block.line or 1,
        )


def place(source: Path, layer: Layer, line: int | None = None) -> str:
    return f'{source}:{line or layer.line}: layer "{layer.name}"'


@contextmanager
def blame(source: Path, layer: Layer | None = None) -> Iterator[None]:
    """Converts a `NetError` into a `BenchError` that names the file, line and layer."""
    try:
        yield
    except NetError as fault:
        where = place(source, layer, fault.line) if layer else f"{source}:{fault.line or 1}"
        raise BenchError(f"{where}: {fault}") from None


def read_layers(net: Block) -> list[Layer]:
    if net.has("layer") and net.has("layers"):
        line = max(net.all("layer")[0].line, net.all("layers")[0].line)
        raise NetError('the file mixes "layer" with the older "layers", which Caffe refuses. Use one.', line)
    if net.has("layer"):
        return [Layer.from_block(block, block.text("type")) for block in net.blocks("layer")]
    blocks = net.blocks("layers")
    if any(block.has("layer") for block in blocks):
        return _absorb_padding([_from_v0(block) for block in blocks])
    is_c3d = any(block.text("type").upper() in _C3D_SECTIONS for block in blocks)
    return [_from_v1(block, is_c3d) for block in blocks]


def _renamed(block: Block, names: dict[str, str]) -> Block:
    return Block(tuple(f._replace(name=names.get(f.name, f.name)) for f in block.fields), block.line)


def _from_v1(block: Block, is_c3d: bool) -> Layer:
    kind = _V1_NUMBERS.get(block.text("type"), block.text("type").upper())
    block = _renamed(block, _C3D_SECTIONS.get(kind, {}))
    if kind == "ELTWISE_PRODUCT":
        kind, block = "Eltwise", block.plus(eltwise_param=Block().plus(operation="PROD"))

    modes = block.all("blob_share_mode")
    sharing = []
    for index, name in enumerate(block.all("param")):
        mode = [field._replace(name="share_mode") for field in modes[index : index + 1]]
        sharing.append(Field("param", Block((name._replace(name="name"), *mode), name.line), name.line))
    block = Block((*block.without("param", "blob_share_mode").fields, *sharing), block.line)
    return Layer.from_block(block, _C3D_TYPES.get(kind, kind) if is_c3d else kind)


def _from_v0(block: Block) -> Layer:
    inner = block.block("layer")
    kind, section = _V0_TYPES.get(inner.text("type").lower(), (inner.text("type"), None))
    options = _renamed(inner.without("name", "type", "blobs_lr", "weight_decay"), _V0_OPTIONS)
    settings = Block((), block.line).plus(**{section: options}) if section else options
    return replace(Layer.from_block(block, kind), name=inner.text("name"), settings=settings)


def _absorb_padding(layers: list[Layer]) -> list[Layer]:
    """Merges each V0 padding layer into the convolution or pooling that follows it, as Caffe does."""
    padded: dict[str, Layer] = {}
    kept = []
    for layer in layers:
        if layer.type.lower() == "padding" and len(layer.bottoms) == len(layer.tops) == 1:
            padded[layer.tops[0]] = layer
            continue
        if padding := next((padded[blob] for blob in layer.bottoms if blob in padded), None):
            if layer.type not in ("Convolution", "Pooling"):
                raise NetError(
                    f'only conv or pool may follow the padding layer "{padding.name}".', layer.line
                )
            section = f"{layer.type.lower()}_param"
            options = layer.settings.block(section).plus(pad=padding.settings.integer("pad", 0))
            layer = replace(
                layer, bottoms=padding.bottoms, settings=layer.settings.plus(**{section: options})
            )
        for top in layer.tops:
            padded.pop(top, None)
        kept.append(layer)
    return kept
