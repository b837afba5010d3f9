"""Expert parallelism among real Gloo ranks, against one process that holds every expert."""

import datetime

import pytest
import torch
from four_bit import drawn
from moe_oracle import Case, Layer
from oracle import BF16, E4M3, FP32
from torch import distributed as dist
from torch.distributed import _functional_collectives as collectives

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
    w1, w2 = (drawn(layer.random, "mxfp4", 8, 256, k, size=2**-6).pack() for k in (256, 128))
    result = warpmill.distributed.moe(own[0], w1[experts], w2[experts], ids, weights, **options)
    torch.testing.assert_close(result, warpmill.moe(own[0], w1, w2, ids, weights, **options), rtol=1e-6, atol=1e-3)
    assert not warpmill.distributed.moe(*own, torch.full_like(ids, -1), weights).any()
    with pytest.raises(ValueError, match="rank 0 refused" if rank else "topk_ids run from 9"):
        warpmill.distributed.moe(*own, torch.full_like(ids, 9 * (rank == 0)), weights)
    check_keywords(layer, tokens, rank, ranks)
    check_distributed_tensors(rank, ranks)
    dist.destroy_process_group()


def check_keywords(layer, tokens, rank, ranks):
    """Experts are dealt out in turn, and the last rank has a spoiled copy of expert 0, which must not be used."""
    held = [*range(rank, 8, ranks)][::-1] + [0] * (rank == ranks - 1)
    places = torch.tensor([held.index(e) if e in held else -1 for e in range(8)])
    x, w1, w2 = layer.x[tokens], layer.w1[held].chunk(2, 1), layer.w2[held]
    w2[8 // ranks :] = torch.nan
    routing = layer.arguments["topk_ids"][tokens], layer.arguments["topk_weights"][tokens]
    out = torch.empty(x.shape)
    result = warpmill.distributed.moe(x.requires_grad_(), w1, w2, *routing, expert_map=places, out=out, **layer.gate)
    assert result is out
    torch.testing.assert_close(out, layer.call(out_dtype=FP32)[tokens], rtol=1e-6, atol=1e-3)
    with pytest.raises(NotImplementedError, match=r"distributed\.moe has no gradient"):
        out.sum().backward()
    with pytest.raises(ValueError, match="counts"):
        warpmill.distributed.moe(x, w1, w2, *routing, counts=places)
    with pytest.raises(ValueError, match="all must agree"):
        warpmill.distributed.moe(x, w1, w2, routing[0].clamp(max=3), routing[1], expert_map=places if rank else None)
    with pytest.raises(ValueError, match="rank 0 refused" if rank else "places in expert_map run from"):
        warpmill.distributed.moe(x, w1, w2, *routing, expert_map=places + 9 * (rank == 0))


def check_distributed_tensors(rank, ranks):
    x, w = torch.full((4, 8), rank + 1.0), torch.ones(8, 3)
    for rows in slice(None), slice(1, 3):
        pending = collectives.all_reduce(x, "sum", dist.group.WORLD)[rows]
        assert type(pending) is collectives.AsyncCollectiveTensor
        assert (warpmill.gemm(pending, w) == 4 * ranks * (ranks + 1)).all()
        pending = collectives.all_reduce(x, "sum", dist.group.WORLD)[rows, :3]
        assert (warpmill.gemm(x[rows], w, out=pending) == 8 * (rank + 1)).all()
    if ranks == 2:
        from torch.distributed.tensor import DTensor, init_device_mesh

        whole = DTensor.from_local(x, init_device_mesh("cpu", (ranks,)))
        for operands in (whole, w), (whole[1:], w), (w.T, whole[1:].T):
            with pytest.raises(TypeError, match="is a DTensor"):
                warpmill.gemm(*operands)


@pytest.mark.parametrize("ranks", TOKENS)
def test_ranks_agree_with_one_process(ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.set_forkserver_preload(["torch.distributed.tensor", "warpmill"])  # imported once for all
    torch.multiprocessing.start_processes(run_rank, (ranks, tmp_path / "store"), ranks, start_method="forkserver")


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
