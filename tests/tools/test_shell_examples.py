"""The shell commands in the README and the docs, run as written in a copy of the tree."""

import json
import os
import re
import shutil
import sys

import pytest
import torch
from programs import LATENT, MOCK_COMPILER, PAGES, ROOT, blocks_of, run

# These set the tests up or start them, or start a server that never ends, so they cannot be run from here.
AROUND_THE_TESTS = r"make (run|test)\b|pip install |vllm serve |for card in .* make test "
NEEDS_GPU = r"warpmill (bench|tune)|python bench/|--device cuda|compute-sanitizer|_example$"
# What would take minutes, or leave the copy.
CHANGES = {
    "warpmill bundle": f"WARPMILL_NVRTC='{MOCK_COMPILER['WARPMILL_NVRTC']}' warpmill bundle",
    "/usr/local": "prefix",
    "suite.py results.json": "suite.py results.json --only bf16_dense conv2d",
    "sweep.py": "sweep.py --every 50 --plans 4",
    "fit_cost.py": "fit_cost.py --folds 0 --steps 100",
    "cliffs.jsonl --cases 400": "cliffs.jsonl --cases 6",
}
# Files that a page's commands must write.
RESULTS = {
    "docs/architecture.md": [str(path.relative_to(ROOT)) for path in sorted(ROOT.glob("src/plan/cost/fitted/*.inc"))],
    "docs/building.md": [],
    "docs/c.md": ["prefix/include/warpmill.h"],
    "docs/cli.md": ["my_gemm/my_gemm.h"],
    "docs/deployment.md": ["served"],
    "docs/emit.md": ["my_gemm/my_gemm.py"],
    "docs/numerics.md": ["layer.safetensors"],
    "docs/performance.md": ["results.json", "docs/performance.png", "docs/cliffs.png"],
}
SERVER = """
import os, pathlib, warpmill
os.environ["WARPMILL_NVRTC"] = os.devnull
assert warpmill.prepare(pathlib.Path("DeepSeek-V3/config.json"), tp=8, ep=8, arch="sm_90a")
pathlib.Path("served").touch()
"""


def commands_of(page, with_gpu):
    lines = "".join(blocks_of("sh", page)).replace("\\\n", "").splitlines()
    return [
        line for line in lines if not re.match(AROUND_THE_TESTS, line) and (with_gpu or not re.search(NEEDS_GPU, line))
    ]


def save_tiny_model(folder):
    """It takes the place of a download."""
    import tokenizers
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "vocab_size": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=12, **sizes)).save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "of": 1}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


@pytest.fixture
def tree(tmp_path, monkeypatch):
    """It has no stored sweeps, so that a fit is quick."""
    folder = tmp_path / "tree"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "build", "dist", "*.jsonl.gz", "*.png"))
    files = {
        "bin/python": f'#!/bin/sh\nexec "{sys.executable}" "$@"\n',
        "bin/warpmill": '#!/bin/sh\nexec python -m warpmill "$@"\n',
        "config.json": json.dumps(LATENT),
        "DeepSeek-V3/config.json": json.dumps(LATENT),
        "serve.py": SERVER,
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PATH", f"{folder / 'bin'}:{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "python"))
    monkeypatch.setenv("WARPMILL_TUNING_FILE", str(tmp_path / "tuning"))
    monkeypatch.setenv("CMAKE_BUILD_TYPE", "Debug")
    return folder


def contents_of(path):
    return path.read_bytes() if path.exists() else None


def run_page(page, tree, with_gpu):
    """Returns those of the page's results that have changed."""
    if "HuggingFaceTB/" in "".join(commands_of(page, with_gpu)):
        torch.manual_seed(0)
        save_tiny_model(tree / "HuggingFaceTB/SmolLM2-135M-Instruct")
    before = {name: contents_of(tree / name) for name in RESULTS[page]}
    for line in commands_of(page, with_gpu):
        printed = run("sh", "-ec", re.sub("|".join(map(re.escape, CHANGES)), lambda found: CHANGES[found[0]], line))
        assert printed or not line.startswith("warpmill ")
    return [name for name in RESULTS[page] if contents_of(tree / name) != before[name]]


@pytest.mark.parametrize("page", [page for page in PAGES if commands_of(page, False)])
def test_commands_that_need_no_gpu(page, tree):
    assert run_page(page, tree, False) == RESULTS[page]


@pytest.mark.gpu
@pytest.mark.parametrize("page", [page for page in PAGES if commands_of(page, True) != commands_of(page, False)])
def test_pages_with_commands_for_a_gpu(page, tree, request):
    if page != "docs/cli.md":
        request.getfixturevalue("card_as_itself")
        pytest.importorskip("matplotlib")
        pytest.importorskip("scipy")
        if not shutil.which("compute-sanitizer"):
            pytest.skip("needs the CUDA toolkit")
    assert run_page(page, tree, True) == RESULTS[page]
