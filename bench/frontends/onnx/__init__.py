"""The ONNX frontend: the way in for TensorFlow and PyTorch nets."""
