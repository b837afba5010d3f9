"""Importing this makes vLLM see an H100 and keep its tensors on the CPU, so it is for a process of its own.

Only what needs a card is replaced: the card's description, vLLM's compiled operators, NCCL and DeepEP.
"""

import contextlib
import importlib
import logging
import sys
import types

import torch
import vllm_gloo

import warpmill

CARD = types.SimpleNamespace(name="NVIDIA H100 80GB HBM3", total=80 << 30)
LOG, PREPARED = [], set()


def watch(name):
    """The arguments of each call that is run, from now on."""
    seen, function = [], getattr(warpmill, name)
    setattr(warpmill, name, lambda *args, **kwargs: (seen.append((args, kwargs)), function(*args, **kwargs))[1])
    return seen


def _described(value):
    if isinstance(value, warpmill.Packed):
        return value.packing, _described(value.data)
    if isinstance(value, (tuple, list)):
        return tuple(map(_described, value))
    return (value.shape, value.stride(), value.dtype) if isinstance(value, torch.Tensor) else value


def signature(args, kwargs):
    return _described(args), frozenset((k, _described(v)) for k, v in kwargs.items() if k not in ("workspace", "out"))


def _prepare(calls, prepare=warpmill.prepare_calls, **kwargs):
    calls = list(calls)
    PREPARED.update(signature(call.args, call.keywords) for call in calls)
    return prepare(calls, **kwargs)


def _scratch_bytes(*args, needed=warpmill.workspace_bytes, **kwargs):
    """The CPU back end needs none, which would leave vLLM's workspace untested."""
    return needed(*args, **kwargs) + kwargs.get("out", args[1]).numel()


def _route(weights, ids, _, logits, renormalize, *__):
    best, chosen = logits.float().softmax(-1).topk(ids.shape[1])
    weights.copy_(best / best.sum(-1, keepdim=True) if renormalize else best)
    ids.copy_(chosen)


def _quantize(x, *_, **__):
    data, scale = warpmill.quantize(x)
    return data, scale.contiguous()


def _pretend():
    for name in "_C_stable_libtorch", "_moe_C_stable_libtorch", *(f"vllm_flash_attn._vllm_fa{n}_C" for n in "23"):
        sys.modules[f"vllm.{name}"] = types.ModuleType(name)
    sys.modules.update({"deep_ep": vllm_gloo, "vllm.third_party.deep_gemm": None})
    torch.ops._moe_C.topk_softmax = _route
    for name in "scaled_mm_supports_fp8", "scaled_mm_supports_block_fp8", "group_gemm_supported":
        setattr(torch.ops._C, f"cutlass_{name}", lambda _: True)
    torch.ops._C.cutlass_scaled_mm_supports_fp4 = lambda _: False
    torch.accelerator.empty_cache = torch.accelerator.max_memory_allocated = lambda: 0
    import vllm.third_party.pynvml as nvml

    nvml.nvmlInit = nvml.nvmlShutdown = nvml.nvmlDeviceGetHandleByIndex = lambda *_: None
    nvml.nvmlDeviceGetCount = lambda: 1
    nvml.nvmlDeviceGetName = torch.cuda.get_device_name = lambda *_: CARD.name
    nvml.nvmlDeviceGetCudaComputeCapability = lambda _: (9, 0)
    nvml.nvmlDeviceGetMemoryInfo = lambda _: CARD
    from vllm.platforms import current_platform

    kind = type(current_platform)
    kind.dispatch_key = "CPU"
    from vllm.model_executor.layers.fused_moe import expert_map_manager, modular_kernel, utils
    from vllm.model_executor.models import ModelRegistry, gpt_oss, qwen3_moe

    warpmill.prepare_calls, warpmill.workspace_bytes = _prepare, _scratch_bytes
    expert_map_manager.ExpertMapManager._init_aiter_shared_experts_topK_buffer = lambda _: None
    modular_kernel.PIN_MEMORY = False
    utils.per_token_group_quant_fp8 = _quantize
    vllm_gloo.Communicator = vllm_gloo.communicator_class()
    kind.get_device_communicator_cls = lambda *_: "vllm_gloo.Communicator"
    kind.use_custom_op_collectives = lambda *_: False
    kind.device_count = lambda *_: 2
    # Otherwise vLLM starts another process to inspect the class.
    ModelRegistry.register_model("Qwen3MoeForCausalLM", qwen3_moe.Qwen3MoeForCausalLM)
    ModelRegistry.register_model("GptOssForCausalLM", gpt_oss.GptOssForCausalLM)
    logging.getLogger("vllm.warpmill").addFilter(lambda record: LOG.append(record.getMessage()))


_pretend()

from vllm import distributed  # noqa: E402
from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.engine.arg_utils import EngineArgs  # noqa: E402
from vllm.forward_context import set_forward_context  # noqa: E402
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory  # noqa: E402
from vllm.model_executor.layers.quantization import get_quantization_config  # noqa: E402
from vllm.model_executor.model_loader import base_loader, get_model  # noqa: E402
from vllm.v1.worker.workspace import init_workspace_manager  # noqa: E402

# Each fork would import these for itself.
get_quantization_config("fp8")
for _name in "models.config", "models.adapters", "layers.fused_moe.experts.cutlass_moe", "model_loader.reload.inplace":
    importlib.import_module(f"vllm.model_executor.{_name}")
for _name in "vllm.v1.executor", "vllm.v1.attention.backends.triton_attn", "warpmill.engines.vllm._model":
    importlib.import_module(_name)

MOST_TOKENS = 16
_CONTEXTS = contextlib.ExitStack()


def configure(folder, **arguments):
    """As a worker does, after which the configuration is the current one."""
    sizes = {"max_model_len": MOST_TOKENS, "max_num_batched_tokens": MOST_TOKENS, "max_num_seqs": 4}
    usual = {"skip_tokenizer_init": True, "enforce_eager": True, "attention_backend": "TRITON_ATTN"}
    usual |= {"compilation_config": {"custom_ops": ["none"]}, "use_tqdm_on_load": False}
    config = EngineArgs(str(folder), **sizes | usual | arguments).create_engine_config()
    config.device_config.device = torch.device("cpu")
    rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
    is_first = not distributed.model_parallel_is_initialized()
    if is_first:
        distributed.init_distributed_environment(ranks, rank, local_rank=0, backend="gloo")
        init_workspace_manager(torch.device("cpu"))
    _CONTEXTS.enter_context(set_current_vllm_config(config))
    if is_first:
        distributed.initialize_model_parallel(config.parallel_config.tensor_parallel_size)
    return config


def load(folder, **arguments):
    config = configure(folder, **arguments)
    return get_model(vllm_config=config), config


@contextlib.contextmanager
def serving(config):
    with torch.inference_mode(), set_forward_context(None, config):
        yield


def runner_of(config, name, change=lambda layer: None, **settings):
    """One layer with random weights, made as a model would make it and finished by the loader."""
    settings = {"num_experts": 4, "top_k": 2, "hidden_size": 256, "intermediate_size": 128} | settings
    if settings.get("activation", "").endswith("_no_mul"):
        settings["ckpt_names"] = "up_proj", "down_proj", None
    runner = FusedMoEFactory(**settings, params_dtype=torch.bfloat16, prefix=f"model.layers.0.{name}")
    for parameter in runner.parameters():
        parameter.data.normal_(0, 0.3)
    change(runner.routed_experts)
    base_loader.process_weights_after_loading(runner, config.model_config, torch.device("cpu"))
    return runner


def experts(*arguments, **settings):
    return runner_of(*arguments, **settings).routed_experts
