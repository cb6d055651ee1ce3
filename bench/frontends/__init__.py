"""Frontends turn a user's network into one ONNX graph."""
