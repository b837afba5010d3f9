"""INT8 weights with scales, which have a checkpoint's tensors in a state dict."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpmill.nn._packed import Layout, PackedWeight


class _Matrix(NamedTuple):
    data: Tensor
    scale: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape)


def _read(weight: Tensor, weight_scale: Tensor) -> _Matrix:
    if weight.dtype != torch.int8 or weight.dim() != 2:
        raise ValueError(f"weight is {weight.dtype} of shape {list(weight.shape)}: it must be a matrix of torch.int8")
    if not weight_scale.is_floating_point() or (weight_scale.numel() != 1 and weight_scale.shape != (len(weight), 1)):
        raise ValueError(
            f"weight_scale is {weight_scale.dtype} of shape {list(weight_scale.shape)}: it must be of floats, "
            f"with one value or the shape [{len(weight)}, 1]"
        )
    return _Matrix(weight, weight_scale.float().reshape(-1, 1).expand(len(weight), 1))


COMPRESSED_INT8 = Layout(_read, dict, "weight_scale", ("weight",), ("weight_scale",), ("input_scale",))


class Int8Weight(PackedWeight):
    """`scales` has the bits of FP32 as integers, so that the model's type does not round them."""

    scales: Tensor

    def extra_repr(self) -> str:
        return f"int8, {list(self.shape)}"

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.bytes.shape)

    def packed(self) -> Any:
        return self.bytes, self.scales.view(torch.float32)

    def assemble(self, experts: Any) -> _Matrix:
        joined = [[torch.cat(parts) for parts in zip(*matrices, strict=True)] for matrices in experts]
        if len({data.shape for data, _ in joined}) > 1:
            raise ValueError("the experts differ in shape")
        return _Matrix(*(map(torch.stack, zip(*joined, strict=True)) if self.stacks else joined[0]))

    def take(self, packed: Any, entries: dict[str, Any]) -> None:
        for name, tensor in ("bytes", packed.data), ("scales", packed.scale.view(torch.int32)):
            if (old := self._buffers.get(name)) is None or old.device != tensor.device:
                self.register_buffer(name, tensor, persistent=False)
            else:
                with torch.inference_mode(old.is_inference()):
                    old.copy_(tensor)
        self.entries = entries

    def large_tensors(self) -> dict[str, Tensor]:
        return {
            stem + "weight": part.to("cpu", copy=True)
            for stems, joined in zip(self.stems, self.bytes if self.stacks else [self.bytes], strict=True)
            for stem, part in zip(stems, joined.chunk(len(stems)), strict=True)
        }
