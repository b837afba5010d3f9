"""Expert parallelism among real Gloo ranks, against one process that holds every expert."""

import datetime

import pytest
import torch
from moe_oracle import Case, Layer
from oracle import BF16, E4M3, FP32
from torch import distributed as dist

import warpmill

TOKENS = {2: [21, 0], 4: [5, 0, 30, 1]}


def part_of(operand, share):
    return tuple(t[share] for t in operand) if isinstance(operand, tuple) else operand[share]


def run_rank(rank, ranks, store):
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=60), ranks, rank)
    first = sum(TOKENS[ranks][:rank])
    tokens, experts = slice(first, first + TOKENS[ranks][rank]), slice(rank * 8 // ranks, (rank + 1) * 8 // ranks)
    for x_type, w_type in (BF16, E4M3), (E4M3, E4M3), (BF16, BF16):
        layer = Layer(Case(sum(TOKENS[ranks]), 3, 8, 256, 128, x_type, w_type), "cpu", False)
        ids, weights = layer.arguments["topk_ids"][tokens], layer.arguments["topk_weights"][tokens]
        own = part_of(layer.x, tokens), part_of(layer.w1, experts), part_of(layer.w2, experts)
        options = {"factor": 2.5, "out_dtype": FP32}
        result = warpmill.distributed.moe(*own, ids, weights, **layer.gate, **options)
        torch.testing.assert_close(result, layer.call(**options)[tokens], rtol=1e-6, atol=1e-3)
    assert not warpmill.distributed.moe(*own, torch.full_like(ids, -1), weights).any()
    with pytest.raises(ValueError, match="rank 0 refused" if rank else "topk_ids run from 9"):
        warpmill.distributed.moe(*own, torch.full_like(ids, 9 * (rank == 0)), weights)
    dist.destroy_process_group()


@pytest.mark.parametrize("ranks", TOKENS)
def test_ranks_agree_with_one_process(ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_rank, (ranks, tmp_path / "store"), ranks)


@pytest.mark.gpu
def test_one_rank_over_nccl(tmp_path):
    dist.init_process_group("nccl", f"file://{tmp_path / 'store'}", world_size=1, rank=0)
    try:
        layer = Layer(Case(), "cuda", False)
        ids, weights = layer.arguments["topk_ids"], layer.arguments["topk_weights"]
        assert torch.equal(
            warpmill.distributed.moe(layer.x, layer.w1, layer.w2, ids, weights, **layer.gate), layer.run()
        )
    finally:
        dist.destroy_process_group()
