"""The examples, with a small checkpoint made here, and the Python and C in the README and the docs."""

import re
import runpy
import sys

import pytest
import torch
from programs import BUILD, PAGES, ROOT, blocks_of, cli, run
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


def output_of_c(source, folder):
    (folder / "program.c").write_text(source)
    flags = "-Wall", "-Werror", f"-I{ROOT}/include", f"-L{BUILD}", f"-Wl,-rpath,{BUILD}"
    run("cc", *flags, folder / "program.c", "-lwarpmill", "-o", folder / "program")
    return run(folder / "program")


def test_the_c_in_the_readme(tmp_path):
    (source,) = blocks_of("c", "README.md")
    assert output_of_c(source, tmp_path) == "7 10 15 22\n"


# One token, and one expert of width 1 whose gate and up weights are 1, so that the layer is x * silu(x).
SMALLEST_LAYER = """
#include <stdio.h>
#include <stdlib.h>
#include <warpmill.h>
#define MATRIX(of, kind, cols) {.data = of, .type = kind, .rank = 2, .shape = {1, cols}, .strides = {cols, 1}}
#define STACK(of, kind, rows) {.data = of, .type = kind, .rank = 3, .shape = {1, rows, 1}, .strides = {rows, 1, 1}}
#define allocate(bytes) malloc(bytes)
int main(void) {
    uint16_t ones[] = {0x3F80, 0x3F80}, room[2];
    float found[5];
    void *stream = NULL;
    const wm_tensor x = MATRIX(ones, WM_BF16, 1), weights = x, d_out = x, ids = MATRIX(&(int32_t){0}, WM_INT32, 1),
                    w1 = STACK(ones, WM_BF16, 2), w2 = STACK(ones, WM_BF16, 1), kept = MATRIX(room, WM_BF16, 2),
                    out = MATRIX(found, WM_FP32, 1), d_x = MATRIX(found + 1, WM_FP32, 1),
                    d_w1 = STACK(found + 2, WM_FP32, 2), d_w2 = STACK(found + 4, WM_FP32, 1);
    {CALLS}
    for (int i = 0; i < 5; i++)
        printf("%f ", found[i]);
}
"""


def test_both_passes_of_a_layer_from_c(tmp_path):
    printed = output_of_c(SMALLEST_LAYER.replace("CALLS", "".join(blocks_of("c", "docs/c.md"))), tmp_path)
    silu, slope = 0.7311, 0.9277
    assert list(map(float, printed.split())) == pytest.approx([silu, silu + slope, slope, silu, silu], rel=0.01)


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


def test_the_code_names_only_pages_that_exist():
    sources = (path for top in ("python", "src", "cli", "bench") for path in (ROOT / top).rglob("*.[chp]*"))
    texts = (path.read_text() for path in sources if path.suffix in (".c", ".h", ".py"))
    named = {page for text in texts for page in re.findall(r"docs/[\w-]+\.md", text)}
    assert "docs/moe.md" in named
    assert named <= set(PAGES)
