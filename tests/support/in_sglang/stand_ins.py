"""Makes SGLang importable without its compiled kernels. With no GPU it sees an H200, and so takes its CUDA branches."""

import contextlib
import importlib.machinery
import importlib.util
import os
import sys
import types
from pathlib import Path
from unittest import mock

import torch

HAS_GPU = torch.cuda.is_available()
_KERNELS = ("sgl_kernel", "triton_kernels", "deep_gemm")
_CARD = types.SimpleNamespace(name="NVIDIA H200", major=9, minor=0, total_memory=141 << 30, multi_processor_count=132)


class _NoKernels:
    """Finds packages of kernels in which every function exists, and fails if it is called."""

    def find_spec(self, name, *_):
        if name.partition(".")[0] in _KERNELS and name != "sgl_kernel.scalar_type":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        def function(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return mock.Mock(side_effect=RuntimeError(f"{module.__name__}.{name} was called"))

        module.__getattr__ = function


def _quantize_by_tensor(x, out, scale, is_static):
    """For SGLang's kernel, which gives joined matrices one scale as they are loaded."""
    if not is_static:
        scale.copy_(x.abs().max() / 448)
    out.copy_((x.float() / scale).clamp(-448, 448))


@contextlib.contextmanager
def importing():
    """SGLang asks once whether there is a GPU. Torch must not go on believing it."""
    models = Path(importlib.util.find_spec("sglang").origin).parent / "srt/models"
    unused = {path.stem for path in models.glob("*.py")} - {"qwen3_moe", "deepseek_v2", "deepseek_v4", "gpt_oss"}
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(unused)
    os.environ.update(SGLANG_ENABLE_JIT_DEEPGEMM="0", SGLANG_OPT_USE_TILELANG_MHC_PRE="0")
    sys.meta_path.insert(0, _NoKernels())
    if HAS_GPU:
        yield
    else:
        import sglang

        mock.patch.multiple(torch.cuda, current_device=lambda: 0, get_device_properties=lambda *_, **__: _CARD).start()
        with mock.patch.multiple(torch.cuda, is_available=lambda: True, device_count=lambda: 1):
            yield
            assert sglang.srt.runtime_context.get_platform().is_sm90
        sglang.srt.utils.common.get_nvgpu_memory_capacity = lambda: _CARD.total_memory >> 20
        for name in "model_loader.loader", "layers.quantization.marlin_utils", "layers.quantization.modelopt_quant":
            sys.modules[f"sglang.srt.{name}"].get_device_capability = lambda: (9, 0)
        torch.cuda.Stream = type("Stream", (), {})
        parallel = sys.modules["sglang.srt.distributed.parallel_state"]
        parallel._group_coordinator_device = lambda _: torch.device("cpu")
    sys.modules["sglang.kernels.ops.quantization.fp8_kernel"].sgl_per_tensor_quant_fp8 = _quantize_by_tensor
