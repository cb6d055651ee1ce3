"""Writes .caffemodel bytes field by field, in each dialect."""

import numpy as np


def varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


def _sizes(shape, axes):
    return b"".join(field(number, size) for number, size in enumerate((1,) * (axes - len(shape)) + shape, 1))


def _shape(array):
    return field(7, field(1, b"".join(map(varint, array.shape))))


def _video_caffe(array):
    n, c, length, h, w = (1,) * (5 - array.ndim) + array.shape
    return _sizes((n, c, h, w), 4) + field(7777, length) + field(5, array.tobytes())


BLOBS = {
    "shaped": lambda a: _shape(a) + field(5, a.tobytes()),
    "with gradients": lambda a: _shape(a) + field(5, a.tobytes()) + field(6, np.ones_like(a).tobytes()),
    "doubles": lambda a: _shape(a) + field(8, a.astype("<f8").tobytes()),
    "legacy": lambda a: _sizes(a.shape, 4) + field(5, a.tobytes()),
    "nvcaffe": lambda a: _shape(a) + field(10, 1) + field(12, a.tobytes()),
    "facebook": lambda a: _sizes(a.shape, 5) + field(6, a.tobytes()) + field(7, np.ones_like(a).tobytes()),
    "video-caffe": _video_caffe,
}


def caffemodel(layers, version=2, blob="shaped"):
    def entry(name, arrays):
        def body(name_field, blobs_field):
            blobs = (field(blobs_field, BLOBS[blob](np.asarray(array, "<f4"))) for array in arrays)
            return field(name_field, name.encode()) + b"".join(blobs)

        return (field(2, field(1, body(1, 50))), field(2, body(4, 6)), field(100, body(1, 7)))[version]

    return b"".join(entry(name, arrays) for name, arrays in layers.items())
