"""Gives `warpmill.deep_gemm` and its submodules the names that engines import."""

import sys

import warpmill.deep_gemm

for _name, _module in list(sys.modules.items()):
    if _name.startswith(warpmill.deep_gemm.__name__):
        sys.modules[_name.removeprefix("warpmill.")] = _module
