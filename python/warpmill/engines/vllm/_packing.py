"""Puts a layer's 4-bit weights in packed form, and gives the loaded form back to state dicts."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from vllm.model_executor.utils import replace_parameter

from warpmill import checkpoints
from warpmill.engines.vllm._offer import leave_if, plain

if TYPE_CHECKING:
    from collections.abc import Sequence

    from torch import Tensor

    from warpmill import Packed, Unpacked
    from warpmill.engines.vllm._layouts import Layout

# Experts are converted in so many turns, as a reader may copy what it is given several times.
_TURNS = 16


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


class PackedMatrix:
    """The weights of a linear layer, or with a `prefix` one matrix of every expert. `widths` are the rows it joins.

    The layer holds the bytes as a parameter, so that vLLM reloads and balances them in place.
    """

    def __init__(
        self, layer: Any, layout: Layout, widths: Sequence[int], prefix: str = "", padding: Padding | None = None
    ) -> None:
        self.layer, self.layout, self.widths, self.prefix, self.padding = layer, layout, widths, prefix, padding
        self.name, self.hook = f"{prefix}warpmill_packed", None
        self.names = [prefix + name for name in (*layout.packed, *layout.beside)]
        self.known = [*self.names, *(prefix + name for name in layout.unused)]
        self.experts = len(getattr(layer, self.names[0])) if prefix else 1
        first = self._read(slice(1))
        k = 2 * first.codes.shape[-1]
        leave_if(layout.group > 0 and k % layout.group, f"a group of {layout.group} that the ranks share")
        sample = first.pack()  # So the library refuses, and compiles, before anything has changed.
        self.size, self.form = sample.data.shape[-1], dataclasses.replace(sample, data=sample.data.new_empty(0))

    def _turns(self) -> list[slice]:
        step = -(-self.experts // _TURNS)
        return [slice(first, first + step) for first in range(0, self.experts, step)]

    def _stack(self, tensor: Tensor) -> Tensor:
        return tensor if self.prefix else tensor[None]

    def _read(self, experts: slice) -> Unpacked:
        tensors = [self._stack(plain(getattr(self.layer, name)))[experts] for name in self.names]
        if tensors[1].dtype != torch.float8_e4m3fn:
            weights = self.layout.read(*tensors)
            return self.padding.to_run(weights) if self.padding else weights
        # vLLM would use one global scale for all the matrices that it has joined.
        codes, scales, factors = tensors
        parts = codes.split(self.widths, 1), scales.split(self.widths, 1), factors.reshape(len(codes), -1).unbind(1)
        return checkpoints.join(*(self.layout.read(*part) for part in zip(*parts, strict=True)))

    def over(self, data: Tensor) -> Packed:
        return dataclasses.replace(self.form, data=plain(data))

    def weights(self) -> Packed:
        return self.over(getattr(self.layer, self.name))

    def blank(self) -> Packed:
        """For planning."""
        return self.over(self.form.data.new_empty((self.experts, self.size) if self.prefix else self.size))

    def pack(self) -> None:
        """What was loaded stays as empty parameters, as vLLM asks some for their type, device or number of experts."""
        data = self.blank().data
        # torch marks a hook with an attribute, which a bound method cannot take.
        self.hook = self.hook or self.layer.register_state_dict_post_hook(functools.partial(self._unpack_into))
        for experts in self._turns():
            self._stack(data)[experts] = self._read(experts).pack().data
        for name in self.names[: len(self.layout.packed)]:
            replace_parameter(self.layer, name, getattr(self.layer, name).new_empty(*data.shape[:-1], 0, 0))
        replace_parameter(self.layer, self.name, data)
        for name in *self.names, self.name:
            getattr(self.layer, name).weight_loader = _refuse_to_load

    def _unpack_into(self, _: object, state: dict[str, Tensor], prefix: str, __: object) -> None:
        """On the CPU, as the card has no room for a second model."""
        if (data := state.pop(prefix + self.name, None)) is None:
            return
        turns = []
        for experts in self._turns():
            weights = self.over(self._stack(data)[experts]).unpack()
            written = self.layout.write(self.padding.to_save(weights) if self.padding else weights)
            turns.append([written[name].cpu() for name in self.layout.packed])
        for name, pieces in zip(self.names, zip(*turns, strict=True), strict=False):
            state[prefix + name] = torch.cat(pieces) if self.prefix else pieces[0][0]


def _refuse_to_load(*_: object, **__: object) -> None:
    raise RuntimeError("4-bit weights came for a layer that is already packed: it needs a layerwise reload")
