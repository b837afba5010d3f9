"""The extension's calls as operators in `torch.ops.warpmill`. Importing this registers them.

Each writes tensors that it is given and returns nothing, so tracing needs no knowledge of shapes.
"""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

import torch

from warpmill import _core
from warpmill._fp8_gemm import quantized_if_large

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

# The arguments of _core.pyi. "!" marks a tensor that is written.
_SIGNATURES = {
    "fp8_gemm": "int layout, Operand a, Operand b, Tensor! d, Tensor? c, Tensor? bias, Tensor? index, Tensor!? status, "
    "int b_scale_rows, SymInt? expected_m, int alignment, Options options",
    "gemm": "int layout, Operand a, Operand b, Tensor! d, Tensor? c, Tensor? bias, Tensor? index, "
    "Tensor? weight_index, Tensor!? status, Formula formula, int schedule, SymInt? expected_m, int alignment, "
    "Options options",
    "grouped_gemm": "Tensor[] a, Tensor[] b, List c, Tensor![] d, Tensor!? status, Formula formula, Options options",
    # Its results are only addresses. Calling the table written keeps the call in the graph.
    "grouped_gemm_table": "Tensor! table, int[] types, SymInt[] expected_size, Tensor!? status, Formula formula, "
    "Options options",
    "prenorm_gemm": "Tensor a, Tensor b, Tensor! d, Tensor! squares, Options options",
    "conv2d": "int which, Tensor a, Tensor b, Tensor! d, Tensor? c, Tensor? bias, int[] stride, int[] padding, "
    "int[] dilation, Formula formula, int split_k_mode, int? split_k_slices, Options options",
    "moe": "Operand x, Operand w1, Operand w2, Tensor? topk_ids, Tensor? topk_weights, Tensor? expert_map, "
    "Tensor? counts, Tensor! out, Tensor!? status, float alpha, float beta, float limit, float factor, "
    "bool power_of_two, SymInt? expected_m, Options options",
    "mqa_logits": "Tensor q, Operand keys, Tensor weights, Tensor? starts, Tensor ends, Tensor? pages, "
    "Tensor! logits, Tensor!? status, bool fill, bool compress, Options options",
    "pad_offsets": "Tensor offsets, int multiple, Tensor! padded, Tensor!? row_map, Tensor!? status",
    "quantize": "Operand x, Result out, int block_rows, int block_cols, bool power_of_two, Options options",
    "convert_scales": "Tensor source, Tensor! to, Tensor!? status",
}
_PARTS = {
    "Operand": ("Tensor", "Tensor?"),
    "Result": ("Tensor!", "Tensor!"),
    "Formula": ("float", "float", "float", "int", "int"),
    "Options": ("int", "int?", "str?"),
    "List": ("Tensor[]",),
}
_KINDS = {name: tuple(argument.split()[0] for argument in text.split(", ")) for name, text in _SIGNATURES.items()}


def _flatten(kind: str, value: Any) -> Sequence[Any]:
    if kind in ("Operand", "Result"):
        return value if isinstance(value, (tuple, list)) else (value, None)
    if kind == "Formula":
        return float(value[0]), float(value[1]), float(value[2]), value[3], value[4]
    if kind == "Options":
        return value[0], value[1], value[2]
    return ([] if value is None else value,) if kind == "List" else (value,)


def _gather(kind: str, parts: tuple[Any, ...]) -> Any:
    if kind == "Options":
        return *parts, None
    if kind == "List":
        return parts[0] or None
    if kind.endswith("nt[]"):
        return tuple(parts[0])
    return parts[0] if kind not in _PARTS or parts[1] is None else parts


def call_operator(name: str, args: Sequence[Any]) -> None:
    flat = [part for i, kind in enumerate(_KINDS[name]) for part in _flatten(kind, args[i])]
    getattr(torch.ops.warpmill, name)(*flat)


def _fp8_gemm(layout: int, a: Any, *rest: Any) -> None:
    """The choice of where to quantise is made here, where M is known."""
    _core.fp8_gemm(layout, a if isinstance(a, tuple) else quantized_if_large(a, layout, rest[-3], rest[-1]), *rest)


def _schema_of(signature: str) -> str:
    arguments: list[str] = []
    for kind, name in map(str.split, signature.split(", ")):
        for i, part in enumerate(_PARTS.get(kind, [kind])):
            arguments.append(f"{part.replace('!', f'(a{len(arguments)}!)')} {name}{f'_{i}' if i else ''}")
    return f"({', '.join(arguments)}) -> ()"


def _register(name: str, function: Callable[..., None]) -> None:
    def run(*flat: Any) -> None:
        parts = iter(flat)
        function(*(_gather(k, tuple(itertools.islice(parts, len(_PARTS.get(k, [k]))))) for k in _KINDS[name]))

    torch.library.define(f"warpmill::{name}", _schema_of(_SIGNATURES[name]))
    torch.library.impl(f"warpmill::{name}", ("cpu", "cuda"), run)
    torch.library.register_fake(f"warpmill::{name}", lambda *_: None)


for _name in _SIGNATURES:
    _register(_name, _fp8_gemm if _name == "fp8_gemm" else getattr(_core, _name))
