"""What the chained and the combining kernel have alike: their blocks claim jobs, which follow the routing."""

import pytest
import torch
from moe_oracle import Case, Layer
from oracle import BF16, guarded

import warpmill

CHAINED = "chained:64x256;", "chained:96x256,stages=2;", "chained:160x256;"
COMBINING = ";combining:176x128", ";combining:176x256"
pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]


@pytest.mark.parametrize("plans", [CHAINED, COMBINING], ids=["chained", "combining"])
def test_graphs_follow_new_routing(plans):
    layer, graph = Layer(Case(701, 3, 5, 1280, 256, factor=2.5, limit=3.0), "cuda", True), torch.cuda.CUDAGraph()
    captured = layer.arguments
    band, out = guarded(layer.x.shape, BF16, "cuda")
    with torch.cuda.graph(graph):
        for plan in plans:
            layer.call(out=out, plan=plan)
    for _ in range(2):
        layer.route()
        for key in "topk_ids", "topk_weights":
            captured[key].copy_(layer.arguments[key])
        graph.replay()
        layer.check(out, band, "replay")


@pytest.mark.parametrize("plan", [CHAINED[0], *COMBINING])
def test_what_is_bad_or_missing_reaches_only_its_token(plan):
    layer = Layer(Case(7, 3, 5, 512, 256), "cuda", False)
    ids, status = layer.arguments["topk_ids"], torch.zeros(1, dtype=torch.int32, device="cuda")
    ids.copy_(torch.tensor([[0, 1, 2], [0, 1, 2], [0, 77, 1], [4, 0, 1], [-1, 5, -1], [3, 3, 0], [0, 1, 3]]))
    layer.arguments["topk_weights"].fill_(0.5).view(torch.int32)[1, 2] = -1
    layer.x[6, 300] = torch.nan
    layer.w2[0].view(torch.uint8)[4, 9, 0] = 0x7F
    result = layer.call(status=status, plan=plan)
    assert result.isnan().sum(1).tolist() == [0, 512, 512, 1, 0, 0, 512]
    assert status.item() == warpmill.BAD_ID
    assert not result[4].any()
    ids.fill_(-1)
    assert not layer.call(out=torch.ones_like(result), plan=plan).any()
