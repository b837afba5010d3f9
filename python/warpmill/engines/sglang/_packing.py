"""Keeps SGLang from rearranging 4-bit weights as it loads them, and packs them instead, then and after each update."""

from __future__ import annotations

import contextlib
import math
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.quantization.base_config import QuantizeMethodBase
from sglang.srt.model_loader import loader
from sglang.srt.model_loader.utils import set_default_torch_dtype

from warpmill.engines._packing import PackedMatrix
from warpmill.engines.sglang._layouts import is_four_bit
from warpmill.engines.sglang._patches import keep, replaced

if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from torch import Tensor

    from warpmill.engines.sglang._server import Server

_REARRANGER = "process_weights_after_loading"
_NEVER_LOADED = torch.finfo(torch.float32).min
_NO_EXPORT = "SGLang's own kernels cannot read weights that Warpmill has packed: start with WARPMILL_DISABLE=1 for this"


def is_held(layer: Any) -> bool:
    return vars(layer.quant_method).get(_REARRANGER) is keep


@contextlib.contextmanager
def holding(server: Server) -> Iterator[list[Any]]:
    """A context to load in. The layers that it gives keep their weights as loaded, until they are taken or released."""
    held, build = [], loader._initialize_model
    reasons = {FusedMoE: server.why_no_packed_experts, LinearBase: server.why_no_packed_linear}
    kinds = tuple(kind for kind, why_not in reasons.items() if why_not is None)

    def build_and_hold(*args: Any, **kwargs: Any) -> Any:
        model = build(*args, **kwargs)
        for layer in model.modules():
            if isinstance(layer, kinds) and is_four_bit(layer):
                setattr(layer.quant_method, _REARRANGER, keep)
                held.append(layer)
                if hasattr(layer, "weight_scale_2"):
                    layer.weight_scale_2.data.fill_(_NEVER_LOADED)
        return model

    with replaced(loader, "_initialize_model", build_and_hold):
        yield held


def release(held: Sequence[Any]) -> None:
    """Lets SGLang rearrange the layers that we have not taken."""
    for layer in filter(is_held, held):
        delattr(layer.quant_method, _REARRANGER)
        with set_default_torch_dtype(layer.params_dtype):
            layer.quant_method.process_weights_after_loading(layer)


class Matrix(PackedMatrix):
    """One buffer holds the packed form, or during an update the loaded one. So graphs stay valid, in the same room."""

    def __repr__(self) -> str:
        return f"Matrix({self.experts}, {self.form.packing})"

    def loaded(self, name: str) -> Any:
        tensor, group = super().loaded(name), self.layout.group
        if name == "weight_scale_2":  # Of matrices that were joined on disk, one loader writes only the first's.
            return tensor.where(tensor != _NEVER_LOADED, tensor[0])
        if name == "w2_scales" and group > 0:  # GPTQ's method makes room for every rank's, and puts its own first.
            return tensor[:, : -(-self.layer.intermediate_size_per_partition // group)]
        return tensor

    def _swap_loaders(self) -> None:
        for name, other in self.loaders.items():
            fields = vars(getattr(self.layer, name))
            field = "_weight_loader" if "_weight_loader" in fields else "weight_loader"
            self.loaders[name], fields[field] = fields[field], other

    def take(self) -> None:
        self.shapes = {name: self.loaded(name).shape for name in self.replaced}
        self.loaders = dict.fromkeys(self.names, _refuse_to_load)
        self.is_open = True
        self.close()

    def close(self) -> None:
        if not self.is_open:
            return
        self.pack_into(data := self.blank().data)
        if hasattr(self.layer, self.name):
            getattr(self.layer, self.name).copy_(data)
        else:
            self.layer.register_parameter(self.name, torch.nn.Parameter(data, requires_grad=False))
        for name in self.replaced:  # A model may know a parameter by a second name, so each stays the same object.
            getattr(self.layer, name).data = self.loaded(name).new_empty(0)
        self._swap_loaders()
        self.is_open = False

    def open(self) -> None:
        """An update may bring only some of the weights, so the others come back."""
        if self.is_open:
            return
        data = getattr(self.layer, self.name).data
        packed, room = data.clone(), data.view(-1)
        for name, shape in self.shapes.items():
            parameter = getattr(self.layer, name)
            size = math.prod(shape) * parameter.element_size()
            parameter.data, room = room[:size].view(parameter.dtype).view(shape), room[size:]
        for experts, tensors in self.unpacked(packed):
            for target, tensor in zip(map(self.loaded, self.replaced), tensors, strict=True):
                self.stack(target)[experts] = tensor.view(target.dtype)
        self._swap_loaders()
        self.is_open = True

    def _unpack_into(self, module: object, state: dict[str, Tensor], prefix: str, metadata: object) -> None:
        if self.is_open:
            del state[prefix + self.name]
        super()._unpack_into(module, state, prefix, metadata)


def take(layer: Any, matrices: Sequence[Matrix]) -> None:
    def open_all(_: object) -> None:
        for matrix in matrices:
            matrix.open()

    def close_all(_: object) -> None:
        for matrix in matrices:
            matrix.close()

    for matrix in matrices:
        matrix.take()
    method = layer.quant_method
    if not isinstance(method, QuantizeMethodBase):  # SGLang announces an update only to those.
        method.__class__ = type(type(method).__name__, (type(method), QuantizeMethodBase), {})
    method.restore_weights_before_loading = open_all
    setattr(method, _REARRANGER, close_all)
    layer._weight_export_error = _NO_EXPORT


def _refuse_to_load(*_: object, **__: object) -> None:
    raise RuntimeError("4-bit weights came for a layer that is packed: call begin_weight_update first")
