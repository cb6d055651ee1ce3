#!/usr/bin/env bash
# Installs BVLC Caffe 1.0 (CPU, pycaffe on Python 3.8) from conda-forge into PREFIX: 2 GB.
#
# The package's metadata is wrong twice: it asks for a scikit-image that Python 3.8 never had, and
# it leaves OpenCV unpinned though it links to 4.3. So the libraries are named here, and the package
# goes in by address, which skips the solver.
set -euo pipefail
prefix=${1:?usage: install-caffe.sh PREFIX}
if [ -d "$prefix" ]; then rmdir --ignore-fail-on-non-empty "$prefix"; fi
micromamba create -y -q -p "$prefix" -c conda-forge python=3.8 libopencv=4.3 boost=1.72 glog=0.4 \
    gflags=2.2 hdf5=1.10.6 libprotobuf=3.12 protobuf=3.12 lmdb leveldb snappy=1.1 openblas \
    'numpy<1.24' scikit-image six
touch "$prefix/.bench-caffe"  # marks the folder as safe to install over
address=$(micromamba search -c conda-forge 'caffe=1.0=py38h651ffd7_210' --json |
    "$prefix/bin/python" -c 'import json, sys; print(json.load(sys.stdin)["result"]["pkgs"][0]["url"])')
micromamba install -y -q -p "$prefix" "$address"
"$prefix/bin/python" -c 'import caffe; print("Caffe", caffe.__version__)'
