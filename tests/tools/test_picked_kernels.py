"""No kernel that the planner picks may spill, over seeded calls with random sizes, types, layouts and options.

A kernel is compiled for each set of options, and some need more registers than any with a test of its own.
WARPMILL_TEST_ALL_KERNELS=1 draws thousands of calls.
"""

import dataclasses
import math
import os
import random
from functools import partial

import pytest
import torch
from compiler_logs import faults, faults_in_cache
from formats import FORMATS, WHOLE
from oracle import BF16, E4M3, FP16, FP32, ceil_div
from programs import cli
from torch import empty

import warpmill

CALLS, AT_ONCE = 12000 if os.environ.get("WARPMILL_TEST_ALL_KERNELS") else 10, 500
ACTIVATIONS = ["relu", "leaky_relu", "gelu", "gelu", "silu", "sigmoid", "tanh", "hardswish"]
# The scales' type and the values that share one.
FOUR_BIT = {"mxfp4": (torch.uint8, 32), "nvfp4": (E4M3, 16), "int4": (BF16, 32)}


class Draw(random.Random):
    """No tensor's values are read, so their memory is never touched."""

    def __init__(self, seed):
        super().__init__(seed)
        self.unit = self.choice([1, 8, 8, 64])

    def size(self, least, most, unit=None):
        unit = unit or self.unit
        return unit * math.ceil(least * (most / least) ** self.random() / unit)

    def some(self, **options):
        return {name: value for name, value in options.items() if self.random() < 0.4}

    def matrices(self, kind, *shape):
        return self.choice([empty(shape, dtype=kind), empty(*shape[:-2], shape[-1], shape[-2], dtype=kind).mT])

    def formula(self, result, columns):
        bias = empty(columns, dtype=result.dtype)
        return {"out": result} | self.some(c=result, bias=bias, alpha=0.5, activation=self.choice(ACTIVATIONS))

    def weights(self, name, *shape):
        *lead, n, k = shape
        if name == "bf16":
            return empty(shape, dtype=BF16)
        if name in FOUR_BIT:
            kind, group = FOUR_BIT[name]
            scales = torch.ones(1, n, k // group).to(kind)
            one = warpmill.pack(torch.zeros(1, n, k // 2, dtype=torch.uint8), scales, name)
            return dataclasses.replace(one, data=one.data.new_empty(*lead, one.data.shape[1]))
        rows, depth, kind = FORMATS.get(name, (1, WHOLE, FP32))
        data = empty(shape, dtype=torch.int8 if name == "int8" else E4M3)
        return data, empty(*lead, ceil_div(n, rows), ceil_div(k, depth), dtype=kind)


def gemm(draw):
    kind, batch = (
        draw.choice([BF16, BF16, FP16, FP32, FP32, torch.float64]),
        draw.choice([(), (), (draw.size(2, 32, 1),)]),
    )
    m, n, k = draw.size(1, 4096), draw.size(8, 4096), draw.size(16, 4096 if batch else 32768)
    result = empty(*batch, m, n, dtype=draw.choice([kind, kind, kind if kind.itemsize > 2 else FP32]))
    options = draw.formula(result, n) | {"tf32": kind == FP32 and draw.random() < 0.5}
    return partial(warpmill.gemm, draw.matrices(kind, *batch, m, k), draw.matrices(kind, *batch, k, n), **options)


def segments(draw):
    groups, m, n, k = draw.size(2, 32, 1), draw.size(8, 16384, 1), draw.size(8, 4096), draw.size(8, 4096)
    x, w, offsets = empty(m, k, dtype=BF16), draw.matrices(BF16, groups, k, n), empty(groups + 1, dtype=torch.int32)
    options = draw.formula(empty(m, n, dtype=BF16), n)
    options["accumulate"] = options.pop("c", None) is not None
    return partial(warpmill.segment_gemm, x, w, offsets, **options)


def lists(draw):
    kind, count = draw.choice([BF16, FP16, FP32]), draw.size(2, 32, 1)
    m, n, k = draw.size(1, 2048), draw.size(8, 2048), draw.size(16, 8192)
    a, b, c = draw.matrices(kind, m, k), draw.matrices(kind, k, n), empty(m, n, dtype=kind)
    options = draw.some(c=[c] * count, activation=draw.choice(ACTIVATIONS), tf32=kind == FP32)
    return partial(warpmill.grouped_gemm, [a] * count, [b] * count, **options)


def convolution(draw):
    kind, batch, size = draw.choice([BF16, FP16, FP16, FP32]), draw.size(1, 64, 1), draw.size(7, 112, 1)
    inputs, outputs, taps, stride = (
        draw.size(3, 512),
        draw.size(8, 512),
        draw.choice([1, 3, 3, 5]),
        draw.choice([1, 1, 2]),
    )
    places = ceil_div(size, stride)
    shapes = (batch, inputs, size, size), (outputs, inputs, taps, taps), (batch, outputs, places, places)
    x, w, y = (empty(shape, dtype=kind, memory_format=torch.channels_last) for shape in shapes)
    passes = (
        (warpmill.conv2d, x, w, y),
        (warpmill.conv2d_dgrad, x.shape, w, y, x),
        (warpmill.conv2d_wgrad, x, w.shape, y, w),
    )
    *call, result = draw.choice(passes)
    return partial(*call, stride, taps // 2, tf32=kind == FP32, **draw.formula(result, result.shape[1]))


def linear(draw):
    m, n, k = draw.size(1, 8192, 1), draw.size(256, 8192, 8), draw.size(256, 8192, 128)
    w = draw.weights(draw.choice([*FORMATS, *FOUR_BIT, "int8", "128x128", "128x128"]), n, k)
    return partial(warpmill.linear, empty(m, k, dtype=BF16), w, **draw.some(bias=empty(n, dtype=BF16)))


def layer(draw):
    experts, tokens, top_k = draw.size(8, 128, 8), draw.size(1, 8192, 1), draw.choice([2, 4, 6, 8])
    hidden, inner = draw.size(512, 4096, 128), draw.size(128, 2048, draw.choice([64, 128, 128, 128]))
    name = draw.choice([*FORMATS, *FOUR_BIT, "int8", *["128x128", "bf16"] * 4])
    w1, w2 = draw.weights(name, experts, 2 * inner, hidden), draw.weights(name, experts, hidden, inner)
    given = {"topk_ids": empty(tokens, top_k, dtype=torch.int32), "topk_weights": empty(tokens, top_k)}
    options = draw.choice([given, {"logits": empty(tokens, experts, dtype=BF16), "top_k": top_k}])
    options |= draw.choice([{}, {}, {"bias1": empty(experts, 2 * inner), "bias2": empty(experts, hidden)}])
    options |= draw.some(activation=draw.choice(["gelu", "gelu_tanh", "relu2"]), limit=7.0)
    return partial(warpmill.moe, empty(tokens, hidden, dtype=BF16), w1, w2, **options)


KINDS = [gemm, gemm, segments, lists, convolution, convolution, linear, layer, layer]


def drawn(seed):
    draw = Draw(seed)
    return draw.choice(KINDS)(draw)


@pytest.mark.parametrize("first", range(0, CALLS, AT_ONCE))
def test_random_calls(first, tmp_path, monkeypatch):
    monkeypatch.setenv("WARPMILL_CACHE_DIR", str(tmp_path))
    calls = {seed: drawn(seed) for seed in range(first, min(first + AT_ONCE, CALLS))}
    count = warpmill.prepare_calls(calls.values(), arch="sm_90a")
    reports = faults_in_cache(tmp_path)
    assert len(reports) == count > 0
    assert not any(reports), [s for s, call in calls.items() if faults(warpmill.precompile(call, arch="sm_90a").log)]


# Addends that are read one by one, GELU, and biases beside NVFP4.
HUNGRY_SHAPES = [
    "segment-gemm --groups 4 --m 1554 --n 305 --k 11 --order nt --bias --accumulate",
    "segment-gemm --groups 10 --m 10847 --n 206 --k 24 --order nt --bias",
    "conv2d-wgrad --batch 32 --channels 45 --size 56 --k 13 --filter 3 --padding 1 --a-type fp16 --bias --accumulate",
    "conv2d-fprop --batch 21 --channels 6 --size 85 --k 81 --filter 3 --padding 1 --a-type fp16 --bias --accumulate",
    "conv2d-fprop --batch 28 --channels 8 --size 26 --k 40 --filter 3 --padding 1 --activation gelu --alpha",
    "conv2d-dgrad --batch 3 --channels 128 --size 100 --k 296 --filter 3 --a-type tf32 --activation silu --alpha",
    "moe --groups 40 --top-k 2 --m 1668 --n 896 --k 640 --activation gelu",
    "moe --groups 24 --top-k 8 --m 12 --n 512 --k 2432 --b-format nvfp4 --bias --bias-type fp32 --activation gelu",
]


@pytest.mark.parametrize("shape", HUNGRY_SHAPES)
def test_the_calls_that_need_the_most_registers(shape, tmp_path):
    cli(f"compile {shape} --arch sm_90a", WARPMILL_CACHE_DIR=tmp_path)
    reports = faults_in_cache(tmp_path)
    assert reports
    assert not any(reports)


def test_thin_operands_that_are_loaded_one_by_one():
    call = partial(warpmill.gemm, empty(11798, 831, dtype=BF16).T, empty(17, 11798, dtype=BF16).T)
    assert warpmill.plans(call, arch="sm_90a")[0].name.startswith("shrink")
    assert not faults(warpmill.precompile(call, arch="sm_90a").log)
