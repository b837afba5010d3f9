"""Benchmark convolutions and their contenders. They are used like those of problems.py and contenders.py."""

import math
from dataclasses import dataclass

import torch
from gemm_problems import TYPES

import warpmill

PASSES = ("fprop", "dgrad", "wgrad")


@dataclass(frozen=True)
class ConvShape:
    """Images and filters are square, and padded by half a filter."""

    which: str
    batch: int
    size: int
    inputs: int
    outputs: int
    taps: int = 3
    stride: int = 1
    dtype: str = "fp16"

    @property
    def tensors(self):
        """x, w and y, as NHWC."""
        places = (self.size + self.taps // 2 * 2 - self.taps) // self.stride + 1
        return (
            (self.batch, self.size, self.size, self.inputs),
            (self.outputs, self.taps, self.taps, self.inputs),
            (self.batch, places, places, self.outputs),
        )

    @property
    def result_rows(self):
        batch, height, _, channels = self.tensors[(PASSES.index(self.which) + 2) % 3]
        return batch * height * channels

    @property
    def flop(self):
        return 2 * math.prod(self.tensors[2]) * self.taps**2 * self.inputs

    @property
    def least_bytes(self):
        return sum(map(math.prod, self.tensors)) * TYPES[self.dtype].itemsize

    def __str__(self):
        extras = f" stride {self.stride}" * (self.stride > 1) + f" {self.dtype}" * (self.dtype != "fp16")
        return f"{self.which} {self.batch}x{self.size}² {self.inputs}→{self.outputs} {self.taps}x{self.taps}{extras}"


class ConvProblem:
    copies = 1  # Filters are small, and a network finds them in L2.

    def __init__(self, shape):
        self.shape = shape
        # Each is drawn afresh. If x and y shared their values, a wgrad would sum squares and overflow FP16.
        drawn = (torch.randn(size, dtype=TYPES[shape.dtype], device="cuda") for size in shape.tensors)
        self.x, self.w, self.y = (tensor.permute(0, 3, 1, 2) for tensor in drawn)
        self.function, self.inputs, self.d = {
            "fprop": (warpmill.conv2d, (self.x, self.w), self.y),
            "dgrad": (warpmill.conv2d_dgrad, (self.x.shape, self.w, self.y), self.x),
            "wgrad": (warpmill.conv2d_wgrad, (self.x, self.w.shape, self.y), self.w),
        }[shape.which]
        self.arguments = {
            "stride": shape.stride,
            "padding": shape.taps // 2,
            "tf32": shape.dtype == "tf32",
            "out": self.d,
        }

    def warpmill(self, **options):
        return lambda _: self.function(*self.inputs, **self.arguments, **options)

    def cudnn(self, _):
        stride, padding = [self.shape.stride] * 2, [self.shape.taps // 2] * 2
        if self.shape.which == "fprop":
            return torch.nn.functional.conv2d(self.x, self.w, None, stride, padding)
        wanted = [self.shape.which == "dgrad", self.shape.which == "wgrad", False]
        tensors = self.y, self.x, self.w
        gradients = torch.ops.aten.convolution_backward(
            *tensors, None, stride, padding, [1, 1], False, [0, 0], 1, wanted
        )
        return gradients[wanted.index(True)]

    def plans(self, **options):
        return warpmill.plans(self.function, *self.inputs, **self.arguments, **options)

    def compile(self, plan, **options):
        return warpmill.precompile(self.function, *self.inputs, plan=plan, **self.arguments, **options)


def ours(problem):
    return {"Warpmill": problem.warpmill()}


def peers(problem):
    torch.backends.cudnn.benchmark = True
    return {"cuDNN": problem.cudnn}
