"""vLLM's FP8, INT8 and 4-bit linear layers, on `warpmill.linear`."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import torch
from vllm import envs
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.utils import replace_parameter

import warpmill
from warpmill.engines._blanks import result_and_input
from warpmill.engines._packing import PackedMatrix
from warpmill.engines._policy import Left, leave_if
from warpmill.engines.vllm._offer import Offer, key_of, plain, replace_scales, require_parameters, scales_of
from warpmill.engines.vllm._packing import pack

if TYPE_CHECKING:
    from collections.abc import Callable, Hashable, Iterator, Sequence

    from torch import Tensor

    from warpmill.engines._layouts import Layout

# An operator takes only tensors and numbers, so it finds the rest of a `Packed` by its packing.
_FORMS: dict[int, warpmill.Packed] = {}


def _linear(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, x_scale: Tensor | None, batch_invariant: bool
) -> Tensor:
    # The scratch is not vLLM's workspace: shared experts run on a stream of their own, beside the layer that has it.
    pair = plain(weight), plain(scale)
    return warpmill.linear(x, pair, bias, activation_scale=plain(x_scale), batch_invariant=batch_invariant)


def _packed_linear(x: Tensor, data: Tensor, packing: int, bias: Tensor | None, batch_invariant: bool) -> Tensor:
    weights = dataclasses.replace(_FORMS[packing], data=plain(data))
    return warpmill.linear(x, weights, bias, precision=weights.precision, batch_invariant=batch_invariant)


# vLLM undoes the copies that functionalisation adds only for its own operators, so these return their results.
_LIBRARY = torch.library.Library("warpmill_vllm", "DEF")
_LIBRARY.define(
    "linear(Tensor x, Tensor weight, Tensor scale, Tensor? bias, Tensor? x_scale, bool invariant) -> Tensor"
)
_LIBRARY.impl("linear", _linear, "CompositeExplicitAutograd")
torch.library.register_fake(
    "warpmill_vllm::linear", lambda x, weight, *_: x.new_empty(*x.shape[:-1], weight.shape[0]), lib=_LIBRARY
)
_LIBRARY.define("packed_linear(Tensor x, Tensor data, int packing, Tensor? bias, bool invariant) -> Tensor")
_LIBRARY.impl("packed_linear", _packed_linear, "CompositeExplicitAutograd")
torch.library.register_fake(
    "warpmill_vllm::packed_linear",
    lambda x, _, packing, *__: x.new_empty(*x.shape[:-1], _FORMS[packing].matrix_shape[0]),
    lib=_LIBRARY,
)


class _Method(LinearMethodBase):  # type: ignore[misc]
    """Replaces the method that made a layer's weights."""

    def __init__(self) -> None:
        self.batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)

    def create_weights(self, *_: object, **__: object) -> None:
        raise RuntimeError("Warpmill takes only layers that already have their weights")


class WarpmillPackedLinearMethod(_Method):
    def __init__(self, matrix: PackedMatrix) -> None:
        super().__init__()
        self.matrix, self.packing = matrix, matrix.form.packing
        _FORMS[self.packing] = matrix.form

    def process_weights_after_loading(self, _: object) -> None:
        pack(self.matrix)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Any:
        return torch.ops.warpmill_vllm.packed_linear(x, layer.warpmill_packed, self.packing, bias, self.batch_invariant)


class WarpmillLinearMethod(_Method):
    """Keeps FP8 or INT8 weights as the checkpoint has them."""

    def __init__(self, block: Sequence[int] | None, scale_name: str, is_static: bool) -> None:
        super().__init__()
        self.block, self.scale_name, self.is_static = block, scale_name, is_static

    def scales(self, layer: Any) -> tuple[Tensor, Tensor | None]:
        scale = scales_of(layer.weight, getattr(layer, self.scale_name), self.block, layer.logical_widths)
        return scale, plain(layer.input_scale).max() if self.is_static else None

    def process_weights_after_loading(self, layer: Any) -> None:
        scale, x_scale = self.scales(layer)
        replace_scales(layer, self.scale_name, scale)
        replace_parameter(layer, "input_scale", x_scale)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Any:
        scale, x_scale = getattr(layer, self.scale_name), layer.input_scale if self.is_static else None
        return torch.ops.warpmill_vllm.linear(x, layer.weight, scale, bias, x_scale, self.batch_invariant)


def _block_of(layer: Any) -> Any:
    """Classes are told by name, so that a subclass is unknown, and no configuration is imported for nothing."""
    method = layer.quant_method
    kind = type(method).__name__
    if kind == "CompressedTensorsLinearMethod":
        method, kind = layer.scheme, type(layer.scheme).__name__
    if kind in ("Fp8LinearMethod", "CompressedTensorsW8A8Fp8"):
        return method.weight_block_size
    if kind == "CompressedTensorsW8A8Int8":
        leave_if(not method.input_symmetric, "activations with zero points")
        return None
    if kind == "CompressedTensorsW8A8Mxfp8":
        return 1, 32
    if kind == "ModelOptLinearMethod":
        leave_if(method.spec.activation is None, "activations that stay unquantised")
        leave_if(type(method.fmt).__name__ not in ("FormatScheme", "_Fp8PbWoPartialBlock"), type(method.fmt).__name__)
        return getattr(layer, "weight_block_size", None)
    raise Left(kind)


def _offer(
    layer: Any, config: Any, method: _Method, weights: Callable[[], Any], key: Hashable, **settings: Any
) -> Offer:
    leave_if(getattr(layer, "is_bmm", False), "a batch of matrices")
    most_rows, bias = config.scheduler_config.max_num_batched_tokens, plain(getattr(layer, "bias", None))
    if layer.prefix.endswith("kv_b_proj"):
        from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder

        # Latent attention reads these weights by passing the identity through them, and passes the context too.
        leave_if(settings.get("activation_scale") is not None, "static scales in latent attention")
        context = MLACommonMetadataBuilder.determine_chunked_prefill_workspace_size(config)
        most_rows = max(most_rows, context, layer.input_size_per_partition)
    settings["batch_invariant"] = method.batch_invariant

    def calls(most: int = most_rows) -> Iterator[functools.partial[Tensor]]:
        w = weights()
        out, x = result_and_input(w, most, layer.params_dtype)
        for rows in range(1, most + 1):
            for added in (None,) if bias is None else (None, bias):  # A layer may leave its bias to the caller.
                yield functools.partial(warpmill.linear, x[:rows], w, added, out=out[:rows], **settings)

    def take() -> None:
        layer.quant_method = method
        vars(layer).pop("_input_quant_key", None)  # Or the layer before would quantise for the kernel that is gone.

    for call in calls(1):  # What the library refuses, it refuses here.
        warpmill.workspace_bytes(call.func, *call.args, **call.keywords)
    return Offer(key_of(key, bias, layer.params_dtype, most_rows), calls, take)


def _offer_packed(layer: Any, config: Any, layout: Layout) -> Offer:
    leave_if(config.parallel_config.enable_elastic_ep, "elastic expert parallelism")  # It writes to a state dict.
    leave_if(getattr(layer, "_retain_weight_for_gather", False), "weights that the model gathers")
    scales = getattr(layer, "weight_scale", None)
    is_unread = scales is not None and scales.dtype == torch.float8_e4m3fn and scales.float().isnan().any()
    leave_if(is_unread, "scales that were not loaded")
    matrix = PackedMatrix(layer, layout, getattr(layer, "logical_widths", ()))
    require_parameters(layer, [*matrix.known, "bias"])
    return _offer(
        layer,
        config,
        WarpmillPackedLinearMethod(matrix),
        matrix.blank,
        matrix.form.packing,
        precision=matrix.form.precision,
    )


def offer(layer: Any, config: Any, layout: Layout | None) -> Offer:
    if layout:
        return _offer_packed(layer, config, layout)
    block = _block_of(layer)
    scale_name = "weight_scale_inv" if hasattr(layer, "weight_scale_inv") else "weight_scale"
    is_static = getattr(layer, "input_scale", None) is not None
    require_parameters(layer, ("weight", scale_name, "input_scale", "bias"))
    leave_if(layer.weight.ndim != 2, "a batch of matrices")
    leave_if(is_static and block, "static scales with blocks")
    method = WarpmillLinearMethod(block, scale_name, is_static)
    weight, (scale, x_scale) = plain(layer.weight), method.scales(layer)
    key = key_of(weight, scale, x_scale)
    return _offer(layer, config, method, lambda: (weight, scale), key, activation_scale=x_scale)
