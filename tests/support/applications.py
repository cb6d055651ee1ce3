"""A finder of the brightest tile in a picture, and a classifier of a tile's colour, to make pipelines of."""

import textwrap

import numpy as np

from tests.support.helpers import write
from tests.support.tiny_onnx import saved

SIDE, TILE = 16, 8


def networks():
    finder = f"""g (float[batch, 3, {SIDE}, {SIDE}] image) => (float[batch, 4] heat) {{
        tiles = Conv<strides=[{TILE}, {TILE}]>(image, w)
        heat = Flatten(tiles)
    }}"""
    classifier = f"""g (float[batch, 3, {TILE}, {TILE}] tile) => (float[batch, 3] scores) {{
        colours = Conv(tile, w)
        scores = Flatten(colours)
    }}"""
    mean = np.full((1, 3, TILE, TILE), 1 / TILE**2, np.float32)
    by_colour = np.eye(3, dtype=np.float32)[:, :, None, None] * mean
    return saved(finder, "finder.onnx", w=mean), saved(classifier, "classifier.onnx", w=by_colour)


def crop(heat, picture):
    tiles = picture.reshape(-1, 3, 2, TILE, 2, TILE).transpose(0, 2, 4, 1, 3, 5).reshape(-1, 4, 3, TILE, TILE)
    return tiles[np.arange(len(heat)), heat.argmax(axis=1)]


def labelled_set(count=24, name="set.npz"):
    """Each picture has one bright tile, whose colour is its class. The other tiles have another colour."""
    generator = np.random.default_rng(0)
    pictures, labels = generator.uniform(0, 10, (count, 3, SIDE, SIDE)), np.arange(count) % 3
    for picture, label, (y, x) in zip(
        pictures, labels, TILE * generator.integers(2, size=(count, 2)), strict=True
    ):
        picture[(label + 1) % 3] += 60
        picture[label, y : y + TILE, x : x + TILE] += 180
    np.savez(name, images=pictures.astype(np.float32), labels=labels)
    return name


def app(middle="return picture[:, :, :8, :8]", top="", name="app.py"):
    """Writes a pipeline's file, whose crop has this body."""
    networks()
    body = textwrap.indent(textwrap.dedent(middle).strip(), "    ")
    text = f"""import os, sys, time
import numpy as np
import bench
{top}
def crop(heat, picture):
{body}

def build():
    return bench.Pipeline("finder.onnx", crop, "classifier.onnx")
"""
    return f"{write(text, name)}:build"
