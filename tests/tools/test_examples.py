"""The examples, with a small checkpoint made here, and the Python in the README and the docs."""

import re
import runpy
import sys

import pytest
import torch
from programs import PAGES, ROOT, blocks_of, cli, run
from safetensors.torch import save_file

import warpmill

EXAMPLE = ROOT / "examples/checkpoint.py"


def test_checkpoint_in_bf16_and_fp8(device, tmp_path):
    torch.manual_seed(0)
    data, scale = warpmill.quantize(torch.randn(200, 576), (128, 128))
    tensors = {"up.weight": torch.randn(300, 256).bfloat16(), "up.bias": torch.randn(300), "norm.weight": torch.ones(8)}
    tensors |= {"down.weight": data, "down.weight_scale_inv": scale, "down.input": torch.randn(5, 576)}
    save_file(tensors, tmp_path / "model.safetensors")
    text = run(sys.executable, EXAMPLE, tmp_path / "model.safetensors", "--device", device)
    assert f"2 linear layers on {device}" in text
    kernel, total = map(float, re.findall(r"(\S+) from FP64", text))
    assert kernel < 1e-3
    assert 0.01 < total < 0.05


def test_fp8_weights_without_scales_are_refused(tmp_path):
    save_file({"up.weight": torch.ones(8, 128).to(torch.float8_e4m3fn)}, tmp_path / "model.safetensors")
    assert "no up.weight_scale_inv" in run(sys.executable, EXAMPLE, tmp_path / "model.safetensors", status=1)


def test_three_ways_of_training_agree_and_repeat(device, monkeypatch, capsys, request, tmp_path):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    example, curves = runpy.run_path(ROOT / "examples/train_moe.py"), set()
    (tmp_path / "text").write_bytes(example["manual"]()[: example["STRETCH"]])
    flags = f"--device {device} --steps 2 --batch 1 --layers 1 --text {tmp_path}/text --losses {tmp_path}/losses"
    monkeypatch.setattr(sys, "argv", ["train", *flags.split()])
    for _ in range(2 if device == "cuda" else 1):
        assert example["main"]() == 0
        losses = re.findall(r"from (\S+) to (\S+)", capsys.readouterr().out)
        assert [float(last) < 0.98 * float(first) for first, last in losses] == [True] * 3
        curves.add((tmp_path / "losses").read_text())
    assert len(curves) == 1


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of("python", page)])
def test_python_in_the_docs(device, page):
    """The examples hold their own assertions."""
    code = "\n".join(blocks_of("python", page))
    assert "assert" in code
    with torch.device(device):
        exec(code, {})


def test_the_list_of_shapes_in_the_docs(tmp_path):
    shapes = re.search(r"```\n(fp8-gemm .*?)```", (ROOT / "docs/deployment.md").read_text(), re.DOTALL)[1]
    (tmp_path / "shapes").write_text(shapes)
    assert len(cli(f"bundle {tmp_path / 'shapes'} --dry-run --arch sm_80").splitlines()) == len(shapes.splitlines()) + 1


def test_links_in_the_docs():
    for page in PAGES:
        for name, anchor in re.findall(r"]\(([^)#]*)#?(.*?)\)", (ROOT / page).read_text()):
            target = (ROOT / page).parent / name if name else ROOT / page
            assert target.exists(), f"{page}: {name}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], page
