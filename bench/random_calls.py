"""Seeded random calls over operations, types, layouts, alignments and sizes, each with torch's ways to do the same."""

import functools
import itertools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch.nn import functional

import warpmill

E4M3 = torch.float8_e4m3fn

# The operands' type, the result's, and an element's bound, as a share of its own size and the result's usual one.
TYPES = {
    "bf16": (torch.bfloat16, torch.bfloat16, 2**-7),
    "fp16": (torch.float16, torch.float16, 2**-9),
    "tf32": (torch.float32, torch.float32, 2**-10),
    "fp32": (torch.float32, torch.float32, 2**-13),
    "fp64": (torch.float64, torch.float64, 2**-40),
    "int8": (torch.int8, torch.int32, 0),
    "e4m3": (E4M3, torch.bfloat16, 2**-7),
}
FLOATS = ["bf16"] * 4 + ["fp16"] * 2 + ["tf32", "fp32"]


@dataclass
class Call:
    """Warpmill's is `function(*inputs, out=out, **options)`. `peers` take nothing, and `exact` gives FP64 results."""

    sizes: str
    function: Callable
    inputs: tuple
    out: torch.Tensor | list[torch.Tensor]
    peers: list[Callable]
    exact: Callable
    options: dict = field(default_factory=dict)

    def run(self, **settings):
        self.function(*self.inputs, out=self.out, **self.options, **settings)

    def plans(self, **settings):
        return warpmill.plans(self.run, **settings)


class Draw:
    """One case. Each `build` gives the same call, on new memory. `scale` shrinks the limits on its work."""

    def __init__(self, seed, number, device="cuda", scale=1.0):
        self.number, self.seed, self.device, self.scale = number, f"{seed} {number}", device, scale
        choose = random.Random(self.seed + " kind").choice
        self.operation = choose([name for name, (_, _, share) in OPERATIONS.items() for _ in range(share)])
        self.type = choose(OPERATIONS[self.operation][1])
        # Torch has no FP8 or INT8 for rows that are not on 16 bytes.
        self.is_odd = self.type not in ("e4m3", "int8") and choose([False, False, True])
        self.dtype, self.result_type, self.bound = TYPES[self.type]

    def build(self):
        self.random = random.Random(self.seed)
        call = OPERATIONS[self.operation][0](self)
        if self.type == "tf32":
            call.options["tf32"] = True
        return call

    def size(self, least, most, unit=None):
        """Even in its logarithm. Without a unit it is a dimension that may lie along memory."""
        unit = unit or self.random.choice([1, 1, 8] if self.is_odd else [16, 64, 128])
        return unit * math.ceil(math.exp(self.random.uniform(math.log(least), math.log(most))) / unit - 0.5) or unit

    def fits(self, products, elements):
        most_products = 2**36 if self.dtype.itemsize < 4 else 2**33
        return products <= most_products * self.scale and elements <= 2**26 * self.scale**0.5

    def sizes(self, groups=1, least_rows=1, most_rows=16384, row_unit=None, unit=None):
        while True:
            m = self.size(least_rows, most_rows, row_unit)
            n, k = self.size(16, 16384, unit), self.size(16, 16384, unit)
            if self.fits(groups * m * n * k, groups * (m * n + n * k + m * k)):
                return m, n, k

    def values(self, *shape):
        if self.dtype == torch.int8:
            return torch.randint(-128, 128, shape, dtype=self.dtype, device=self.device)
        wide = torch.float32 if self.dtype == E4M3 else self.dtype
        return torch.randn(shape, dtype=wide, device=self.device).to(self.dtype)

    def factor(self, operand):
        """In FP64, as it is multiplied. With a short K, TF32's rounding can be far larger than a sum that cancels."""
        if self.type != "tf32":
            return operand.double()
        mantissa, exponent = torch.frexp(operand.double())
        return (mantissa * 2**11).round() * torch.exp2(exponent.double() - 11)

    def matrices(self, *shape, order="n"):
        """Some are views into wider rows, and in an odd case those may start anywhere."""
        if order == "t":
            return self.matrices(*shape[:-2], shape[-1], shape[-2]).mT
        skipped = self.random.choice([0, 0, 0, 1 if self.is_odd else 0 if self.dtype.itemsize == 1 else 64])
        return self.values(*shape[:-1], skipped + shape[-1])[..., skipped:]

    def result(self, *shape):
        return torch.empty(shape, dtype=self.result_type, device=self.device)

    def order(self):
        return "nt" if self.dtype.itemsize == 1 else self.random.choice(["nt", "nt", "nn", "nn", "tn", "tt"])

    def edges(self, groups, mean, unit=1):
        sizes = [unit * round(mean * self.random.uniform(0.1, 1.9) / unit + 0.5) for _ in range(groups)]
        return list(itertools.accumulate(sizes, initial=0))


def _gemm(draw, batch=()):
    order = draw.order()
    if draw.type == "int8":
        m, n, k = draw.sizes(least_rows=32)
    else:
        m, n, k = draw.sizes(math.prod(batch), row_unit=1 if order[0] == "n" else None)
    a, b = draw.matrices(*batch, m, k, order=order[0]), draw.matrices(*batch, k, n, order=order[1])
    d, sizes = draw.result(*batch, m, n), "x".join(map(str, (*batch, m, n, k))) + f" {order}"
    if draw.type == "int8" or draw.random.random() < 0.8:
        peer = functools.partial(torch._int_mm if draw.type == "int8" else torch.matmul, a, b)
        return Call(sizes, warpmill.gemm, (a, b), d, [peer], lambda: draw.factor(a) @ draw.factor(b))
    c, add = draw.values(*d.shape), torch.baddbmm if batch else torch.addmm
    peer, exact = lambda: add(c, a, b), lambda: draw.factor(a) @ draw.factor(b) + c
    return Call(sizes + " + c", warpmill.gemm, (a, b), d, [peer], exact, {"c": c})


def _batched(draw):
    return _gemm(draw, (draw.size(2, 512, 1),))


def _linear(draw):
    m, n, k = draw.sizes(row_unit=1)
    x, w, bias = draw.matrices(m, k), draw.values(n, k), draw.values(n)
    peer, exact = lambda: functional.linear(x, w, bias), lambda: x.double() @ w.double().T + bias
    return Call(f"{m}x{n}x{k}", warpmill.linear, (x, w, bias), draw.result(m, n), [peer], exact)


def _fp8(draw):
    scaling = draw.random.choice(["tensor", "channel", "block"])
    m, n, k = draw.sizes(row_unit=4, unit=512) if scaling == "block" else draw.sizes(row_unit=1)
    a, b = draw.values(m, k), draw.values(n, k)
    shapes = {"tensor": [(1, 1)] * 2, "channel": [(1, m), (n, 1)], "block": [(k // 128, m), (n // 128, k // 128)]}
    a_scale, b_scale = (0.5 + torch.rand(shape, device=draw.device) for shape in shapes[scaling])
    a_scale = a_scale.T if scaling == "block" else a_scale.view(-1, 1)

    def widened(data, scale):
        blocks = data.double().view(scale.shape[0], -1, scale.shape[1], k // scale.shape[1])
        return (blocks * scale[:, None, :, None]).view(data.shape)

    return Call(
        f"{m}x{n}x{k} by {scaling}",
        warpmill.linear,
        ((a, a_scale), (b, b_scale)),
        draw.result(m, n),
        [lambda: torch._scaled_mm(a, b.T, a_scale, b_scale.T, out_dtype=draw.result_type)],
        lambda: widened(a, a_scale) @ widened(b, b_scale).T,
    )


def _one_by_one(a, b, d):
    return lambda: [torch.mm(left, right, out=out) for left, right, out in zip(a, b, d, strict=True)]


def _exact_products(draw, a, b):
    return lambda: [draw.factor(left) @ draw.factor(right) for left, right in zip(a, b, strict=True)]


def _segments(draw, as_lists=False):
    groups, order = draw.size(2, 64, 1), "n" + draw.random.choice("nt")
    m, n, k = draw.sizes(groups, most_rows=4096, row_unit=1)
    edges = draw.edges(groups, m)
    x, w, d = draw.matrices(edges[-1], k), draw.matrices(groups, k, n, order=order[1]), draw.result(edges[-1], n)
    offsets = torch.tensor(edges, dtype=torch.int32, device=draw.device)
    a, b, parts = x.tensor_split(edges[1:-1]), w.unbind(), list(d.tensor_split(edges[1:-1]))
    peers = [_one_by_one(a, b, parts)]
    if draw.type == "bf16" and not draw.is_odd:  # For any other, it reads the offsets on the host, or refuses.
        peers.append(functools.partial(torch._grouped_mm, x, w, offs=offsets[1:]))
    ours = (warpmill.grouped_gemm, (a, b), parts) if as_lists else (warpmill.segment_gemm, (x, w, offsets), d)
    return Call(f"{groups} of about {m}x{n}x{k} {order}", *ours, peers, _exact_products(draw, a, b))


def _lists(draw):
    if draw.random.random() < 0.5:
        return _segments(draw, as_lists=True)
    groups, order = draw.size(2, 48, 1), draw.order()
    usual, unit = draw.sizes(groups, least_rows=8), 1 if draw.is_odd else 16
    sizes = [[draw.size(size / 2, size * 1.5, unit) for size in usual] for _ in range(groups)]
    a = [draw.matrices(m, k, order=order[0]) for m, _, k in sizes]
    b = [draw.matrices(k, n, order=order[1]) for _, n, k in sizes]
    d, text = [draw.result(m, n) for m, n, _ in sizes], "x".join(map(str, usual))
    peers = [_one_by_one(a, b, d)]
    return Call(
        f"{groups} unlike, near {text} {order}", warpmill.grouped_gemm, (a, b), d, peers, _exact_products(draw, a, b)
    )


def _conv(draw, which):
    while True:
        batch, height, width = draw.size(1, 128, 1), draw.size(7, 224, 1), draw.size(7, 224, 1)
        inputs, outputs = (draw.size(3, 1024, 1 if draw.is_odd else draw.random.choice([8, 32, 64])) for _ in "io")
        taps, stride = draw.random.choice([1, 1, 3, 3, 3, 3, 5, 7]), draw.random.choice([1, 1, 2])
        dilation, pixels = draw.random.choice([1] * 7 + [2]), batch * height * width
        if draw.fits(pixels * inputs * outputs * taps**2 * 4 / stride**2, pixels * (inputs + outputs)):
            break
    geometry = {"stride": stride, "padding": taps // 2 * dilation, "dilation": dilation}
    places = (-(-height // stride), -(-width // stride))
    shapes = (batch, height, width, inputs), (outputs, taps, taps, inputs), (batch, *places, outputs)
    x, w, y = (draw.values(*shape).permute(0, 3, 1, 2) for shape in shapes)

    def in_torch(x, w, y):
        if which == "fprop":
            return functional.conv2d(x, w, **geometry)
        pairs, wanted = ([value] * 2 for value in geometry.values()), [which == "dgrad", which == "wgrad", False]
        return torch.ops.aten.convolution_backward(y, x, w, None, *pairs, False, [0, 0], 1, wanted)[wanted.index(True)]

    function, operands, like = {
        "fprop": (warpmill.conv2d, (x, w), y),
        "dgrad": (warpmill.conv2d_dgrad, (x.shape, w, y), x),
        "wgrad": (warpmill.conv2d_wgrad, (x, w.shape, y), w),
    }[which]
    sizes = f"{batch}x{height}x{width} {inputs} to {outputs}, {taps}x{taps} stride {stride} dilation {dilation}"
    peer, exact = lambda: in_torch(x, w, y), lambda: in_torch(*(draw.factor(t).contiguous() for t in (x, w, y)))
    return Call(sizes, function, operands, torch.empty_like(like), [peer], exact, dict(geometry))


# How each is drawn, its types, and its share of the cases.
OPERATIONS = {
    "gemm": (_gemm, [*FLOATS, "fp64", "int8"], 5),
    "batched": (_batched, [*FLOATS, "fp64"], 3),
    "linear": (_linear, [name for name in FLOATS if name != "tf32"], 2),
    "FP8 linear": (_fp8, ["e4m3"], 2),
    "segment_gemm": (_segments, FLOATS, 2),
    "grouped_gemm": (_lists, FLOATS, 2),
    **{f"conv2d {name}": (functools.partial(_conv, which=name), FLOATS, 2) for name in ("fprop", "dgrad", "wgrad")},
}
