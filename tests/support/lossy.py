"""Small trained classifiers that lose a known amount of accuracy in INT8."""

import numpy as np

import bench
from tests.support.tiny_onnx import saved

SOUND, SLIGHT, MILD, RUINED = (0, 8), (3, 8), (22, 1), (90, 1)  # they lose about 1, 3, 13 and 45 points


def lossy(kind, name="net"):
    """Its classes share a large direction, which rounding favours. NAME.npz holds labelled items."""
    shared, seed = kind
    random = np.random.default_rng(seed)
    weights = np.float32(random.normal(size=(64, 20))) + shared * np.float32(random.normal(size=(64, 1)))
    x = np.float32(random.normal(size=(300, 64)))
    np.savez(f"{name}.npz", x=x, labels=(x @ weights).argmax(1))
    np.save("others.npy", np.float32(np.random.default_rng(2).normal(size=(100, 64))))
    return saved("g (float[n,64] x) => (float[n,20] y) { y = Gemm(x, w) }", f"{name}.onnx", w=weights)


def run(net, precision="int8", **options):
    (result,) = bench.run(net, **{"devices": "cpu", "precisions": precision} | options)
    return result
