"""One layer of a BERT as an ONNX graph, whose norms have one loud channel, as trained ones do."""

import numpy as np

from tests.support.tiny_onnx import noise, parsed

_WIDTH = 32
_LAYER = """g (float[N,{tokens},32] x) => (float[N,{tokens},32] y) {{
    n = LayerNormalization(x, gain, shift)
    q = MatMul(n, square) parts = Reshape(q, split) heads = Transpose<perm=[0,2,1,3]>(parts)
    keys = Transpose<perm=[0,2,3,1]>(parts) scores = MatMul(heads, keys) {softmax}
    mixed = MatMul(shares, heads) turned = Transpose<perm=[0,2,1,3]>(mixed) context = Reshape(turned, whole)
    o = MatMul(context, square) first = Add(o, n) m = LayerNormalization(first, gain, shift)
    up = MatMul(m, wide) d = Div(up, root) e = Erf(d) f = Add(e, one) h = Mul(half, f) gelu = Mul(up, h)
    down = MatMul(gelu, narrow) y = Add(down, m) }}"""
_MASKED = "masked = Add(scores, mask) shares = Softmax(masked)"


def encoder(heads=2, tokens=6, mask=None):
    model = parsed(
        _LAYER.format(tokens=tokens, softmax="shares = Softmax(scores)" if mask is None else _MASKED),
        gain=np.float32([30] + [1] * (_WIDTH - 1)),
        shift=noise(_WIDTH),
        square=noise(_WIDTH, _WIDTH) / 50,
        wide=noise(_WIDTH, 2 * _WIDTH) / 20,
        narrow=noise(2 * _WIDTH, _WIDTH) / 5,
        root=np.float32(2**0.5),
        one=np.float32(1),
        half=np.float32(0.5),
        split=np.int64([0, tokens, heads, _WIDTH // heads]),
        whole=np.int64([0, tokens, _WIDTH]),
        **({} if mask is None else {"mask": np.float32(mask)}),
    )
    for node in model.graph.node:
        node.name = node.output[0]
    return model
