"""Turns a network into what a backend builds its engines from, such as an ONNX graph or a program."""
