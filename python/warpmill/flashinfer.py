"""FlashInfer's segment GEMM, and the grouped calls of its `deep_gemm.py`, under its names and signatures.

`compiled_dims` is accepted and changes nothing. FP32 scales are used as they are, not cut to powers of two.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from warpmill._attributes import require_tensor
from warpmill._fp8_gemm import fp8_gemm
from warpmill._segments import pad_offsets, segment_gemm
from warpmill._settings import result_type

if TYPE_CHECKING:
    from torch import Tensor

    from warpmill._types import Operand, Recipe

__all__ = [
    "SegmentGEMMWrapper",
    "m_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_fp8_gemm_nt_masked",
    "pad_indptr_to_multiple_of_4",
]


def m_grouped_fp8_gemm_nt_contiguous(
    a_fp8: Operand,
    b_fp8: Operand,
    d: Tensor,
    m_indices: Tensor,
    recipe: Recipe | None = None,
    compiled_dims: str = "nk",
) -> None:
    """d[i] = a[i] @ b[m_indices[i]].T. Rows whose id is -1 are left as they were."""
    fp8_gemm(a_fp8, b_fp8, ids=require_tensor(m_indices, "m_indices"), out=require_tensor(d, "d"), recipe=recipe)


def m_grouped_fp8_gemm_nt_masked(
    a_fp8: Operand,
    b_fp8: Operand,
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    recipe: Recipe | None = None,
    compiled_dims: str = "nk",
) -> None:
    """d[g, :masked_m[g]] = a[g, :masked_m[g]] @ b[g].T. Other rows are left as they were."""
    counts = require_tensor(masked_m, "masked_m")
    fp8_gemm(a_fp8, b_fp8, counts=counts, out=require_tensor(d, "d"), expected_m=expected_m, recipe=recipe)


class SegmentGEMMWrapper:
    """No workspace is needed, so the buffers are not used. `backend` changes nothing."""

    def __init__(self, float_workspace_buffer: Tensor | None = None, backend: str = "auto") -> None:
        if backend not in ("auto", "sm80", "sm90"):
            raise ValueError(f"backend is {backend!r}: it must be 'auto', 'sm80' or 'sm90'")
        self.backend = backend

    def reset_workspace_buffer(self, float_workspace_buffer: Tensor, int_workspace_buffer: Tensor) -> None:
        """There is nothing to reset."""

    def run(
        self,
        x: Tensor,
        weights: Tensor,
        batch_size: int,
        weight_column_major: bool,
        out: Tensor | None = None,
        seg_lens: Tensor | None = None,
        seg_indptr: Tensor | None = None,
        weight_indices: Tensor | None = None,
    ) -> Tensor:
        """Multiplies the first `batch_size` segments of `x`, each by `weights[weight_indices[i]]` or `weights[i]`.

        `weights` is [G, d_out, d_in] if column-major, and else [G, d_in, d_out]. A new `out` starts as zeros.
        """
        if seg_indptr is None and seg_lens is None:
            raise ValueError("seg_lens and seg_indptr are both None: one of them must be given")
        if require_tensor(weights, "weights").dim() != 3:
            raise ValueError(f"weights has shape {list(weights.shape)}: it must have 3 dimensions")
        weights = weights.mT if weight_column_major else weights

        def first(tensor: Tensor | None, name: str, spare: int = 0) -> Tensor | None:
            if tensor is None:
                return None
            if not require_tensor(tensor, name).dim() or not 0 <= batch_size <= len(tensor) - spare:
                raise ValueError(f"{name} has shape {list(tensor.shape)}: that does not suit batch_size {batch_size}")
            return tensor[: batch_size + spare].to(x.device)

        if out is None:
            out = require_tensor(x, "x").new_zeros((*x.shape[:1], weights.shape[-1]), dtype=result_type(x, None))
        return segment_gemm(
            x,
            weights[:batch_size] if weight_indices is None else weights,
            first(seg_indptr, "seg_indptr", spare=1),
            lengths=first(seg_lens, "seg_lens") if seg_indptr is None else None,
            weight_indices=first(weight_indices, "weight_indices"),
            out=out,
        )

    forward = run


def pad_indptr_to_multiple_of_4(m_indptr: Tensor, total_rows: int | None = None) -> tuple[Tensor, Tensor]:
    """The offsets of the segments once each is padded to a multiple of 4 rows, and each row's place among them.

    Without `total_rows` it waits for the GPU, to learn the length of the second result.
    """
    if total_rows is None:
        total_rows = int(require_tensor(m_indptr, "m_indptr").flatten()[-1:].sum())
    return pad_offsets(m_indptr, 4, total_rows)
