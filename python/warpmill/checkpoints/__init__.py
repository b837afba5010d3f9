"""Reads 4-bit weights as checkpoints lay them out, and writes them back. docs/four-bit.md has the layouts.

Each `from_*` takes the tensors of one matrix, or of a stack of them, and returns an `Unpacked`, which may share their
memory. Each `to_*` is its inverse, and returns those tensors by name.
"""

from warpmill.checkpoints._fp4 import (
    from_deepseek_v4,
    from_gpt_oss,
    from_modelopt,
    to_deepseek_v4,
    to_gpt_oss,
    to_modelopt,
)
from warpmill.checkpoints._matrices import join, narrow, stack
from warpmill.checkpoints._words import (
    from_awq,
    from_compressed_tensors,
    from_gptq,
    to_awq,
    to_compressed_tensors,
    to_gptq,
)

__all__ = [
    "from_awq",
    "from_compressed_tensors",
    "from_deepseek_v4",
    "from_gpt_oss",
    "from_gptq",
    "from_modelopt",
    "join",
    "narrow",
    "stack",
    "to_awq",
    "to_compressed_tensors",
    "to_deepseek_v4",
    "to_gpt_oss",
    "to_gptq",
    "to_modelopt",
]
