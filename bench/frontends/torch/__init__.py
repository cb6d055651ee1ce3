"""The PyTorch frontend. Only `frontend` and `naming` can be imported without the extra."""
