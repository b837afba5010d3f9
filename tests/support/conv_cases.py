"""Convolutions that between them reach every loader, and every way to store results."""

from conv_oracle import Case
from gemm_oracle import FP64, INT8, INT32
from oracle import BF16, FP32

SHAPES = {
    "wide": Case((3, 192, 13, 11), (264, 3, 3), 1, 1),
    "strided": Case((5, 72, 17, 14), (136, 3, 2), (2, 3), (1, 2), (1, 2)),
    "channels_45": Case((2, 45, 12, 15), (45, 3, 3), 2, 1),
    "channels_24": Case((2, 24, 12, 15), (32, 5, 3), (1, 2), 2, (2, 1), BF16),
    "stem": Case((3, 3, 75, 70), (72, 7, 7), 2, 3),
    "stem_uneven": Case((2, 4, 23, 95), (24, 3, 4), (1, 3), (0, 5), (2, 2), BF16, form="nchw"),
    "stem_of_8": Case((2, 8, 21, 40), (8, 2, 3), (3, 1), 1, dtype=BF16),
}

_FULL = {"alpha": 0.5, "beta": -2, "bias": True}
FEATURES = {
    "pointwise": Case((2, 64, 9, 30), (128, 1, 1), dtype=BF16),
    "pointwise_tf32": Case((2, 37, 9, 30), (72, 1, 1), dtype=FP32, tf32=True),
    "pointwise_fp64": Case((2, 12, 9, 30), (21, 1, 1), dtype=FP64, c="own", **_FULL),
    "skipped_pixels": Case((3, 11, 17, 14), (28, 1, 1), (2, 3), form="misaligned"),
    "skipped_rows": Case((3, 64, 17, 14), (72, 1, 3), (3, 2), (0, 1), form="cropped"),
    "channels_16": Case((2, 16, 11, 12), (16, 5, 5), 1, 2, form="sliced"),
    "tf32_channels_20": Case((2, 20, 11, 12), (20, 3, 3), 1, 1, dtype=FP32, tf32=True, form="sliced"),
    "tf32": Case((2, 40, 11, 12), (72, 3, 3), 2, 1, dtype=FP32, tf32=True),
    "tf32_odd": Case((2, 3, 11, 12), (45, 3, 3), 1, 1, dtype=FP32, tf32=True),
    "formula": Case((2, 64, 12, 10), (64, 3, 3), 2, 1, c="out", activation="relu", **_FULL),
    "formula_in_fp32": Case((2, 72, 8, 9), (64, 2, 2), d_type=FP32, c="channels", activation="gelu", **_FULL),
    "formula_of_stem": Case((2, 1, 20, 33), (40, 5, 5), 2, 2, c="own", activation="leaky_relu", d_form="nchw", **_FULL),
    "formula_of_few": Case((2, 40, 9, 13), (48, 3, 2), (1, 2), 1, c="own", activation="gelu", form="cropped", **_FULL),
    "sliced": Case((2, 64, 9, 9), (72, 3, 3), 1, 1, form="sliced", d_form="sliced"),
    "cropped": Case((2, 64, 9, 9), (72, 3, 3), 1, 1, form="cropped", d_form="cropped"),
    "misaligned": Case((2, 64, 9, 9), (72, 3, 3), 1, 1, form="misaligned", d_form="misaligned"),
    "past_the_limits_of_tma": Case((1, 64, 30, 5), (64, 2, 2), (9, 1), (0, 130), (1, 140)),
    "fp32": Case((2, 5, 9, 8), (7, 3, 2), 2, 1, dtype=FP32, c="own", **_FULL),
    "fp64": Case((2, 5, 19, 18), (7, 3, 2), 2, 1, dtype=FP64, c="own", **_FULL),
    "int8": Case((2, 5, 9, 8), (7, 3, 2), 2, 1, dtype=INT8, d_type=INT32),
}

ALL = SHAPES | FEATURES
