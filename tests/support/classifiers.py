"""Tiny trained nets whose right answers are plain to see."""

import numpy as np
from PIL import Image

from tests.support.caffemodels import caffemodel
from tests.support.helpers import data, layer, write

COLOURS = ("blue", "lime", "red")  # the classes, which are the channels in BGR


def colour_net(*sides, gain=1.0):
    """Its class is the strongest channel. Gives the arguments of bench.run."""
    sides = sides or (224, 224)
    pooling = "NdPooling" if len(sides) == 3 else "Pooling"
    text = data(1, 3, *sides) + layer(pooling, "pooling_param { pool: AVE global_pooling: true }", top="pool")
    text += layer("InnerProduct", "inner_product_param { num_output: 3 bias_term: false }", "pool", "fc")
    weights = write(caffemodel({"fc": [gain * np.eye(3)]}), "colours.caffemodel")
    return {
        "workloads": write(text, "colours.prototxt"),
        "weights": weights,
        "devices": "cpu",
        "preprocess": "raw",
    }


def picture(path, colour, mode="RGB", kind=None):
    Image.new("RGB", (40, 30), colour).convert(mode).save(write(b"", path), kind)


def colour_set(folder="set", count=7):
    """Gives each picture's name and class."""
    items = [(f"my {index}.png", index % 3) for index in range(count)]
    for name, label in items:
        picture(f"{folder}/{name}", COLOURS[label])
    write("".join(f"{name} {label}\n" for name, label in items), f"{folder}/val.txt")
    return items


def shades(folder, count, start=0):
    """Pictures that all differ, with their list."""
    for index in range(start, start + count):
        picture(f"{folder}/{index}.png", tuple(np.roll([0, 0, 255 - index], -(index % 3))))
    write("".join(f"{index}.png {index % 3}\n" for index in range(start, start + count)), f"{folder}/val.txt")
    return folder
