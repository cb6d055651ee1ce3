"""The ONNX frontend, which also handles networks exported from TensorFlow and PyTorch."""
