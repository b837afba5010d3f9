"""The plug-in, inside the real SGLang: found by its entry point, on layers that SGLang's loader has made."""

import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import in_sglang
import pytest
from in_sglang.checkpoints import FORMS
from in_sglang.reference import FORMULAS
from programs import BUILD, ROOT

SITE = Path(os.environ.get("WARPMILL_SGLANG", BUILD / "engines/sglang"))
FOUR_BIT = [name for name, form in FORMS.items() if form.four_bit]
LINEAR = ["qkv_proj", "o_proj"]
pytestmark = pytest.mark.skipif(not (SITE / "sglang").is_dir(), reason="needs SGLang: run tools/fetch_engines sglang")
cpu_only = pytest.mark.parametrize("device", ["cpu"], indirect=True)


def _process(device, tmp_path_factory):
    """Calls a function of in_sglang, in one process that has SGLang, and our entry point as pip writes it."""
    folder = tmp_path_factory.mktemp("sglang")
    group, entry = re.search(r'entry-points\."(sglang.*)"\]\n(.*)', (ROOT / "pyproject.toml").read_text()).groups()
    (metadata := folder / "warpmill-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: warpmill\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(f"[{group}]\n{entry}\n".replace('"', ""))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(SITE)
            patch.syspath_prepend(folder)
            local = {"GLOO_SOCKET_IFNAME": "lo", "SGLANG_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
            local["OMP_NUM_THREADS"] = "1"  # Its ranks are forks, which would wait for threads that they lack.
            own = {"SGLANG_CACHE_DIR": str(folder), "SGLANG_USE_MESSAGE_QUEUE_BROADCASTER": "0", "WARPMILL_DISABLE": ""}
            own["WARPMILL_CACHE_DIR"] = str(folder / "kernels")  # Tests watch it, so no other process may add to it.
            for name, value in (local | own | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})).items():
                patch.setenv(name, value)
            process.submit(os.getpid).result()
        yield lambda *call: process.submit(in_sglang.call, *call).result(timeout=300)


engine = pytest.fixture(_process, scope="module", name="engine")
# Ranks are forks, so their parent must never have had Gloo's threads.
parent_of_ranks = pytest.fixture(_process, scope="module", name="parent_of_ranks")


@pytest.mark.parametrize("form", FORMS)
def test_a_checkpoint_gives_fp32s_results(engine, tmp_path, form):
    engine("models.loads", tmp_path, form)


@pytest.mark.parametrize("formula", FORMULAS)
def test_the_runners_configuration_is_followed(engine, tmp_path, formula):
    engine("settings.follows", tmp_path, formula)


@pytest.mark.parametrize("form", ["bf16", "fp8-128", "mxfp8", "compressed-int4"])
def test_weights_can_be_updated_in_place(engine, tmp_path, form):
    engine("models.reloads", tmp_path, form)


@pytest.mark.parametrize("form", ["bf16", "fp8-static", "compressed-int4"])
def test_one_compiled_graph_serves_every_size(engine, tmp_path, form):
    engine("models.compiles", tmp_path, form)


@pytest.mark.parametrize("form", ["bf16", "fp8-128", "compressed-nvfp4"])
def test_deterministic_inference_is_prepared_and_batch_invariant(engine, tmp_path, form):
    engine("models.is_prepared_and_invariant", tmp_path, form)


def test_a_fused_shared_expert_is_added(engine, tmp_path):
    engine("models.fuses_shared_experts", tmp_path)


@pytest.mark.parametrize("wire", ["fp8", "bf16"])
def test_both_of_deepeps_layouts_are_prepared_and_served(engine, tmp_path, wire):
    engine("models.serves_deepep", tmp_path, wire)


@cpu_only
@pytest.mark.parametrize(
    ("form", "ep_size"),
    [
        ("fp8-128", 1),
        ("compressed-channel", 1),
        ("bf16", 2),
        ("awq", 1),
        ("gptq", 1),
        ("gptq-32", 1),
        ("modelopt-nvfp4", 2),
    ],
)
def test_two_ranks_add_up_to_the_whole(parent_of_ranks, tmp_path, form, ep_size):
    parent_of_ranks("models.shards", tmp_path, form, ep_size)


@cpu_only
@pytest.mark.parametrize(
    ("arguments", "reason", "taken"),
    [
        ({"moe_runner_backend": "triton"}, "left 1 layers of experts (the back end triton was named)", LINEAR),
        ({"fp8_gemm_runner_backend": "triton"}, "left 2 linear layers (the back end triton was named)", ["experts"]),
        ({"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": ["o_proj"]}, "LoRA is on", []),
    ],
)
def test_the_users_choice_stands(engine, tmp_path, arguments, reason, taken):
    engine("settings.leaves", tmp_path, arguments, reason, taken)


@cpu_only
@pytest.mark.parametrize(
    "check", ["leaves_unknown_settings", "survives", "refuses_mxfp8_that_nobody_can_run", "leaves_int8"]
)
def test_it_fails_closed(engine, tmp_path, check):
    engine(f"settings.{check}", tmp_path)


@cpu_only
@pytest.mark.parametrize(("version", "disable", "hooks"), [("0.5.23", "", 1), ("0.5.23", "1", 0), ("0.5.24", "", 0)])
def test_it_hooks_only_a_tested_version_and_can_be_turned_off(engine, version, disable, hooks):
    assert engine("settings.registers", version, disable) == hooks


@pytest.mark.parametrize(("name", "runner"), [("gpt-oss", "triton_kernel"), ("deepseek-v4", "flashinfer_mxfp4")])
def test_mxfp4_is_taken_from_the_runner_that_sglang_picks(engine, tmp_path, name, runner):
    engine("four_bit.serves", tmp_path, name, runner)


@cpu_only
@pytest.mark.parametrize(
    ("name", "runner", "ep_size"),
    [("gpt-oss", "triton_kernel", 1), ("gpt-oss", "triton", 2), ("deepseek-v4", "flashinfer_mxfp4", 2)],
)
def test_two_ranks_share_mxfp4(parent_of_ranks, tmp_path, name, runner, ep_size):
    parent_of_ranks("four_bit.serves", tmp_path, name, runner, 2, ep_size)


@pytest.mark.parametrize(
    "check",
    [
        "applies_deepseeks_factor",
        "follows_the_switch_for_fp8",
        "balances_experts",
        "reads_matrices_that_were_joined_on_disk",
    ],
)
def test_a_4_bit_model(engine, tmp_path, check):
    engine(f"four_bit.{check}", tmp_path)


@pytest.mark.parametrize("form", FOUR_BIT)
@pytest.mark.parametrize("check", ["updates", "gives_back_what_was_loaded"])
def test_packed_weights(engine, tmp_path, check, form):
    engine(f"four_bit.{check}", tmp_path, form)


@cpu_only
@pytest.mark.parametrize(
    ("reason", "count", "arguments", "weights"),
    [
        ("no compiler", 3, {}, {}),
        ("the load format is sharded_state", 3, {"load_format": "sharded_state"}, {}),
        ("the memory saver is on", 3, {"enable_memory_saver": True}, {}),
        ("1 layers of experts (the back end marlin was named)", 1, {"moe_runner_backend": "marlin"}, {}),
        ("2 linear layers (the back end marlin was named)", 2, {"fp4_gemm_runner_backend": "marlin"}, {}),
        ("left 2 linear layers (act-order), 1 layers of experts (act-order)", 3, {}, {"actorder": "group"}),
        ("weights of 8 bits", 3, {}, {"num_bits": 8}),
        ("experts' zero points", 1, {}, {"symmetric": False}),
        ("left nothing", 0, {"load_format": "dummy"}, {}),
    ],
)
def test_4_bit_layers_that_we_leave_get_sglangs_own_form(engine, tmp_path, reason, count, arguments, weights):
    engine("four_bit.leaves", tmp_path, reason, count, arguments, weights)
