"""A small net for each layer type and each option that takes another path through the import."""

from tests.support.helpers import data, layer

MAP = data(2, 6, 7, 9)
CLIP = data(2, 2, 5, 7, 6)
TWO = MAP + data(2, 6, 7, 9, name="other")
SEQUENCE = data(5, 2, 3, 2) + data(5, 2, name="cont")
POSITIVE = MAP + layer("AbsVal", top="size")


def one(kind, section, options, source=MAP, **wiring):
    return source + layer(kind, f"{section}_param {{ {options} }}", **wiring)


def conv(options, source=MAP, kind="Convolution", **wiring):
    return one(kind, "convolution", f"num_output: 6 {options}", source, **wiring)


def pool(options, source=MAP, kind="Pooling", **wiring):
    return one(kind, "pooling", options, source, **wiring)


SHARED = 'param { name: "w" } param { name: "b" } inner_product_param { num_output: 3 }'

STOCK = {
    "conv-rectangular": conv("kernel_h: 2 kernel_w: 3 stride_h: 2 stride_w: 1 pad_w: 2"),
    "conv-grouped-dilated": conv("kernel_size: 2 dilation: 2 dilation: 3 group: 3 pad: 1 bias_term: false"),
    "conv-1d": conv("kernel_size: 3 stride: 2", data(2, 3, 9)),
    "conv-3d": conv("kernel_size: [2, 3, 1] stride: [1, 2, 2] pad: 1", CLIP),
    "conv-axis-2": conv("kernel_size: 3 axis: 2", CLIP),
    "conv-two-bottoms": conv("kernel_size: 3", TWO, bottom="data other", top="out out2"),
    "conv-kernel-overhangs": conv("kernel_size: 8 stride: 2"),
    "deconv": conv("kernel_size: 4 stride: 2 pad: 1", kind="Deconvolution"),
    "deconv-grouped": conv("kernel_h: 3 kernel_w: 2 stride: 3 group: 2", kind="Deconvolution"),
    "deconv-dilated": conv("kernel_size: 3 dilation: 2 stride: 2 pad: 1", kind="Deconvolution"),
    "deconv-3d": conv("kernel_size: 2 stride: 2", CLIP, "Deconvolution"),
    "im2col": one("Im2col", "convolution", "kernel_h: 2 kernel_w: 3 stride: 2 pad: 1"),
    "pool-max-padded": pool("kernel_size: 3 stride: 2 pad: 1"),
    "pool-max-long-overhang": pool("kernel_size: 5 stride: 3"),
    "pool-max-past-the-edge": pool("kernel_size: 1 stride: 5"),
    "pool-max-pad-on-one-axis": pool("kernel_h: 2 kernel_w: 1 stride: 5 pad_h: 1 pad_w: 0"),
    "pool-max-window-over-map": pool("kernel_size: 8 stride: 3"),
    "pool-max-mask": pool("kernel_size: 3 stride: 2 pad: 1", top="out mask"),
    "pool-ave-overhang": pool("pool: AVE kernel_size: 4 stride: 4"),
    "pool-ave-overhang-padded": pool("pool: AVE kernel_size: 4 stride: 3 pad: 1"),
    "pool-ave-past-the-edge": pool("pool: AVE kernel_size: 2 stride: 4", data(2, 3, 7, 7)),
    "pool-ave-global": pool("pool: AVE global_pooling: true"),
    "pool-ave-global-huge": pool("pool: AVE global_pooling: true", data(1, 2, 320, 320)),
    "spp": one("SPP", "spp", "pyramid_height: 2"),
    "spp-ave": one("SPP", "spp", "pyramid_height: 3 pool: AVE", data(2, 2, 11, 8)),
    "lrn": one("LRN", "lrn", "local_size: 3 alpha: 0.5 k: 2"),
    "lrn-wide": one("LRN", "lrn", "local_size: 17 beta: 0.5"),
    "lrn-within": one("LRN", "lrn", "local_size: 3 k: 7 norm_region: WITHIN_CHANNEL"),
    "batch-norm": one("BatchNorm", "batch_norm", "eps: 0.1"),
    "batch-norm-2d": one("BatchNorm", "batch_norm", "", data(3, 5)),
    "batch-norm-own-statistics": one("BatchNorm", "batch_norm", "use_global_stats: false"),
    "mvn": one("MVN", "mvn", "eps: 0.1"),
    "mvn-across": one("MVN", "mvn", "across_channels: true normalize_variance: false", data(2, 8)),
    "scale-all-axes": one("Scale", "scale", "axis: 2 num_axes: -1 bias_term: true"),
    "scale-scalar": one("Scale", "scale", "num_axes: 0"),
    "scale-by-bottom": one(
        "Scale", "scale", "axis: 0 bias_term: true", MAP + data(2, 6, name="s"), bottom="data s"
    ),
    "bias": one("Bias", "bias", "axis: -1"),
    "bias-by-bottom": one("Bias", "bias", "", MAP + data(6, 7, name="b"), bottom="data b"),
    "prelu": one("PReLU", "prelu", ""),
    "prelu-2d-shared": one("PReLU", "prelu", "channel_shared: true", data(2, 5)),
    "relu-leaky": one("ReLU", "relu", "negative_slope: -1.5"),
    "elu": one("ELU", "elu", "alpha: 0.3"),
    "sigmoid-tanh": MAP + layer("Sigmoid", top="s") + layer("TanH", bottom="s"),
    "bnll-large": one("Power", "power", "scale: 80", top="big") + layer("BNLL", bottom="big"),
    "threshold": one("Threshold", "threshold", "threshold: 0.2"),
    "power-cube": one("Power", "power", "power: 3 scale: 0.5 shift: -1"),
    "power-zero": one("Power", "power", "power: 0"),
    "exp": one("Exp", "exp", "base: 2 scale: 0.5 shift: 1"),
    "log": one("Log", "log", "base: 10 scale: 2 shift: 0.5", POSITIVE, bottom="size"),
    "eltwise-sum": one("Eltwise", "eltwise", "coeff: [1, -2, 0.5]", TWO, bottom="data other data"),
    "eltwise-max": one("Eltwise", "eltwise", "operation: MAX coeff: [2, 3]", TWO, bottom="data other"),
    "eltwise-prod": one("Eltwise", "eltwise", "operation: 0", TWO, bottom="data other"),
    "concat-last": one("Concat", "concat", "axis: -1", TWO, bottom="data other"),
    "concat-batch": one("Concat", "concat", "concat_dim: 0", TWO, bottom="data other"),
    "slice-even": one("Slice", "slice", "", top="a b c"),
    "slice-points": one("Slice", "slice", "slice_dim: 3 slice_point: [2, 3]", top="a b c"),
    "split-silence": MAP + layer("Split", top="a b c") + layer("Silence", "", "b", "", name="hush"),
    "crop": one(
        "Crop", "crop", "axis: 1 offset: [1, 0, 2]", MAP + data(2, 3, 4, 5, name="like"), bottom="data like"
    ),
    "flatten": one("Flatten", "flatten", "axis: 1 end_axis: -2"),
    "reshape": one("Reshape", "reshape", "shape { dim: [0, -1, 3] } axis: 1 num_axes: 3"),
    "reshape-adds-axis": one("Reshape", "reshape", "shape { dim: 1 } axis: -1 num_axes: 0"),
    "tile": one("Tile", "tile", "axis: 2 tiles: 3"),
    "reduction-to-scalar": one("Reduction", "reduction", "operation: ASUM coeff: 0.5"),
    "reduction-mean": one("Reduction", "reduction", "operation: MEAN axis: 2"),
    "reduction-sumsq": one("Reduction", "reduction", "operation: SUMSQ axis: -1"),
    "argmax": one("ArgMax", "argmax", "top_k: 3 out_max_val: true"),
    "argmax-axis": one("ArgMax", "argmax", "axis: 1"),
    "argmax-axis-values": one("ArgMax", "argmax", "axis: -1 top_k: 2 out_max_val: true"),
    "argmax-ties": MAP + layer("Threshold", top="t") + layer("ArgMax", "argmax_param { axis: 1 }", "t"),
    "inner-product": one("InnerProduct", "inner_product", "num_output: 4 axis: 2 transpose: true"),
    "shared-weights": TWO
    + layer("InnerProduct", SHARED, top="a")
    + layer("InnerProduct", SHARED, "other", "b"),
    "embed": one("Embed", "embed", "num_output: 3 input_dim: 11", data(2, 4)),
    "batch-reindex": MAP + data(5, name="rows") + layer("BatchReindex", bottom="data rows"),
    "lstm": one("LSTM", "recurrent", "num_output: 3", SEQUENCE, bottom="data cont"),
    "lstm-static-exposed": one(
        "LSTM",
        "recurrent",
        "num_output: 3 expose_hidden: true",
        SEQUENCE + data(2, 4, name="still") + data(1, 2, 3, name="h") + data(1, 2, 3, name="c"),
        bottom="data cont still h c",
        top="out h_end c_end",
    ),
    "lstm-unit": data(1, 4, 3)
    + data(1, 4, 12, name="gates")
    + data(1, 4, name="cont")
    + layer("LSTMUnit", bottom="data gates cont", top="c h"),
    "rnn-static": one(
        "RNN", "recurrent", "num_output: 3", SEQUENCE + data(2, 4, name="still"), bottom="data cont still"
    ),
    "softmax-axis-2": one("Softmax", "softmax", "axis: 2"),
    "dropout": MAP + layer("Dropout"),
    "parameter": MAP
    + layer("Parameter", "parameter_param { shape { dim: 6 } }", "", "p")
    + layer("Scale", bottom="data p"),
    "dummy-constant": MAP
    + layer("DummyData", "dummy_data_param { shape { dim: 6 } data_filler { value: 3 } }", "", "three")
    + layer("Bias", bottom="data three"),
    # Flatten shares its bottom's memory, so the ReLU changes what the Power reads.
    "in-place-on-shared-memory": MAP
    + layer("TanH", top="a")
    + layer("Flatten", "", "a", "flat")
    + layer("ReLU", "", "flat", "flat", name="relu")
    + layer("Power", "power_param { scale: 2 }", "a"),
}

CUBE = "kernel_shape { dim: [2, 3, 2] } stride_shape { dim: [2, 2, 3] }"
FACEBOOK_1_0 = """
input: "data" input_dim: [2, 2, 5, 7, 6]
layers { name: "c" type: CONVOLUTION3D bottom: "data" top: "c"
         convolution_param { num_output: 3 kernel_size: 3 kernel_depth: 2 pad: 1 temporal_pad: 1 } }
layers { name: "p" type: POOLING3D bottom: "c" top: "p"
         pooling_param { pool: MAX kernel_size: 2 kernel_depth: 1 stride: 2 temporal_stride: 1 } }
layers { name: "map" type: SOFTMAX bottom: "p" top: "map" }
layers { name: "flat" type: FLATTEN bottom: "p" top: "flat" }
layers { name: "fc" type: INNER_PRODUCT bottom: "flat" top: "fc" inner_product_param { num_output: 4 } }
"""

FORKS = {
    "nd-convolution": conv(f"{CUBE} pad_shape {{ dim: [0, 1, 1] }} group: 2", CLIP, "NdConvolution"),
    "nd-pooling-max": pool(CUBE, CLIP, "NdPooling"),
    "nd-pooling-ave": pool(f"pool: AVE {CUBE} pad_shape {{ dim: [0, 1, 1] }}", CLIP, "NdPooling"),
    "facebook-1.0": FACEBOOK_1_0,
    "facebook-1.1-convolution": one(
        "Convolution3D",
        "convolution3d",
        "num_output: 3 kernel_size: 3 kernel_depth: 2 temporal_stride: 2",
        CLIP,
    ),
    "facebook-1.1-pooling": one(
        "Pooling3D",
        "pooling3d",
        "pool: AVE kernel_size: 3 kernel_depth: 2 stride: 2 temporal_stride: 2",
        CLIP,
    ),
    "prelu-3d": one("PReLU", "prelu", "", CLIP),
    "ceil-mode": pool("kernel_size: 2 stride: 2 ceil_mode: false"),
    "round-mode": pool("pool: AVE kernel_size: 4 stride: 3 pad: 1 round_mode: FLOOR"),
    "round-mode-ceil": pool("kernel_size: 2 stride: 2 round_mode: CEIL"),
    "global-with-window": pool("pool: AVE global_pooling: true kernel_size: 7 stride: 7", data(2, 3, 7, 7)),
    "nvcaffe-hints": "default_forward_type: FLOAT16\n" + MAP + layer("ReLU", "forward_math: FLOAT"),
    "depthwise": conv("kernel_size: 3 pad: 1 group: 6", kind="DepthwiseConvolution"),
    "depthwise-no-group": conv("kernel_size: 3 stride: 2", kind="ConvolutionDepthwise"),
    "permute": one("Permute", "permute", "order: [0, 2, 3]"),
    "shuffle": one("ShuffleChannel", "shuffle_channel", "group: 2"),
    "normalize": one("Normalize", "norm", ""),
    "normalize-per-position": one("Normalize", "norm", "across_spatial: false channel_shared: false"),
    "axpy": TWO + data(2, 6, 1, 1, name="gate") + layer("Axpy", bottom="gate data other"),
    "interp-zoom": one("Interp", "interp", "zoom_factor: 3"),
    "interp-size-cropped": one("Interp", "interp", "height: 4 width: 11 pad_beg: -1 pad_end: -2"),
    "interp-shrink": one("Interp", "interp", "shrink_factor: 2"),
    "relu6-in-place": one("Power", "power", "scale: 5") + layer("ReLU6", "", "out", "out", name="relu"),
    "clip": one("Clip", "clip", "min: -0.5 max: 0.25"),
    "swish": one("Swish", "swish", "beta: 2"),
    "softmax-in-place": MAP + layer("TanH") + layer("Softmax", "", "out", "out", name="softmax"),
    "lower-case": MAP + layer("pooling", "POOLING_PARAM { pool: ave global_pooling: FALSE kernel_size: 2 }"),
}

NOT_IN_CAFFE = {
    "prior-box": one("PriorBox", "prior_box", "min_size: 4 max_size: 9 aspect_ratio: 2", bottom="data data"),
    "pool-stochastic": pool("pool: STOCHASTIC kernel_size: 2 stride: 2", POSITIVE, bottom="size"),
}

ALL = STOCK | FORKS | NOT_IN_CAFFE
