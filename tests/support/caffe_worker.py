"""Runs in Caffe's Python, and uses nothing of bench. For each folder named on stdin, it runs net.prototxt
on weights.caffemodel, which it first fills at random if there is none."""

import os
import sys

os.environ.update(GLOG_minloglevel="2", OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1")
import caffe
import numpy as np


def run():
    random = np.random.RandomState(0)
    net = caffe.Net("net.prototxt", caffe.TEST)
    if os.path.exists("weights.caffemodel"):
        net.copy_from("weights.caffemodel")
    else:
        for layer in net.layers:
            for index, blob in enumerate(layer.blobs):
                is_positive = layer.type == "BatchNorm" and index > 0
                values = random.uniform(0.5 if is_positive else -1, 1, blob.data.shape)
                blob.data[...] = values / np.sqrt(np.prod(blob.data.shape[1:]))
        net.save("weights.caffemodel")
    for name, values in np.load("inputs.npz").items():
        net.blobs[name].data[...] = values
    np.savez("expected.npz", **net.forward())


for line in sys.stdin:
    # Caffe aborts on a bad net, so each gets a process of its own.
    if not os.fork():
        os.chdir(line.strip())
        os.dup2(os.open("caffe.log", os.O_WRONLY | os.O_CREAT), 2)
        run()
        os._exit(0)
    print(os.wait()[1], flush=True)
