"""Calls whose kernels the small ones of operations.py do not reach. Each maker gives a call and the plans to name."""

import functools

import four_bit
import torch
from oracle import BF16, FP16, FP32

import warpmill


def _normal(device, *shape, dtype=BF16):
    return (torch.randn(shape, device=device) / 8).to(dtype)


def _weights(device, kind, *shape):
    if kind in four_bit.FOUR_BIT:
        return four_bit.drawn(torch.Generator().manual_seed(0), kind, *shape, size=0.01, device=device).pack()
    w = _normal(device, *shape)
    if kind == "int8":
        return (w * 200).to(torch.int8), torch.rand(*shape[:-1], 1, device=device) / 100
    return warpmill.quantize(w, (128, 128)) if kind == "fp8" else w


def _gemm(dtype, m, n, k, device, plans=(), **options):
    a, b = _normal(device, k, m, dtype=dtype).T, _normal(device, k, n, dtype=dtype)
    return functools.partial(warpmill.gemm, a, b, **options), plans


def _linear(kind, m, device):
    return functools.partial(warpmill.linear, _normal(device, m, 640), _weights(device, kind, 264, 640)), ()


def _padded(device):
    ids = torch.tensor([0] * 70 + [-1] * 58 + [1] * 5 + [-1] * 251, dtype=torch.int32, device=device)
    a, b = warpmill.quantize(_normal(device, 384, 256)), _weights(device, "fp8", 2, 2304, 256)
    return functools.partial(warpmill.fp8_gemm, a, b, ids=ids, zero_padding=True), ()


def _odd_lists(device):
    a, b = ([_normal(device, *shape) for shape in side] for side in ([(301, 2079), (5, 77)], [(2079, 41), (77, 9)]))
    return functools.partial(warpmill.grouped_gemm, a, b), ()


def _with_gradients(function, *leaves):
    def both_passes(**plan):
        out = function(*leaves, **plan)
        return torch.autograd.grad(out, leaves, torch.ones_like(out))

    for leaf in leaves:
        leaf.requires_grad_()
    return both_passes, ()


def _convolution(dtype, channels, device):
    x, w = (_normal(device, *shape, channels, dtype=dtype).permute(0, 3, 1, 2) for shape in ((4, 28, 28), (48, 3, 3)))
    return _with_gradients(functools.partial(warpmill.conv2d, padding=1, tf32=dtype == FP32), x, w)


def _few_channels(inputs, outputs, plans, device):
    shapes = (2, 13, 9, inputs), (outputs, 3, 3, inputs)
    x, w = (_normal(device, *shape).permute(0, 3, 1, 2) for shape in shapes)

    def both_passes(**options):
        warpmill.conv2d_dgrad(x.shape, w, warpmill.conv2d(x, w, 2, 1, **options), 2, 1, **options)

    return both_passes, plans


def _odd_stem(inputs, outputs, device):
    x, w = (_normal(device, *shape, inputs).permute(0, 3, 1, 2) for shape in ((2, 13, 9), (outputs, 3, 3)))
    return functools.partial(warpmill.conv2d, x, w), ["stem"]


def _layer(kind, tokens, device, plans=()):
    x, logits = _normal(device, tokens, 512), _normal(device, tokens, 16)
    w1, w2 = _weights(device, kind, 16, 512, 512), _weights(device, kind, 16, 512, 256)
    return functools.partial(warpmill.moe, x, w1, w2, logits=logits, top_k=4), plans


def _training(precision, device):
    weights, ids = torch.rand(300, 4, device=device).topk(2)
    leaves = _normal(device, 300, 256), _normal(device, 4, 256, 256), _normal(device, 4, 256, 128), weights
    return _with_gradients(lambda x, w1, w2, mix: warpmill.moe(x, w1, w2, ids, mix, precision=precision), *leaves)


_FUSED = "chained:64x256;", "chained:160x256;", ";combining:176x128"
LARGER_CALLS = {
    "fp32": functools.partial(_gemm, FP32, 131, 139, 403, plans=["portable:64x64,split=2", "portable:64x64,fma=1"]),
    "fp64": functools.partial(_gemm, torch.float64, 131, 139, 403, plans=["portable:64x64,split=2"]),
    "tf32_copied": functools.partial(_gemm, FP32, 1024, 1024, 1024, tf32=True),
    "bf16_copied": functools.partial(_gemm, BF16, 1023, 1021, 1019),
    "odd_results": functools.partial(_gemm, BF16, 77, 131, 40, plans=["broad:64x128", "expand:32x256,warps=4"]),
    "odd_tf32_results": functools.partial(_gemm, FP32, 1021, 1023, 1024, tf32=True),
    "odd_stem": functools.partial(_odd_stem, 5, 67),
    "int8_linear": functools.partial(_linear, "int8", 150),
    "direct_linear": functools.partial(_linear, "mxfp4", 5),
    "zeroed_padding": _padded,
    "odd_lists": _odd_lists,
    "conv_copied": functools.partial(_convolution, FP16, 45),
    "conv_odd_pixels": functools.partial(_few_channels, 11, 29, ["compact:32x32", "compact:16x8"]),
    "conv_short_taps": functools.partial(_few_channels, 32, 48, ["broad:64x64", "broad:128x128,pair=2"]),
    "conv_tf32": functools.partial(_convolution, FP32, 64),
    **{f"fused_{kind}": functools.partial(_layer, kind, 200, plans=_FUSED) for kind in ("fp8", "bf16")},
    "int8_layer": functools.partial(_layer, "int8", 200),
    **{
        f"{kind}_{tokens}_tokens": functools.partial(_layer, kind, tokens)
        for kind in ("fp8", "mxfp4")
        for tokens in (1, 2, 6)
    },
    "training": functools.partial(_training, None),
    "training_in_fp8": functools.partial(_training, "fp8"),
}
