"""DeepGEMM's helpers."""

from warpmill.deep_gemm.utils import layout, math
from warpmill.deep_gemm.utils.layout import *  # noqa: F403
from warpmill.deep_gemm.utils.math import *  # noqa: F403

__all__ = ["layout", "math"]
__all__ += layout.__all__ + math.__all__
