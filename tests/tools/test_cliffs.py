"""The hunt for slow corners, as far as it runs without a GPU."""

import sys

import torch
from programs import ROOT

sys.path.insert(0, str(ROOT / "bench"))


def test_each_operation_is_drawn_and_a_wrong_result_is_caught():
    from cliffs import is_right
    from random_calls import OPERATIONS, Draw

    draws = {draw.operation: draw for draw in (Draw(0, number, "cpu", scale=2**-14) for number in range(60))}
    assert draws.keys() == OPERATIONS.keys()
    for draw in draws.values():
        call = draw.build()
        assert call.sizes == draw.build().sizes
        assert is_right(call, draw.bound), call.sizes
        call.exact = draw.build().exact  # of other values
        assert not is_right(call, draw.bound), call.sizes


def test_the_report_names_cliffs_and_counts_failures(capsys):
    from cliffs import report

    row = {"case": 7, "operation": "gemm", "type": "fp16", "odd": True, "sizes": "1x2x3", "plan": "p", "right": True}
    rows = [row | {"us": 8, "torch_us": 2}, row | {"us": 1, "torch_us": 16}, row | {"right": False}]
    assert report(rows) == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].split() == ["gemm,", "16", "bits", "2", "2.00", "0.25", "1"]
    assert lines[3] == "0.25 case 7: gemm fp16 1x2x3, odd: 8 us against 2, by p"


def test_tf32_is_judged_by_its_rounded_operands():
    """This dgrad adds four products, and some of its sums are smaller than what rounding takes from them."""
    from cliffs import is_right
    from random_calls import Draw

    torch.manual_seed(0)
    draw = Draw(6, 222, "cpu")
    call = draw.build()
    assert is_right(call, draw.bound)
    call.options["tf32"] = False
    assert not is_right(call, draw.bound)
