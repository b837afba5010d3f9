"""Runs the operation in this folder on torch tensors, on the current stream. `run` is at the end.

The first call builds the library with CMake, unless the folder's build/ already has one of these sources.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import functools
import os
import subprocess
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor

Operand: TypeAlias = Tensor | tuple[Tensor, Tensor]
"""An FP8 matrix is a pair of its data and its scales."""

Pair: TypeAlias = Sequence[int]


class _CTensor(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("shape", ctypes.c_int64 * 4), ("strides", ctypes.c_int64 * 4))


@dataclass(frozen=True)
class _Slot:
    dtype: torch.dtype
    rank: int
    is_column_major: bool

    def take(self, name: str, tensor: Tensor, device: torch.device) -> Tensor:
        """The kernels were emitted for one order of `a` and of `b`, so those are copied if they lie in the other."""
        if not isinstance(tensor, Tensor) or (tensor.dtype, tensor.device) != (self.dtype, device):
            found = f"{tensor.dtype} on {tensor.device}" if isinstance(tensor, Tensor) else type(tensor).__name__
            raise ValueError(f"{name} is {found}: it must be a tensor of {self.dtype} on {device}")
        if name != "status" and _is_lazy(tensor):  # A copy has the values in memory, but `status` is written.
            tensor = tensor.clone()
        is_odd = _is_lazy(tensor) or torch._is_functional_tensor(tensor) or tensor.layout != torch.strided
        if is_odd or tensor.is_nested or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise TypeError(f"{name} is a lazy, sparse, nested or wrapping {type(tensor).__name__}: it must be plain")
        if tensor.dim() > self.rank or (tensor.dim() < 2 and name in ("a", "b")):
            raise ValueError(f"{name} has shape {list(tensor.shape)}: it must have {self.rank} dimensions")
        tensor = tensor[(None,) * (self.rank - tensor.dim())]
        if name in ("a", "b") and self.rank == 4:
            tensor = tensor.contiguous(memory_format=torch.channels_last)
        elif name in ("a", "b") and tensor.stride(-2 if self.is_column_major else -1) != 1:
            return tensor.mT.contiguous().mT if self.is_column_major else tensor.contiguous()
        return tensor if any(tensor.stride()) else tensor.contiguous()  # C takes strides of 0 to mean no gaps.


class _NoGradient(torch.autograd.Function):
    """Ties a result to its inputs, as autograd would take it for a constant. In a list, it is not seen as an input."""

    @staticmethod
    def forward(_: Any, result: list[Tensor], *inputs: object) -> Tensor:
        return result[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> None:
        raise NotImplementedError(f"{__name__}.run has no gradient: detach its inputs")

    jvp = backward


_tied: Callable[..., Tensor] = _NoGradient.apply


def _is_lazy(tensor: Tensor) -> bool:
    return tensor.is_neg() or tensor._is_zerotensor() or type(tensor).__name__ == "AsyncCollectiveTensor"


def _beta(beta: float | None, has_c: bool) -> float:
    if beta and not has_c:
        raise ValueError(f"beta is {beta}: it must be 0, as C is left out")
    return float(has_c) if beta is None else beta


def _split(name: str, operand: Operand) -> dict[str, Tensor]:
    return {name: operand[0], f"{name}_scale": operand[1]} if isinstance(operand, (tuple, list)) else {name: operand}


class _Operation:
    """Has a `run` for each kind. `fields` are the tensors of the C struct, in order."""

    def __init__(
        self, name: str, stamp: bytes, fields: Sequence[str], slots: dict[str, _Slot], splits: int,
        uses_tensor_cores: bool,
    ) -> None:  # fmt: skip
        self.name, self.stamp, self.slots = name, stamp, slots
        self.splits, self.uses_tensor_cores = splits, uses_tensor_cores
        types: dict[str, object] = dict.fromkeys(fields, _CTensor)
        if slots["d"].rank == 4:
            types.update(dict.fromkeys(("stride", "padding", "dilation"), ctypes.c_int64 * 2))
            types.update(split_k_mode=ctypes.c_int64, split_k_slices=ctypes.c_int64)
        types.update(alpha=ctypes.c_double, beta=ctypes.c_double, expected_m=ctypes.c_int64)
        types.update(workspace=ctypes.c_void_p, workspace_bytes=ctypes.c_int64, device=ctypes.c_int)
        if "table" in slots:
            types.update(table_is_on_host=ctypes.c_int)
        self.struct = type("Args", (ctypes.Structure,), {"_fields_": [*types.items()]})
        self.library = functools.cache(self._load)  # Before Python 3.12, a fork could inherit cached_property's lock.

    def _load(self) -> ctypes.CDLL:
        build = Path(__file__).resolve().with_name("build")
        path = build / f"lib{self.name}.so"
        with open(__file__, "rb") as lock, contextlib.ExitStack() as at_exit:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Processes that start together build it once.
            at_exit.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # Closing would leave it to a child forked meanwhile.
            commands = ("-S", build.parent, "-B", build), ("--build", build, "--parallel", "8")
            for arguments in commands if not path.exists() or self.stamp not in path.read_bytes() else ():
                done = subprocess.run(["cmake", *arguments], capture_output=True, text=True, check=False)
                if done.returncode:
                    raise RuntimeError(f"building {path} failed:\n{done.stdout}{done.stderr}")
            if self.stamp not in path.read_bytes():
                raise RuntimeError(f"{build.parent} was emitted again: reload {self.name}, or emit it with --torch")
            # For a path that it has seen, the loader returns the old library. A descriptor that stays open is new.
            library = ctypes.CDLL(f"/proc/self/fd/{os.open(path, os.O_RDONLY)}")
        getattr(library, f"{self.name}_error").restype = ctypes.c_char_p
        return library

    def _call(self, function: str, *arguments: object) -> None:
        status = getattr(self.library(), f"{self.name}_{function}")(*arguments)
        if status:
            kind = {1: ValueError, 2: NotImplementedError}.get(status, RuntimeError)
            raise kind(getattr(self.library(), f"{self.name}_error")().decode())

    def _take(self, a: Operand, b: Operand, **others: Tensor | None) -> dict[str, Tensor]:
        has_mode = torch._C._len_torch_dispatch_stack() or torch._ops._len_torch_dispatch_stack_pre_dispatch()
        if has_mode or torch._C._is_tracing() or torch._C._are_functorch_transforms_active():
            raise NotImplementedError(f"a tracer, dispatch mode or transform cannot see {self.name}: call it outside")
        given = _split("a", a) | _split("b", b) | {name: t for name, t in others.items() if t is not None}
        required = self.slots.keys() - {"c", "d", "squares", "status", "table"}
        if wrong := (given.keys() - self.slots.keys()) | (required - given.keys()):
            raise ValueError(f"{self.name} was emitted to take {', '.join(self.slots)}: check {', '.join(wrong)}")
        device = getattr(given["a"], "device", torch.device("cpu"))
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"a is on {device}: it must be on the CPU or a CUDA device")
        return {name: self.slots[name].take(name, tensor, device) for name, tensor in given.items()}

    def _launch(self, first: Tensor, tensors: dict[str, Tensor], **numbers: object) -> None:
        """On the device of `first`."""
        views = {name: (t.data_ptr(), tuple(t.shape), t.stride()) for name, t in tensors.items()}
        args = self.struct(**views, **{"alpha": 1, **numbers}, device=first.get_device())
        size, plan = ctypes.c_int64(), ctypes.create_string_buffer(160)
        if first.is_cuda and self.uses_tensor_cores:
            self._call("plan", ctypes.byref(args), plan)
        if plan.value == b"general":
            warnings.warn(f"{self.name}: these sizes, strides or addresses need the slow general kernel", stacklevel=2)
        self._call("workspace", ctypes.byref(args), ctypes.byref(size))
        workspace = first.new_empty(size.value, dtype=torch.uint8)
        args.workspace, args.workspace_bytes = workspace.data_ptr(), size.value
        stream = torch.cuda.current_stream(first.device).cuda_stream if first.is_cuda else None
        self._call("run", ctypes.byref(args), ctypes.c_void_p(stream))
        if "status" in tensors and not tensors["status"].is_inference():
            torch.autograd.graph.increment_version(tensors["status"])

    def _into_new(self, t: dict[str, Tensor], shape: Sequence[int], beta: float | None = 0, **numbers: Any) -> Tensor:
        """Rows that are in no group are zero."""
        order = torch.channels_last if len(shape) == 4 else torch.contiguous_format
        d = torch.empty(shape, dtype=self.slots["d"].dtype, device=t["a"].device, memory_format=order)
        self._launch(t["a"], t | {"d": d.zero_() if "index" in t else d}, beta=_beta(beta, "c" in t), **numbers)
        return _tied([d], *t.values(), beta, *numbers.values())

    def gemm(
        self, A: Operand, B: Operand, C: Tensor | None = None, alpha: float = 1.0, beta: float | None = None, *,
        bias: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        t = self._take(A, B, c=C, bias=bias)
        batch = t["b"].shape[:-2] if t["a"].shape[:-2] == (1,) else t["a"].shape[:-2]
        return self._into_new(t, (*batch, t["a"].shape[-2], t["b"].shape[-1]), alpha=alpha, beta=beta)

    def segment_gemm(
        self, A: Operand, B: Operand, index: Tensor, C: Tensor | None = None, alpha: float = 1.0,
        beta: float | None = None, *, bias: Tensor | None = None, status: Tensor | None = None, expected_m: int = 0,
    ) -> Tensor:  # fmt: skip
        t = self._take(A, B, index=index, c=C, bias=bias, status=status)
        groups = (len(t["index"]) - 1,) * (t["b"].dim() == 2)  # of K
        shape = *groups, *t["a"].shape[:-1], t["b"].shape[-1]
        return self._into_new(t, shape, alpha=alpha, beta=beta, expected_m=expected_m)

    def fp8_gemm(
        self, A: Operand, B: Operand, index: Tensor | None = None, C: Tensor | None = None, *,
        bias: Tensor | None = None, status: Tensor | None = None, expected_m: int = 0,
    ) -> Tensor:  # fmt: skip
        t = self._take(A, B, index=index, c=C, bias=bias, status=status)
        return self._into_new(t, (*t["a"].shape[:-1], t["b"].shape[-2]), expected_m=expected_m)

    def prenorm_gemm(self, A: Tensor, B: Tensor) -> tuple[Tensor, Tensor]:
        t = self._take(A, B)
        squares = t["b"].new_empty((self.splits,) * (self.splits > 1) + (len(A),))
        return self._into_new(t | {"squares": squares}, (*squares.shape, len(B))), _tied([squares], A)

    def conv2d(
        self, A: Tensor, B: Tensor, C: Tensor | None = None, stride: Pair = (1, 1), padding: Pair = (1, 1),
        dilation: Pair = (1, 1), alpha: float = 1.0, beta: float | None = None, split_k_mode: str = "serial",
        split_k_slices: int = 1, *, bias: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        t = self._take(A, B)
        axes = zip(t["a"].shape[2:], t["b"].shape[2:], stride, padding, dilation, strict=True)
        sizes = [max(0, (n + 2 * pad - (taps - 1) * gap - 1) // max(1, step) + 1) for n, taps, step, pad, gap in axes]
        rest = C, stride, padding, dilation, alpha, beta, split_k_mode, split_k_slices
        return self.conv2d_gradient((len(t["a"]), len(t["b"]), *sizes), t["a"], t["b"], *rest, bias=bias)

    def conv2d_gradient(
        self, result_size: Sequence[int], A: Tensor, B: Tensor, C: Tensor | None = None, stride: Pair = (1, 1),
        padding: Pair = (1, 1), dilation: Pair = (1, 1), alpha: float = 1.0, beta: float | None = None,
        split_k_mode: str = "serial", split_k_slices: int = 1, *, bias: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """With one slice, the planner splits K if that is faster."""
        if split_k_mode not in ("serial", "parallel") or split_k_slices < 1:
            raise ValueError(
                f"split_k_mode is {split_k_mode!r} and split_k_slices {split_k_slices}: "
                "they must be 'serial' or 'parallel', and positive"
            )
        if [len(x) for x in (result_size, stride, padding, dilation)] != [4, 2, 2, 2]:
            raise ValueError("result_size must have four sizes, and stride, padding and dilation two each")
        mode, slices = (1 + (split_k_mode == "parallel"), split_k_slices) if split_k_slices > 1 else (0, 0)
        return self._into_new(
            self._take(A, B, c=C, bias=bias), result_size, stride=tuple(stride), padding=tuple(padding),
            dilation=tuple(dilation), alpha=alpha, beta=beta, split_k_mode=mode, split_k_slices=slices,
        )  # fmt: skip

    def grouped_gemm(
        self, A: Sequence[Tensor], B: Sequence[Tensor], C: Sequence[Tensor] | None = None, alpha: float = 1.0,
        beta: float | None = None,
    ) -> list[Tensor]:  # fmt: skip
        beta = _beta(beta, C is not None)
        if len(B) != len(A) or (C is not None and len(C) != len(A)):
            raise ValueError(f"A has {len(A)} matrices: B, and C if it is given, must have as many")
        problems = [self._take(A[i], B[i], c=C[i] if C else None) for i in range(len(A))]
        rows = []
        for i, t in enumerate(problems):
            (m, k), (depth, n), device = t["a"].shape, t["b"].shape, problems[0]["a"].device
            t["d"] = t["a"].new_empty(m, n, dtype=self.slots["d"].dtype)
            matrices = t["a"], t["b"], t.get("c", t["d"]), t["d"]
            if (depth, matrices[2].shape, t["a"].device) != (k, (m, n), device):
                raise ValueError(f"problem {i} must be [M, K], [K, N] and [M, N], all on {device}")
            rows.append([m, n, k, *(number for x in matrices for number in (x.data_ptr(), *x.stride()))])
        if rows:
            table = torch.tensor(rows, device="cpu")
            self._launch(problems[0]["a"], {"table": table}, alpha=alpha, beta=beta, table_is_on_host=1)
        return [_tied([t.pop("d")], *t.values(), alpha, beta) for t in problems]
