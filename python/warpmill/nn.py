"""FP8 modules for inference, and the one call that puts them in a model."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, nn

from warpmill._fp8_gemm import fp8_gemm
from warpmill._moe import moe
from warpmill._scales import quantize
from warpmill._types import SCALE_BLOCK

if TYPE_CHECKING:
    from collections.abc import Callable, Collection

    from warpmill._types import Operand

__all__ = ["FP8Experts", "FP8Linear", "convert"]

_BLOCK = (SCALE_BLOCK, SCALE_BLOCK)


class _WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        return function(*inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise NotImplementedError("Warpmill's FP8 modules are for inference: they have no gradient")


def _infer(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """A backward pass then fails, where it would have left the earlier layers without their gradients."""
    if not torch.is_grad_enabled() or not any(tensor.requires_grad for tensor in inputs):
        return function(*inputs)
    result: Tensor = _WithoutGradient.apply(function, *inputs)  # type: ignore[no-untyped-call]
    return result


def _in_fp8(weight: Operand | Tensor) -> Operand:
    return weight if isinstance(weight, tuple) else quantize(weight.detach(), _BLOCK)


class FP8Linear(nn.Module):
    """`nn.Linear` with weights in blocks of 128 x 128, under the names that FP8 checkpoints use."""

    weight: Tensor
    weight_scale_inv: Tensor
    bias: Tensor | None

    def __init__(self, weight: Operand | Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        for name, tensor in zip(("weight", "weight_scale_inv", "bias"), (*_in_fp8(weight), bias), strict=True):
            self.register_buffer(name, None if tensor is None else tensor.detach())
        self.out_features, self.in_features = self.weight.shape

    def _multiply(self, x: Tensor) -> Tensor:
        a = x if x.dtype == torch.bfloat16 else quantize(x, column_major_scales=True)
        return fp8_gemm(a, (self.weight, self.weight_scale_inv), bias=self.bias, out_dtype=x.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return _infer(self._multiply, x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"


class FP8Experts(nn.Module):
    """`warpmill.moe` as the experts module of Hugging Face transformers. `gate` is its alpha, beta and limit."""

    gate_up_proj: Tensor
    gate_up_proj_scale_inv: Tensor
    down_proj: Tensor
    down_proj_scale_inv: Tensor

    def __init__(self, gate_up_proj: Operand | Tensor, down_proj: Operand | Tensor, **gate: Any) -> None:
        super().__init__()
        for name, weight in ("gate_up_proj", gate_up_proj), ("down_proj", down_proj):
            for suffix, tensor in zip(("", "_scale_inv"), _in_fp8(weight), strict=True):
                self.register_buffer(name + suffix, tensor.detach())
        self.num_experts, self.gate = len(self.down_proj), gate

    def _run(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        w1, w2 = (self.gate_up_proj, self.gate_up_proj_scale_inv), (self.down_proj, self.down_proj_scale_inv)
        return moe(x, w1, w2, ids, weights, **self.gate)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return _infer(self._run, hidden_states, top_k_index, top_k_weights)


def _weight_of(module: nn.Module, path: str, name: str) -> Operand | Tensor:
    weight: Tensor = getattr(module, name)
    if weight.is_meta or weight.dtype == torch.float64:
        raise ValueError(f"{path}.{name} is {weight.dtype} on {weight.device}: it must be loaded, in at most 32 bits")
    if weight.element_size() > 1:
        return weight
    scale = getattr(module, f"{name}_scale_inv", None)
    blocks = (*weight.shape[:-2], *(-(-size // SCALE_BLOCK) for size in weight.shape[-2:]))
    if not weight.is_floating_point() or scale is None or scale.shape != blocks:
        raise NotImplementedError(f"{path}.{name} is {weight.dtype}: it must be FP8 with a scale for each 128 x 128")
    return weight, scale.float()


def _gate_of(experts: Any, path: str) -> dict[str, Any]:
    """Models name these numbers differently, so each guess is tried against the module's own function."""
    if experts.has_bias or getattr(experts, "is_transposed", False):
        raise NotImplementedError(f"{path} has a bias or transposed weights: add it to skip")
    values = torch.tensor([-300.0, -20, -8, -2, -0.5, 0.25, 1, 3, 9, 40, 300])
    gate, up = torch.cartesian_prod(values, values).T
    wanted = experts._apply_gate(torch.cat([gate, up])[None].to(experts.down_proj.device))[0].cpu()
    alphas = [getattr(experts, name, None) or 1.0 for name in ("swiglu_alpha", "alpha")]
    limits = [getattr(experts, name, None) or None for name in ("swiglu_limit", "limit")]
    for alpha, beta, limit in itertools.product([*alphas, 1.0], (0.0, 1.0), [*limits, None]):
        g, u = (gate, up) if limit is None else (gate.clamp(max=limit), up.clamp(-limit, limit))
        if torch.allclose(g * torch.sigmoid(alpha * g) * (u + beta), wanted, 1e-4, 1e-6):
            return {"alpha": float(alpha), "beta": beta, "limit": limit and float(limit)}
    raise NotImplementedError(f"{path} has a gate that warpmill.moe does not offer: add it to skip")


def _maker_of(module: Any, path: str) -> Callable[[], nn.Module] | None:
    """Checks a module without changing it."""
    if hasattr(module, "_apply_gate") and isinstance(getattr(module, "gate_up_proj", None), Tensor):
        w1, w2 = (_weight_of(module, path, name) for name in ("gate_up_proj", "down_proj"))
        gate = _gate_of(module, path)
        return lambda: FP8Experts(w1, w2, **gate)
    # Any other subclass may have a forward of its own.
    if type(module) is nn.Linear or (isinstance(module, nn.Linear) and type(module).__name__ == "FP8Linear"):
        weight = _weight_of(module, path, "weight")
        return lambda: FP8Linear(weight, module.bias)
    return None


def convert(model: nn.Module, skip: Collection[str] = ("lm_head", "gate", "router")) -> nn.Module:
    """Replaces a model's linear layers, and the experts of a transformers model, and returns the model.

    Weights that are already in FP8 blocks are kept as they are. A module is left alone if its name, or that of one that
    holds it, is in `skip`. If one cannot be converted, none is.
    """
    skipped = {skip} if isinstance(skip, str) else set(skip)
    makers = [
        (path, maker)
        for path, module in model.named_modules(remove_duplicate=False)
        if path and not skipped & {path, *path.split(".")} and (maker := _maker_of(module, path))
    ]
    while makers:  # Each old weight is freed before the next one is quantised.
        path, maker = makers.pop()
        parent, _, name = path.rpartition(".")
        setattr(model.get_submodule(parent), name, maker())
    return model
