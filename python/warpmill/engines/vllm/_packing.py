"""Replaces a layer's 4-bit parameters with the packed form, as vLLM's own kernels do with theirs."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch
from vllm.model_executor.utils import replace_parameter

if TYPE_CHECKING:
    from torch import Tensor

    from warpmill import Unpacked
    from warpmill.engines._packing import PackedMatrix


class Padding(NamedTuple):
    """(N, K) of each of the `parts` that an MXFP4 matrix joins: as loaded, of real weights, and as we run it."""

    parts: int
    loaded: tuple[int, int]
    real: tuple[int, int]
    kept: tuple[int, int]

    def _resized(self, tensor: Tensor, n: int, columns: int) -> Tensor:
        each = tensor.unflatten(-2, (self.parts, -1))
        return torch.nn.functional.pad(each, (0, columns - each.shape[-1], 0, n - each.shape[-2])).flatten(-3, -2)

    def _cleared(self, weights: Unpacked, size: tuple[int, int]) -> Unpacked:
        """A reload leaves anything in the padding."""
        codes, scales = weights.codes, weights.scales
        for n, k in self.real, size:
            codes, scales = self._resized(codes, n, k // 2), self._resized(scales, n, k // 32)
        return weights._replace(codes=codes, scales=scales)

    def to_run(self, weights: Unpacked) -> Unpacked:
        weights, real = self._cleared(weights, self.kept), self.real[1] // 32
        weights.scales[..., real:] = weights.scales[..., real - 1, None]  # A row with scales far apart decodes slowly.
        return weights

    def to_save(self, weights: Unpacked) -> Unpacked:
        return self._cleared(weights, self.loaded)


def pack(matrix: PackedMatrix) -> None:
    """What was loaded stays as empty parameters, as vLLM asks some for their type, device or number of experts."""
    layer, data = matrix.layer, matrix.blank().data
    matrix.pack_into(data)
    for name in matrix.replaced:
        replace_parameter(layer, name, getattr(layer, name).new_empty(*data.shape[:-1], 0, 0))
    replace_parameter(layer, matrix.name, data)
    for name in *matrix.names, matrix.name:
        getattr(layer, name).weight_loader = _refuse_to_load


def _refuse_to_load(*_: object, **__: object) -> None:
    raise RuntimeError("4-bit weights came for a layer that is already packed: it needs a layerwise reload")
