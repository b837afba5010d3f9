"""The parameters in which vLLM and SGLang load 4-bit weights."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from warpmill import checkpoints
from warpmill.engines._policy import leave_if

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from torch import Tensor

    from warpmill import Unpacked


class Layout(NamedTuple):
    """`read` is given the parameters of `packed` and then `beside`, and `write` returns the first again."""

    packed: tuple[str, ...]
    read: Callable[..., Unpacked]
    write: Callable[[Unpacked], Mapping[str, Tensor]]
    beside: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()
    group: int = -1
    """Of INT4, if it is not a whole row."""

    def through(self, to_run: Callable[[Unpacked], Unpacked], to_save: Callable[[Unpacked], Unpacked]) -> Layout:
        """For weights that are run in another shape or order than they are loaded in."""
        return self._replace(read=lambda *loaded: to_run(self.read(*loaded)), write=lambda w: self.write(to_save(w)))


def fp4(codes: str, read: Callable[..., Unpacked], beside: tuple[str, ...] = (), *unused: str) -> Layout:
    return Layout((codes, "weight_scale"), read, lambda w: {codes: w.codes, "weight_scale": w.scales}, beside, unused)


# The engines load gpt-oss's blocks flat, which is DeepSeek-V4's layout.
MXFP4 = fp4("weight", checkpoints.from_deepseek_v4)
MODELOPT = fp4("weight", checkpoints.from_modelopt, ("weight_scale_2",), "input_scale")
COMPRESSED_NVFP4 = fp4(
    "weight_packed",
    lambda codes, scales, divisor: checkpoints.from_compressed_tensors(codes, scales, weight_global_scale=divisor),
    ("weight_global_scale",),
    "input_global_scale",
)


def _require_4(bits: int) -> None:
    leave_if(bits != 4, f"weights of {bits} bits")


def compressed_int4(bits: int, group: int, is_symmetric: bool) -> Layout:
    _require_4(bits)

    def read(codes: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Unpacked:
        return checkpoints.from_compressed_tensors(codes, scales, weight_zero_point=zeros, group_size=group)

    names = "weight_packed", "weight_scale", *(() if is_symmetric else ("weight_zero_point",))
    return Layout(names, read, checkpoints.to_compressed_tensors, unused=("weight_shape",), group=group)


def by_columns(names: tuple[str, str], bits: int, group: int, *unused: str) -> Layout:
    """Symmetric INT4, as codes [K / 8, N] and scales [groups, N]."""
    rows = compressed_int4(bits, group, is_symmetric=True)

    def write(weights: Unpacked) -> dict[str, Tensor]:
        written = rows.write(weights)
        return {name: written[own].mT for name, own in zip(names, rows.packed, strict=True)}

    return Layout(names, lambda codes, scales: rows.read(codes.mT, scales.mT), write, unused=unused, group=group)


def awq(method: Any) -> Layout:
    config = method.quant_config
    _require_4(config.weight_bits)
    leave_if(not config.zero_point, "AWQ with no zero points")

    def read(*tensors: Tensor) -> Unpacked:
        return checkpoints.from_awq(*tensors, group_size=config.group_size)

    return Layout(("qweight", "qzeros", "scales"), read, checkpoints.to_awq, group=config.group_size)


def gptq(method: Any, *unused: str) -> Layout:
    """Symmetric means 8 to the engines, whatever was stored, and in whichever version."""
    config = method.quant_config
    leave_if(config.desc_act and config.group_size != -1, "act-order")
    leave_if(not config.is_sym, "asymmetric GPTQ")
    return by_columns(("qweight", "scales"), config.weight_bits, config.group_size, "qzeros", *unused)
