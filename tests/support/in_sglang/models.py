"""Checks the layers of models that SGLang has loaded."""

import multiprocessing
import os
from pathlib import Path
from unittest import mock

import torch
from torch.nn.functional import pad

from in_sglang import engine, reference
from in_sglang.checkpoints import DEEPSEEK, EXPERTS, FORMS, HIDDEN, TOP_K, WIDTH, write
from in_sglang.engine import DEVICE, MOST_TOKENS
from in_sglang.reference import assert_near

# isort: split
from sglang.srt.distributed import tensor_model_parallel_all_reduce
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.moe.token_dispatcher import deepep, standard
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.model_loader.weight_utils import safetensors_weights_iterator

import warpmill
from warpmill.engines import _policy

TOOK_ALL = "took 2 linear layers, 1 layers of experts; left nothing"
TOOK_EXPERTS = "took 1 layers of experts; left nothing"


def run(layer, x, weights, ids):
    """The results of the layers that are ours."""
    linear = [part for part in (layer.self_attn.qkv_proj, layer.self_attn.o_proj) if part.quant_config]
    return [layer.mlp.experts(x, StandardTopKOutput(weights, ids, None)), *(part(x)[0] for part in linear)]


def compare(results, inputs, values, form):
    matrices = [torch.cat([values[f"self_attn.{n}_proj"] for n in names]) for names in ("qkv", "o") if form.config]
    expected = [reference.experts(*inputs, values, form), *(reference.product(inputs[0], w, form) for w in matrices)]
    for pair in zip(results, expected, strict=True):
        assert_near(*pair, form)


def tokens(count, form):
    return reference.tokens(count, getattr(torch, form.dtype), DEVICE)


def replayable(function, *inputs):
    """The call as a function of nothing: on a GPU, a graph."""
    if DEVICE == "cpu":
        return lambda: function(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = function(*inputs)
    return lambda: graph.replay() or results


def load_all(form):
    model, line = engine.load()
    assert line.endswith(TOOK_ALL if form.config else TOOK_EXPERTS), line
    return model, model.model.layers[0]


def loads(folder, name):
    form = FORMS[name]
    values = write(folder, form)
    with engine.running(folder, **dict(form.arguments)):
        _, layer = load_all(form)
        for count in 1, MOST_TOKENS, 19:
            inputs = tokens(count, form)
            compare(run(layer, *inputs), inputs, values, form)
        replay = replayable(run, layer, *inputs)
        for tensor, new in zip(inputs, tokens(19, form), strict=True):
            tensor.copy_(new)
        compare(replay(), inputs, values, form)
        assert {len(result) for result in run(layer, *tokens(0, form))} == {0}


def reload(model, folder):
    weights = safetensors_weights_iterator([str(folder / "model.safetensors")])
    DefaultModelLoader.restore_weights_before_loading(model, torch.device(DEVICE))
    DefaultModelLoader.load_weights_and_postprocess(model, weights, torch.device(DEVICE))


def reloads(folder, name):
    form = FORMS[name]
    write(folder, form)
    with engine.running(folder):
        model, layer = load_all(form)
        run(layer, *(inputs := tokens(9, form)))
        replay = replayable(run, layer, *inputs)
        values = write(folder / "next", form, seed=1)
        reload(model, folder / "next")
        compare(replay(), inputs, values, form)


def compiles(folder, name):
    form = FORMS[name]
    values = write(folder, form)
    with engine.running(folder):
        _, layer = load_all(form)
        torch.compiler.reset()
        compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
        for count, stance in (7, "default"), (33, "fail_on_recompile"):
            inputs = tokens(count, form)
            with torch.compiler.set_stance(stance):
                compare(compiled(layer, *inputs), inputs, values, form)


def _outline(value):
    if isinstance(value, (tuple, list)):
        return [_outline(item) for item in value]
    return (value.shape, value.stride(), value.dtype) if isinstance(value, torch.Tensor) else value


def _outline_of(args, keywords):
    return repr((_outline(args), sorted((name, _outline(v)) for name, v in keywords.items() if name != "out")))


class _Preparation:
    """Fails unless each call after `begin_serving` was prepared, and none adds a kernel to the cache."""

    def __enter__(self):
        self.prepared, self.spies, prepare = set(), [], _policy.prepare

        def record(calls):
            calls = list(calls)
            self.prepared |= {_outline_of(call.args, call.keywords) for call in calls}
            return prepare(calls)

        self.patch = mock.patch.object(_policy, "prepare", record)
        self.patch.start()
        return self

    @staticmethod
    def kernels():
        return set(Path(os.environ["WARPMILL_CACHE_DIR"]).rglob("*"))

    def begin_serving(self):
        self.cached = self.kernels()
        self.spies = [mock.Mock(wraps=warpmill.moe), mock.Mock(wraps=warpmill.linear)]
        warpmill.moe, warpmill.linear = self.spies

    def __exit__(self, fault, *_):
        self.patch.stop()
        if self.spies:
            warpmill.moe, warpmill.linear = (spy._mock_wraps for spy in self.spies)
        if fault is None:
            self.served = [call for spy in self.spies for call in spy.call_args_list]
            assert self.served
            assert not {_outline_of(*call) for call in self.served} - self.prepared
            assert self.kernels() == self.cached


def is_prepared_and_invariant(folder, name):
    form, most = FORMS[name], 128 if DEVICE == "cpu" else 2048
    write(folder, form)
    with (
        engine.running(folder, chunked_prefill_size=most, enable_deterministic_inference=True),
        _Preparation() as watch,
    ):
        _, layer = load_all(form)
        watch.begin_serving()
        inputs = tokens(most, form)
        whole = run(layer, *inputs)
        for count in 1, 2, 17, most // 2 + 1, most - 1:
            for part, result in zip(run(layer, *(t[:count] for t in inputs)), whole, strict=True):
                assert torch.equal(part, result[:count])
    assert all(call.kwargs["batch_invariant"] for call in watch.served)


def _deepseeks_experts():
    model, line = engine.load()
    assert line.endswith("1 layers of experts; left nothing"), line
    return model.model.layers[0].mlp.experts


def fuses_shared_experts(folder):
    form = FORMS["fp8-128"]
    values = write(folder, form, DEEPSEEK)
    with engine.running(folder, enforce_shared_experts_fusion=True):
        experts = _deepseeks_experts()
        x, weights, ids = tokens(21, form)
        routing = StandardTopKOutput(pad(weights, (0, 1), value=1 / 2.5), pad(ids, (0, 1), value=EXPERTS), None)
        routed = reference.experts(x, weights, ids, values, form)
        assert_near(experts(x, routing), 2.5 * routed + reference.expert(x, values, "shared_experts", form), form)


def _rank(folder, form, values, rank, ep_size):
    with engine.running(folder, rank, folder / "store", tp_size=2, ep_size=ep_size):
        model, layer = load_all(form)
        share = layer.mlp.experts.num_local_experts, layer.mlp.experts.intermediate_size_per_partition
        assert share == (EXPERTS // ep_size, WIDTH * ep_size // 2)
        torch.manual_seed(0)
        x, weights, ids = inputs = tokens(23, form)
        with mock.patch.object(standard, "get_device", return_value=DEVICE):
            part = layer.mlp.experts(x, StandardTopKOutput(weights, ids, None))
        if form.four_bit:
            reload(model, folder)
            assert torch.equal(layer.mlp.experts(x, StandardTopKOutput(weights, ids, None)), part)
        assert_near(tensor_model_parallel_all_reduce(part), reference.experts(*inputs, values, form), form)
        result, _ = layer.self_attn.o_proj(x.chunk(2, 1)[rank])
        if not layer.self_attn.o_proj.reduce_results:
            result = tensor_model_parallel_all_reduce(result)
        assert_near(result, reference.product(x, values["self_attn.o_proj"], form), form)


def shards(folder, name, ep_size):
    values = write(folder, FORMS[name])
    in_ranks(lambda rank: _rank(folder, FORMS[name], values, rank, ep_size))


def in_ranks(check):
    def start(rank):
        torch.set_num_threads(1)  # Torch makes a new pool after a fork, and a loader's threads would race to do so.
        check(rank)

    ranks = [multiprocessing.get_context("fork").Process(target=start, args=(rank,)) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(60)
        rank.kill()
    codes = [rank.exitcode for rank in ranks]
    assert codes == [0, 0], f"the ranks' exit codes are {codes}"


def serves_deepep(folder, wire):
    """SGLang's own layer and dispatchers are built. Only what DeepEP would deliver is made here."""
    form, rows = FORMS["fp8-128"], 16
    values = write(folder, form, DEEPSEEK)  # It has a factor, which the model must be left to apply.
    with (
        mock.patch.dict(os.environ, SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK=str(rows)),
        mock.patch.object(deepep, "use_deepep", True),
        mock.patch.object(deep_gemm_wrapper, "ENABLE_JIT_DEEPGEMM", True),
        engine.running(folder, moe_a2a_backend="deepep", deepep_dispatcher_output_dtype=wire),
        _Preparation() as watch,
    ):
        experts = _deepseeks_experts()
        x, weights, ids = tokens(EXPERTS * rows, form)
        ids, batches = ids.long(), x.view(EXPERTS, rows, HIDDEN)
        data, scales = warpmill.quantize(x) if wire == "fp8" else (x, None)
        counts = torch.tensor([3, 0, rows, 7], dtype=torch.int32, device=DEVICE)
        watch.begin_serving()
        result = experts.run_moe_core(deepep.DeepEPNormalDispatchOutput(data, scales, ids, weights, []))
        assert isinstance(result, deepep.DeepEPNormalCombineInput)
        assert_near(result.hidden_states, reference.experts(x, weights, ids, values, form), form)
        scales = None if scales is None else scales.view(EXPERTS, rows, -1).mT.contiguous().mT
        sent = deepep.DeepEPLLDispatchOutput(
            data.view_as(batches), scales, ids, weights, counts, rows * TOP_K // EXPERTS + 1
        )
        result = replayable(experts.run_moe_core, sent)()
        assert isinstance(result, deepep.DeepEPLLCombineInput)
        for e, count in enumerate(counts.tolist()):
            if count:
                expected = reference.expert(batches[e, :count], values, f"experts.{e}", form)
                assert_near(result.hidden_states[e, :count], expected, form)
