"""Families of small nets over a grid of parameters, each checked against Caffe."""
