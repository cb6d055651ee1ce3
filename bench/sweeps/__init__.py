"""Checks families of small networks against Caffe, over a grid of parameters."""
