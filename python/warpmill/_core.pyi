from torch import Tensor

from warpmill._types import Operand, Options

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
    options: Options,
    /,
) -> None: ...
def fp8_gemm_plans(*call_then_arch: object) -> list[tuple[str, float, str, bool, int, int, int, int]]: ...
def fp8_gemm_compile(*call_then_arch: object) -> tuple[str, bool, int, str]: ...
def quantize(
    x: Tensor, out: Operand, block_rows: int, block_cols: int, power_of_two: bool, options: Options, /
) -> None: ...
def convert_scales(source: Tensor, to: Tensor, status: Tensor | None, /) -> None: ...
def version() -> str: ...
