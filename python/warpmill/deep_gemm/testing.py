"""What scripts that were written to test DeepGEMM import from it."""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import Tensor

    Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def calc_diff(x: Tensor, y: Tensor) -> float:
    """The squared distance between two tensors, over the sum of their squared lengths."""
    first, second = x.double(), y.double()
    return ((first - second).square().sum() / (first.square().sum() + second.square().sum()).clamp(min=1e-300)).item()


def count_bytes(*tensors: Any) -> int:
    return sum(count_bytes(*t) if isinstance(t, (tuple, list)) else t.nbytes for t in tensors if t is not None)


def assert_bitwise_equal(x: Tensor, y: Tensor, label: str = "") -> None:
    import torch

    if (x.shape, x.dtype) != (y.shape, y.dtype) or not torch.equal(*(t.contiguous().view(torch.uint8) for t in (x, y))):
        raise AssertionError(f"the tensors differ: {label}")


def get_arch_major() -> int:
    import torch

    return torch.cuda.get_device_capability()[0]


def bench(fn: Callable[[], object], num_warmups: int = 5, num_tests: int = 10, **_: object) -> float:
    """Seconds for one call, between two events."""
    import torch

    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for number in range(num_warmups + num_tests):
        if number == num_warmups:
            start.record()
        fn()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / num_tests


def bench_kineto(
    fn: Callable[[], object], kernel_names: str | tuple[str, ...], num_tests: int = 30, **_: object
) -> float | tuple[float, ...]:
    """DeepGEMM's kernel names mean nothing here, so the first name gets the whole call's time, and the others 0."""
    seconds = bench(fn, 1, num_tests)
    return seconds if isinstance(kernel_names, str) else (seconds, *[0.0] * (len(kernel_names) - 1))


def test_filter(condition: Callable[[], bool]) -> Decorator:
    """The function then only runs if the condition holds."""
    return lambda function: functools.wraps(function)(
        lambda *args, **kwargs: function(*args, **kwargs) if condition() else None
    )


def ignore_env(name: str, condition: Callable[[], bool]) -> Decorator:
    """The function then runs without that environment variable, if the condition holds."""

    def run(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        hidden = {name: os.environ.pop(name)} if name in os.environ and condition() else {}
        try:
            return function(*args, **kwargs)
        finally:
            os.environ.update(hidden)

    return lambda function: functools.wraps(function)(functools.partial(run, function))
