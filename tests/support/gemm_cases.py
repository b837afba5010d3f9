"""The problems of gemm, segment_gemm and k_grouped_gemm that every candidate plan must get right."""

import random

import torch
from cases import MIXED
from gemm_oracle import ACTIVATIONS, FP64, INT8, INT32, K_LAYOUTS, ROW_LAYOUTS, Case
from oracle import BF16, E4M3, E5M2, FP16, FP32

FEW = (3, 0, 9, 1, 2) * 14
ADAPTERS = tuple((i * 5) % 7 - 1 for i in range(len(FEW)))
ORDERS = {
    "nn": {"b_form": "padded"},
    "tn": {"a_form": "column_major", "b_form": "padded"},
    "tt": {"a_form": "column_major"},
}
WEIGHT_GRADIENT = ORDERS["tn"]

SHAPES = {
    **{
        f"dense_{m}x{n}x{k}": Case("dense", (m,), n, k)
        for m, n, k in [
            (1, 576, 2048),
            (15, 264, 1160),
            (31, 136, 832),
            (65, 1000, 512),
            (128, 328, 104),
            (200, 400, 2304),
            (513, 776, 64),
            (1100, 4360, 328),
            (4200, 1096, 264),
        ]
    },
    "batch": Case("batch", (150,) * 5, 264, 392),
    "batch_of_one_a": Case("batch", (20,) * 150, 136, 520, shared="a"),
    "batch_of_one_b": Case("batch", (257,) * 3, 392, 256, shared="b"),
    **{name: Case("dense", (330,), 456, 1096, **order) for name, order in ORDERS.items()},
    "nn_few_rows": Case("dense", (7,), 456, 1096, **ORDERS["nn"]),
    "offsets": Case("offsets", MIXED, 392, 328),
    "ids": Case("ids", MIXED, 392, 136),
    "counts": Case("counts", MIXED, 200, 136, **ORDERS["nn"]),
    "shrink": Case("offsets", FEW, 16, 1096),
    "shrink_many_rows": Case("offsets", MIXED, 64, 520),
    "expand": Case("offsets", FEW, 1096, 16),
    "expand_many_rows": Case("offsets", MIXED, 520, 64),
    "k_groups": Case("k_offsets", (162, 0, 577, 64, 0, 1), 264, 328, **WEIGHT_GRADIENT),
}

_SMALL = {"sizes": (100,), "n": 120, "other": 520}

FEATURES = {
    "fp16_everything": Case(
        "dense", (140,), 264, 520, FP16, alpha=0.5, beta=-2, c_type=FP32, bias_type=FP16, activation="relu"
    ),
    "fp32_out_in_place": Case("dense", (140,), 264, 520, d_type=FP32, beta=1),
    "gelu_odd_n": Case("dense", (60,), 121, 520, activation="gelu", bias_type=FP32, d_form="misaligned"),
    "transposed_d": Case("dense", **_SMALL, d_form="transposed"),
    "tf32": Case("dense", (140,), 264, 268, FP32, tf32=True),
    "tf32_nn": Case("dense", **_SMALL, a_type=FP32, tf32=True, **ORDERS["nn"]),
    "fp8": Case("dense", (140,), 264, 1168, E4M3, E5M2, scales="tensor"),
    "fp8_tn": Case("dense", **_SMALL, a_type=E4M3, scales="tensor", **ORDERS["tn"]),
    "fp8_block_batch": Case("batch", (100,) * 3, 136, 528, E4M3, scales="block"),
    "odd_strides": Case("dense", (140,), 264, 523, a_form="plain", b_form="misaligned"),
    "odd_strides_in_place": Case("dense", (140,), 264, 131, a_form="plain", b_form="misaligned"),
    "stepped_a": Case("dense", **_SMALL, a_form="stepped"),
    "fp32": Case("batch", (100,) * 2, 70, 1100, FP32, alpha=2, beta=0.5, activation="leaky_relu", b_form="plain"),
    "fp64": Case("dense", (70,), 130, 1100, FP64, beta=1, bias_type=FP64, a_form="transposed"),
    "fp64_edges": Case("offsets", (20, 0, 150), 136, 200, FP64, **ORDERS["nn"]),
    "int8": Case("dense", (30,), 66, 1100, INT8, alpha=0.5, beta=3, c_type=INT32, bias_type=INT32, activation="relu"),
    "segments_of_transposed_a": Case("lengths", MIXED, 120, 136, **ORDERS["tn"]),
    "lora_shrink_nn": Case(
        "lengths", FEW, 8, 520, FP16, weight_indices=ADAPTERS, index_type=torch.int64, b_form="plain"
    ),
    "lora_expand": Case("lengths", FEW, 520, 32, alpha=2, beta=1, weight_indices=ADAPTERS),
    "lora_expand_odd": Case("offsets", FEW, 201, 9, beta=1, bias_type=BF16, b_form="plain"),
    "k_groups_accumulate": Case("k_lengths", (162, 0, 77), 264, 120, d_type=FP32, beta=1, **WEIGHT_GRADIENT),
    "k_groups_along_k": Case("k_lengths", (162, 0, 77), 120, 100),
    "k_groups_fp8": Case("k_offsets", (256, 0, 128, 100), 264, 136, E4M3, d_type=FP32, scales="row", beta=1),
    "k_groups_fp8_tn": Case("k_lengths", (256, 0, 384), 120, 100, E4M3, scales="row", **WEIGHT_GRADIENT),
}

ALL = {**SHAPES, **FEATURES}

RANDOM_CASES = 200


def random_case(seed):
    """Sizes around the edges of tiles, with any mix of types, strides and formulas."""
    draw = random.Random(seed).choice
    layout = draw(["dense"] * 3 + ["batch", *ROW_LAYOUTS, *K_LAYOUTS])
    a_type = draw([BF16] * 3 + [FP16, FP32, FP32, E4M3, E5M2, FP64, INT8])
    results = {FP64: [FP64], INT8: [INT32]}.get(a_type, [BF16, FP16, FP32])
    is_fp8, is_dense, groups_k = a_type in (E4M3, E5M2), layout in ("dense", "batch"), layout in K_LAYOUTS
    scales = draw(["", "tensor", "block", "row"]) if is_fp8 else ""
    forms = ["padded", "column_major"] * 2 + ["plain", "transposed", "misaligned", "stepped"]

    def around(*edges):
        return draw(edges) + draw([-1, 0, 0, 1])

    sizes = [around(1, 8, 16, 64, 128, 256) for _ in range(1 if layout == "dense" else draw([1, 2, 4]))]
    if layout == "batch" or (groups_k and scales in ("block", "row")):
        sizes = [128 if groups_k else sizes[0]] * (len(sizes) - 1) + sizes[:1]
    has_indices = layout in ("offsets", "lengths") and draw([False, True])
    return Case(
        layout,
        tuple(sizes),
        around(1, 8, 64, 128, 200),
        around(1, 16, 64, 128, 640),
        a_type,
        b_type=draw([E4M3, E5M2]) if is_fp8 else None,
        d_type=draw(results),
        tf32=a_type == FP32 and draw([False, True, True]),
        scales=scales,
        alpha=draw([1, 1, -0.5]),
        beta=draw([0, 0, 1, 2] if is_dense else [0, 1]),
        c_type=draw([None, *results]) if is_dense else None,
        bias_type=None if groups_k else draw([None, None, *results]),
        activation=None if groups_k else draw([None] * 5 + list(ACTIVATIONS)),
        shared=draw(["", "a", "b"]) if layout == "batch" else "",
        weight_indices=(*(draw([-1, 0, 2]) for _ in sizes[1:]), 1) if has_indices else None,
        index_type=draw([INT32, torch.int64]),
        expected_m=draw([None, 1, 10**6]),
        a_form=draw(forms),
        b_form=draw(forms),
        d_form=draw(["aligned", "aligned", "misaligned", "transposed"]),
    )
