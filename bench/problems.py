"""Benchmark problems: their sizes, and their random operands on the GPU."""

import copy
import functools
import itertools
import math
from dataclasses import dataclass

import torch

import warpmill

COLD_BYTES = 160 * 2**20  # calls go round this much of weights, so that none is still in L2


def ceil_div(a, b):
    return -(-a // b)


def spread_about(mean, spread, groups):
    """Each group's size, evenly spaced over the range and then shuffled by a fixed stride."""
    places = [(37 * group % groups + 0.5) / groups for group in range(groups)]
    return [round(mean * (1 + spread * (2 * place - 1))) for place in places]


@dataclass(frozen=True)
class Shape:
    """`m` is the rows of a dense problem, or the mean rows of a group, from which groups differ by up to `spread`."""

    layout: str  # "dense", or the index argument of warpmill.fp8_gemm
    m: int
    n: int
    k: int
    groups: int = 1
    spread: float = 0.0
    capacity: int = 0  # for "counts"
    bf16: bool = False  # a is not yet quantised

    @property
    def rows(self):
        return spread_about(self.m, self.spread, self.groups)

    @property
    def result_rows(self):
        return sum(self.rows)

    @property
    def expected_m(self):
        return int(1.2 * self.m) if self.layout == "counts" else None

    @property
    def flop(self):
        return 2 * sum(self.rows) * self.n * self.k

    @property
    def least_bytes(self):
        return sum(rows > 0 for rows in self.rows) * self.n * self.k + sum(self.rows) * (self.k + 2 * self.n)

    def __str__(self):
        return f"{self.groups}g " * (self.layout != "dense") + f"{self.m}x{self.n}x{self.k}"


@functools.cache
def _noise():
    """Normal values that fill the E4M3 range, as a quantiser leaves them. Power, and so speed, depends on the data."""
    return (140 * torch.randn(2**26 + 4096, device="cuda")).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)


def random_fp8(*shape):
    count = math.prod(shape)
    return _noise()[:count].repeat(ceil_div(count, len(_noise())))[:count].view(torch.float8_e4m3fn).view(shape)


def random_scales(*shape):
    return 0.005 + 0.002 * torch.rand(shape, device="cuda")


class Problem:
    def __init__(self, shape, padding_rows=0):
        self.shape, rows = shape, shape.rows
        lead, index = (sum(rows),), None
        if shape.layout == "counts":
            lead, index = (shape.groups, shape.capacity), rows
        elif shape.layout == "offsets":
            index = [0, *itertools.accumulate(rows)]
        elif shape.layout == "ids":
            blocks = ([group] * count + [-1] * (-count % 128) for group, count in enumerate(rows))
            index = [*itertools.chain(*blocks), *[-1] * padding_rows]
            lead = (len(index),)
        self.index = index and torch.tensor(index, dtype=torch.int32, device="cuda")
        self.arguments = {shape.layout: self.index, "expected_m": shape.expected_m} if index else {}

        blocks, groups = ceil_div(shape.k, 128), (shape.groups,) * (shape.layout != "dense")
        a_scale = random_scales(*lead[:-1], blocks, ceil_div(lead[-1], 4) * 4).mT[..., : lead[-1], :]
        self.a = random_fp8(*lead, shape.k), a_scale
        if shape.bf16:
            self.a = torch.randn(*lead, shape.k, dtype=torch.bfloat16, device="cuda")
        self.copies = min(256, ceil_div(COLD_BYTES, shape.groups * shape.n * shape.k))
        b_scale = random_scales(*groups, ceil_div(shape.n, 128), blocks)
        self.b = [(data, b_scale) for data in random_fp8(self.copies, *groups, shape.n, shape.k)]
        self.d = torch.empty(*lead, shape.n, dtype=torch.bfloat16, device="cuda")

    def first_rows(self, m):
        """A smaller dense problem in the same memory."""
        part = copy.copy(self)
        part.a, part.d = (self.a[0][:m], self.a[1][:m]), self.d[:m]
        return part

    def warpmill(self, **options):
        """A function that runs the problem with a given copy of the weights."""
        return lambda which: warpmill.fp8_gemm(self.a, self.b[which], out=self.d, **self.arguments, **options)

    def plans(self, **options):
        return warpmill.plans(warpmill.fp8_gemm, self.a, self.b[0], out=self.d, **self.arguments, **options)

    def compile(self, plan):
        return warpmill.precompile(warpmill.fp8_gemm, self.a, self.b[0], out=self.d, plan=plan, **self.arguments)
