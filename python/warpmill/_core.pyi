from collections.abc import Callable

from torch import Tensor

from warpmill._types import Formula, Operand, Options

def fp8_gemm(
    layout: int,
    a: Operand | Tensor,
    b: Operand,
    d: Tensor,
    c: Tensor | None,
    bias: Tensor | None,
    index: Tensor | None,
    status: Tensor | None,
    b_scale_rows: int,
    expected_m: int | None,
    alignment: int,
    options: Options,
    /,
) -> None: ...
def gemm(
    layout: int,
    a: Operand | Tensor,
    b: Operand | Tensor,
    d: Tensor,
    c: Tensor | None,
    bias: Tensor | None,
    index: Tensor | None,
    weight_index: Tensor | None,
    status: Tensor | None,
    formula: Formula,
    schedule: int,
    expected_m: int | None,
    alignment: int,
    options: Options,
    /,
) -> None: ...
def grouped_gemm(
    a: list[Tensor],
    b: list[Tensor],
    c: list[Tensor] | None,
    d: list[Tensor],
    status: Tensor | None,
    formula: Formula,
    options: Options,
    /,
) -> None: ...
def grouped_gemm_table(
    table: Tensor,
    types: tuple[int, ...],
    expected_size: tuple[int, ...],
    status: Tensor | None,
    formula: tuple[float, ...],
    options: Options,
    /,
) -> None: ...
def prenorm_gemm(a: Tensor, b: Tensor, d: Tensor, squares: Tensor, options: Options, /) -> None: ...
def conv2d(
    which: int,
    a: Tensor,
    b: Tensor,
    d: Tensor,
    c: Tensor | None,
    bias: Tensor | None,
    stride: tuple[int, int],
    padding: tuple[int, int],
    dilation: tuple[int, int],
    formula: Formula,
    split_k_mode: int,
    split_k_slices: int | None,
    options: Options,
    /,
) -> None: ...
def moe(
    x: Operand | Tensor,
    w1: Operand | Tensor,
    w2: Operand | Tensor,
    topk_ids: Tensor | None,
    topk_weights: Tensor | None,
    expert_map: Tensor | None,
    counts: Tensor | None,
    out: Tensor,
    status: Tensor | None,
    alpha: float,
    beta: float,
    limit: float,
    factor: float,
    power_of_two: bool,
    expected_m: int | None,
    options: Options,
    /,
) -> None: ...
def mqa_logits(
    q: Tensor,
    keys: Operand,
    weights: Tensor,
    starts: Tensor | None,
    ends: Tensor,
    pages: Tensor | None,
    logits: Tensor,
    status: Tensor | None,
    fill: bool,
    compress: bool,
    options: Options,
    /,
) -> None: ...
def pad_offsets(
    offsets: Tensor, multiple: int, padded: Tensor, row_map: Tensor | None, status: Tensor | None, /
) -> None: ...
def quantize(
    x: Operand | Tensor, out: Operand, block_rows: int, block_cols: int, power_of_two: bool, options: Options, /
) -> None: ...
def convert_scales(source: Tensor, to: Tensor, status: Tensor | None, /) -> None: ...
def prepare(
    shapes: bytes,
    arch: str | None,
    device: int,
    tp: int,
    ep: int,
    flags: int,
    progress: Callable[[int, int], object] | None,
    /,
) -> int: ...
def add_bundle(folder: bytes, /) -> None: ...
def version() -> str: ...
