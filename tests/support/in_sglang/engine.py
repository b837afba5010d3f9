"""Starts as much of SGLang as a scheduler does before it loads a model, and loads one as it does."""

import contextlib
import logging.handlers
import tempfile
from pathlib import Path
from unittest import mock

import torch

from in_sglang import stand_ins

with stand_ins.importing():
    from sglang.srt import runtime_context
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.distributed import parallel_state
    from sglang.srt.layers.dp_attention import initialize_dp_attention
    from sglang.srt.layers.moe.utils import initialize_moe_config
    from sglang.srt.layers.quantization.fp8_utils import initialize_fp8_gemm_config
    from sglang.srt.model_executor.model_runner_components import load_model_utils
    from sglang.srt.models import registry  # noqa: F401
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import ServerArgs
    from sglang.srt.utils.torch_memory_saver_adapter import TorchMemorySaverAdapter

from warpmill.engines import _policy

DEVICE = "cuda" if stand_ins.HAS_GPU else "cpu"
MOST_TOKENS = 64
LOG = logging.handlers.BufferingHandler(1000)
logging.getLogger("warpmill").addHandler(LOG)
logging.getLogger("warpmill").setLevel(logging.DEBUG)
_policy._MEASURED_CARDS += ("cpu",)
torch.set_num_threads(1)  # A forked rank would wait for OpenMP's threads.
load_plugins()


@contextlib.contextmanager
def running(folder, rank=0, store=None, **arguments):
    defaults = {"chunked_prefill_size": MOST_TOKENS, "attention_backend": "triton", "disable_cuda_graph": True}
    server = ServerArgs(model_path=str(folder), device="cuda", skip_tokenizer_init=True, **defaults | arguments)
    runtime_context.publish(server, role="scheduler", ranks=runtime_context.SpawnRanks(rank, gpu_id=0))
    initialize_moe_config()
    initialize_fp8_gemm_config()
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        store = (store or Path(scratch, "store")).as_uri()
        parallel_state.init_distributed_environment(server.tp_size, rank, store, 0, backend="gloo")
        try:
            parallel_state.set_custom_all_reduce(False)
            with mock.patch("sglang.srt.distributed.device_communicators.pynccl.PyNcclCommunicator", return_value=None):
                parallel_state.initialize_model_parallel(backend="gloo")
            initialize_dp_attention(server_args=server)
            yield
        finally:
            parallel_state.destroy_model_parallel()
            parallel_state.destroy_distributed_environment()
            runtime_context.reset_context()


def load():
    """The model, and the one line that the plug-in logs."""
    LOG.flush()
    loaded = load_model_utils.load_model_with_memory_saver(
        model_config=ModelConfig.from_server_args(runtime_context.get_server_args()),
        load_config=LoadConfig(load_format=runtime_context.get_model().load_format),
        device=DEVICE,
        gpu_id=0,
        memory_saver_adapter=TorchMemorySaverAdapter.create(False),
        is_draft_worker=False,
    )
    (record,) = LOG.buffer
    return loaded.model, record.getMessage()
