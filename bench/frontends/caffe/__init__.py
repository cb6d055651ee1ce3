"""The Caffe frontend."""
